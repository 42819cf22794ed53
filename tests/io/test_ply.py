import struct

import numpy as np
import pytest

from oddconv.io import read_cloud

POINTS = [[0.5, -1, 2], [3, 4.25, -5], [6, 7, 8.5]]
XYZ = "property float x\nproperty float32 y\nproperty double z\n"
FACES = "element face 2\nproperty list uchar int vertex_indices\n"
FACE_ROWS = [("B3i", [3, 0, 1, 2]), ("B4i", [4, 0, 1, 2, 0])]
VERTICES = f"element vertex 3\n{XYZ}"
VERTEX_ROWS = [("ffd", point) for point in POINTS]
LAYOUTS = {
    "as PCL writes": (VERTICES + "element face 0\nelement camera 1\nproperty float k1\n", [*VERTEX_ROWS, ("f", [1])]),
    "mixed faces after": (VERTICES + FACES, VERTEX_ROWS + FACE_ROWS),
    "mixed faces before": (FACES + VERTICES, FACE_ROWS + VERTEX_ROWS),
    "faces missing": (VERTICES + FACES, VERTEX_ROWS),
    "bytes to spare": (VERTICES, [*VERTEX_ROWS, ("B", [10])]),
    "any comment": (f"comment caf\xe9 end_header element\nMade by a tool\n\nobj_info 1\n{VERTICES}", VERTEX_ROWS),
    "lists in the vertices": (
        f"element vertex 3\nproperty list ushort float views\n{XYZ}",
        [(f"H{n}fffd", [n, *[9] * n, *point]) for n, point in zip([2, 2, 0], POINTS, strict=True)],
    ),
}


def write(path, encoding, header, rows, ending="\n"):
    if encoding == "ascii":
        body = "".join(" ".join(map(str, values)) + ending for _, values in rows).encode()
    else:
        body = b"".join(struct.pack("<>"["big" in encoding] + codes, *values) for codes, values in rows)
    path.write_bytes(f"ply\nformat {encoding} 1.0\n{header}end_header\n".replace("\n", ending).encode("latin-1") + body)
    return path


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_vertices_are_found_whatever_surrounds_them(tmp_path, layout, encoding, ending):
    cloud = read_cloud(write(tmp_path / "a.ply", encoding, *LAYOUTS[layout], ending))
    assert (cloud.fields, cloud.points.tolist(), cloud.points.dtype) == (("x", "y", "z"), POINTS, np.float64)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize(
    ("header", "message"),
    [
        (VERTICES.replace("x 3", "x 4000000000000"), "but it holds 3"),
        (VERTICES + "property float t\n", "header (gives|promises)"),
        (VERTICES.replace("double", "real"), "unknown type 'real'"),
        (VERTICES + "property float x\n", "two columns named x"),
        (FACES, "no vertex element"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, encoding, header, message):
    with pytest.raises(ValueError, match=message):
        read_cloud(write(tmp_path / "a.ply", encoding, header, VERTEX_ROWS))
