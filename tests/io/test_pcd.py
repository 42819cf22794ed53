import struct

import numpy as np
import pytest

from oddconv.io import read_cloud

ROWS = np.array([[0.5, -1, 2, 7, 10, 20], [3, 4.25, -5, 8, 30, 40], [6, 7, 8.5, 9, 50, 60]])
PADDED = "FIELDS x y z _ ring h _\nSIZE 4 4 4 1 2 8 1\nTYPE F F F U U F U\nCOUNT 1 1 1 4 1 2 2\nPOINTS 3\n"
COLOURED = "FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F {}\nPOINTS {}\nDATA {}\n"


@pytest.fixture
def read(tmp_path):
    def read(header, body=b""):
        (tmp_path / "a.pcd").write_bytes(header.encode() + body)
        return read_cloud(tmp_path / "a.pcd")

    return read


def padded_body(encoding, padding):
    fields = [*(ROWS[:, [i]].astype("<f4") for i in range(3)), ROWS[:, [3]].astype("<u2"), ROWS[:, 4:].astype("<f8")]
    if padding:
        fields = [*fields[:3], np.full((3, 4), 99, "u1"), *fields[3:], np.full((3, 2), 99, "u1")]
    if encoding == "ascii":
        return "\n".join(" ".join(map(str, row)) for row in np.hstack(fields)).encode()
    if encoding == "binary":
        return b"".join(field[row].tobytes() for row in range(3) for field in fields) + bytes(100)
    content = b"".join(field.tobytes() for field in fields)
    packed = pytest.importorskip("lzf").compress(content, 1000)
    return struct.pack("<II", len(packed), len(content)) + packed + bytes(100)


@pytest.mark.parametrize(
    ("encoding", "padding"),
    [("ascii", True), ("ascii", False), ("binary", True), ("binary_compressed", True), ("binary_compressed", False)],
)
def test_padding_and_fields_of_several_values(read, encoding, padding):
    cloud = read(f"{PADDED}DATA {encoding}\n", padded_body(encoding, padding))
    assert cloud.fields == ("x", "y", "z", "ring", "h__0000", "h__0001")
    np.testing.assert_array_equal(cloud.points, ROWS)


@pytest.mark.parametrize(
    "header",
    [
        "# .PCD v.5\nVERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 3\nHEIGHT 1\nPOINTS 3\nDATA {}\n",
        "COLUMNS x y z\nPOINTS 3\nDATA {}\n",
        "version 0.6\nfields X Y Z\nsize 4 4 4\ntype f f f\nwidth 1\nheight 3\ndata {}\n",
        "\ufeff# caf\xe9, DATA ascii\r\n\r\nFIELDS\tx  y z \r\n" + "# more\r\n" * 20 + "WIDTH 3\r\nDATA {}\r\n",
        "FIELDS x y z unused\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 0\nPOINTS 3\nDATA {}\n",
    ],
)
def test_headers_of_any_version_and_case(read, header):
    np.testing.assert_array_equal(
        read(header.format("binary"), ROWS[:, :3].astype("<f4").tobytes()).points, ROWS[:, :3]
    )
    assert read(header.format("ASCII"), b"1 2 3\n-nan(ind) 1.#QNAN 0\n4 5 6").kept.tolist() == [True, False, True]


@pytest.mark.parametrize("alpha", [0, 0x4A, 0x80, 0xFF])
def test_a_colour_is_the_same_however_it_is_stored(read, alpha):
    packed = bytes([201, 99, 21, alpha])
    unsigned, signed, bits = (struct.unpack(code, packed)[0] for code in ("<I", "<i", "<f"))
    for kind, word in [("U", unsigned), ("I", signed), ("F", unsigned), ("F", f"{bits:.8e}"), ("F", repr(bits))]:
        assert read(COLOURED.format(kind, 1, "ascii") + f"0 0 0 {word}\n").points[0, 3:].tolist() == [21, 99, 201]
    assert read(COLOURED.format("F", 1, "binary"), bytes(12) + packed).points[0, 3:].tolist() == [21, 99, 201]


def test_a_colour_printed_as_nan_is_not_made_up_and_spoils_no_other(read):
    cloud = read(COLOURED.format("F", 2, "ascii") + "0 0 0 nan\n0 0 0 66051\n")
    np.testing.assert_array_equal(cloud.points[:, 3:], [[np.nan] * 3, [1, 2, 3]])


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_an_empty_cloud(read, encoding):
    assert read(COLOURED.format("F", 0, encoding)).points.shape == (0, 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FIELDS x y z\nPOINTS 1\nDATA ascii\n1 2 3\n4 5 6\n", "promises 1 points, but it holds 2"),
        ("FIELDS x y z\nPOINTS 99999999999999\nDATA binary\n123456789012", "but it holds 1"),
        ("FIELDS x y z\nPOINTS 1\nDATA ascii\n1 2 3 4\n", "first has 4"),
        ("FIELDS x y z\nSIZE 4 4\nPOINTS 1\nDATA ascii\n", "2 values for SIZE"),
        ("FIELDS x y z x\nPOINTS 1\nDATA ascii\n", "two columns named x"),
        ("FIELDS x y z\nPOINTS -1\nDATA binary\n", "no count"),
        ("FIELDS x y z\nPOINTS 1\nDATA zstd\n", "zstd"),
        ("1 2 3\n", "no DATA line"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
