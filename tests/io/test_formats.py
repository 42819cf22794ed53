import struct
import sys

import numpy as np
import pytest

from oddconv.io import read_cloud, simulate_scan
from oddconv.io.formats import write_ply
from tests.support import SHARED, needs_shared

POINTS = simulate_scan(0, beams=16, azimuths=64).points[:840]  # a count that every usual row length divides
FIELDS = ("x", "y", "z", "intensity")
SURVEY = np.array([[1694510.387, 1816497.966, 5598.359], [1694510.388, 1816497.967, 5598.360]])
PCD = (
    "VERSION .7\nFIELDS x y z {}\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    "WIDTH {n}\nHEIGHT 1\nPOINTS {n}\nDATA ascii\n"
)


def write_las(path, points):
    laspy = pytest.importorskip("laspy")
    las = laspy.create(point_format=6, file_version="1.4")
    las.header.scales, las.header.offsets = [0.001] * 3, points[0].round()
    las.x, las.y, las.z = points.T
    las.write(path)


def write(path):
    if path.suffix == ".pcd":
        pypcd4 = pytest.importorskip("pypcd4")
        pypcd4.PointCloud.from_xyzi_points(POINTS).save(path, pypcd4.Encoding(path.stem))
    elif path.suffix == ".ply":
        write_ply(path, dict(zip(FIELDS, POINTS.T, strict=True)))
    elif path.suffix == ".npz":
        np.savez(path, **({"points": POINTS} if path.stem == "table" else dict(zip(FIELDS, POINTS.T, strict=True))))
    elif path.suffix == ".npy":
        np.save(path, POINTS if path.stem == "table" else np.rec.fromarrays(POINTS.T, names=FIELDS))
    elif path.suffix in (".las", ".laz"):
        write_las(path, POINTS[:, :3].astype(float))
    else:
        POINTS.tofile(path)
    return path


FILES = ["scan.bin", "SCAN.BIN", "ascii.pcd", "binary.pcd", "binary_compressed.pcd", "scan.ply"]
FILES += ["table.npy", "records.npy", "table.npz", "columns.npz"]


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_points_and_their_fields(tmp_path, name):
    cloud = read_cloud(write(tmp_path / name))
    assert (cloud.fields, cloud.points.dtype) == (FIELDS, np.float32)
    np.testing.assert_allclose(cloud.points, POINTS, rtol=0, atol=1e-9 * (name == "ascii.pcd"))


@pytest.mark.parametrize("name", [*FILES, "scan.las", "scan.laz"])
@pytest.mark.parametrize("keep", [0, 0.01, 0.5])
def test_a_file_cut_short_is_refused_by_name(tmp_path, name, keep):
    path = write(tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep) // 2 * 2 + (keep > 0)])
    with pytest.raises(ValueError, match=name):
        read_cloud(path)


@pytest.mark.parametrize("name", ["a.las", "a.laz", "a.ply", "a.npy", "a.xyz"])
def test_survey_coordinates_keep_their_millimetres(tmp_path, name):
    path = tmp_path / name
    {
        ".ply": lambda: write_ply(path, dict(zip("xyz", SURVEY.T, strict=True))),
        ".npy": lambda: np.save(path, SURVEY),
        ".xyz": lambda: np.savetxt(path, SURVEY, "%.3f"),
    }.get(path.suffix, lambda: write_las(path, SURVEY))()
    np.testing.assert_allclose(read_cloud(path).points[:, :3], SURVEY, rtol=0, atol=1e-6)


@pytest.mark.parametrize("columns", [3, 4, 5, 6, 7, 8])
def test_a_bin_files_row_length_is_found_from_its_values(tmp_path, columns):
    others = np.random.default_rng(0).uniform(0, [255, 31, 1, 9], (len(POINTS), 4))
    points = np.hstack([POINTS, others], dtype=np.float32)[:, :columns]
    points.tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.bin").points, points)


def test_an_ambiguous_bin_file_names_the_flag(tmp_path):
    points = np.random.default_rng(0).random((600, 4), np.float32)
    points.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=r"3 or 4 or 5 or 6 or 8.*--columns"):
        read_cloud(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="rows of 7"):
        read_cloud(tmp_path / "a.bin", columns=7)
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.bin", columns=4).points, points)
    assert read_cloud((tmp_path / "a.bin").rename(tmp_path / "a.pcd.bin")).fields[3:] == ("intensity", "ring")


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kept", [3, 4])
def test_a_long_row_is_never_cut_into_short_ones(tmp_path, kept, shuffled):
    rng = np.random.default_rng(0)
    opened = []
    for extra in (*range(1, 14), 21, 45, 60):
        others = np.hstack([rng.uniform(-1, 1, (len(POINTS), 3)), rng.random((len(POINTS), 60))])[:, :extra]
        rows = np.hstack([POINTS[:, :kept], others], dtype=np.float32)
        rows = rng.permutation(rows) if shuffled else rows
        rows.tofile(tmp_path / "a.bin")
        try:
            np.testing.assert_array_equal(read_cloud(tmp_path / "a.bin").points, rows)
            opened.append(extra)
        except ValueError as error:
            assert "--columns" in str(error)
        np.testing.assert_array_equal(read_cloud(tmp_path / "a.bin", columns=kept + extra).points, rows)
    assert opened


def test_a_name_like_nuscenes_does_not_overrule_the_values(tmp_path):
    POINTS.tofile(tmp_path / "a.pcd.bin")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.pcd.bin").points, POINTS)


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        *((dtype, POINTS * 100) for dtype in ("float64", ">f4", "int32", "int16", "float16")),
        ("float64", (POINTS * 100).round()),
        ("uint32", np.abs(POINTS) * 1000),
        ("float16", np.abs(POINTS[:, :3]) % 8 + 0.1),
    ],
)
def test_a_bin_file_of_another_type_needs_its_dtype(tmp_path, dtype, rows):
    rows.astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="--dtype"):
        read_cloud(tmp_path / "a.bin", columns=rows.shape[1])
    cloud = read_cloud(tmp_path / "a.bin", columns=rows.shape[1], dtype=dtype)
    np.testing.assert_array_equal(cloud.points, rows.astype(dtype))


def test_a_bin_file_with_a_column_of_integers_is_refused(tmp_path):
    np.rec.fromarrays([*POINTS.T[:3], np.arange(len(POINTS), dtype="u4") % 16]).tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="mixed types"):
        read_cloud(tmp_path / "a.bin")


@pytest.mark.parametrize(
    ("name", "option"),
    [("scan.ply", {"fields": FIELDS}), ("records.npy", {"fields": FIELDS}), ("table.npy", {"dtype": "f8"})],
)
def test_an_option_that_a_file_cannot_use_is_refused(tmp_path, name, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}"):
        read_cloud(write(tmp_path / name), **option)


def test_words_and_vectors_in_records_move_no_field(tmp_path):
    layout = [("id", "U2"), *((axis, "f4") for axis in "xyz"), ("kind", "U4"), ("uv", "f4", 2), ("ring", "u1")]
    np.save(tmp_path / "a.npy", np.array([("P1", 1, 2, 3, "kerb", (4, 5), 6)], layout))
    cloud = read_cloud(tmp_path / "a.npy")
    assert cloud.fields[3:] == ("kind", "uv__0000", "uv__0001", "ring")
    np.testing.assert_array_equal(cloud.points, [[1, 2, 3, np.nan, 4, 5, 6]])


def test_an_array_does_not_replace_a_column_of_the_table(tmp_path):
    np.savez(tmp_path / "a.npz", points=POINTS, intensity=-POINTS[:, 3])
    with pytest.raises(ValueError, match="--fields"):
        read_cloud(tmp_path / "a.npz")
    assert read_cloud(tmp_path / "a.npz", fields=[*"xyzt"]).fields == (*"xyzt", "intensity")


def write_ascii(path, rows):
    header = f"ply\nformat ascii 1.0\nelement vertex {len(rows)}\n"
    header += "".join(f"property float {name}\n" for name in "xyzt") + "end_header\n"
    path.write_text((header if path.suffix == ".ply" else PCD.format("t", n=len(rows))) + "\n".join(rows))
    return path


@pytest.mark.parametrize("name", ["a.ply", "a.pcd"])
def test_ascii_bodies_in_a_local_spelling(tmp_path, name):
    for rows in (["1.234 -2 3 4", "1.234,5 0,25 1,5e1 7"], ["1,234 -2 3 4", "1,234.5 0.25 15 7"]):
        cloud = read_cloud(write_ascii(tmp_path / name, rows))
        assert cloud.points.tolist() == [[1234, -2, 3, 4], [1234.5, 0.25, 15, 7]]
    path = write_ascii(tmp_path / name, ["1,125 2 3 4"])
    with pytest.raises(ValueError, match=r"'1,125' on line \d+.*--decimal"):
        read_cloud(path)
    assert [read_cloud(path, decimal=mark).points[0, 0] for mark in ",."] == [1.125, 1125]


@pytest.mark.parametrize("name", ["a.ply", "a.pcd"])
def test_survey_coordinates_that_are_printed_as_float_keep_their_digits(tmp_path, name):
    path = write_ascii(tmp_path / name, [f"{x} {y} {z} 0" for x, y, z in SURVEY])
    np.testing.assert_allclose(read_cloud(path).points[:, :3], SURVEY, rtol=0, atol=5e-4)


@pytest.mark.parametrize("colour", [str(0x102030), repr(float(np.uint32(0x102030).view(np.float32)))])
def test_ascii_pcd_with_packed_colour_nan_and_loose_spacing(tmp_path, colour):
    (tmp_path / "a.pcd").write_text(PCD.format("rgb", n=2) + f"1  2\t3 {colour} \r\nnan nan nan 0\n\n")
    cloud = read_cloud(tmp_path / "a.pcd")
    assert (cloud.points.tolist(), cloud.dropped) == ([[1, 2, 3, 16, 32, 48]], 1)


def test_ascii_ply_keeps_extra_properties_and_unused_vertices(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 4\n" + "".join(
        f"property float {n}\n" for n in ("x", "y", "z", "t")
    )
    faces = "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    (tmp_path / "a.ply").write_text(header + faces + "0 0 0 5\n1 0 0 6\n0 1 0 7\n0 1 0 8\n3 0 1 2\n")
    assert read_cloud(tmp_path / "a.ply").points[:, 3].tolist() == [5, 6, 7, 8]
    (tmp_path / "a.ply").write_text(header + "end_header\n0 0 0 5\n")
    with pytest.raises(ValueError, match="promises 4 points"):
        read_cloud(tmp_path / "a.ply")


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    path = write(tmp_path / "scan.las")
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(ImportError, match=r"pip install 'oddconv\[clouds\]'"):
        read_cloud(path)


def test_an_early_laz_file_without_chunks(tmp_path):
    laspy = pytest.importorskip("laspy")
    las = laspy.create(point_format=1, file_version="1.2")
    las.x, las.y, las.z = POINTS[:, :3].T
    las.write(tmp_path / "a.laz")
    data = bytearray((tmp_path / "a.laz").read_bytes())
    struct.pack_into("<H", data, record := data.index(b"laszip encoded") + 52, 1)
    struct.pack_into("<I", data, record + 12, 0)
    start = int.from_bytes(data[96:100], "little")
    (tmp_path / "a.laz").write_bytes(data[:start] + data[start + 8 : int.from_bytes(data[start : start + 8], "little")])
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.laz").points[:, :3], las.xyz)


def test_a_las_header_with_a_damaged_count_of_records_is_refused(tmp_path):
    data = write(tmp_path / "a.las").read_bytes()
    (tmp_path / "a.las").write_bytes(data[:100] + struct.pack("<I", 10**5) + data[104:])
    with pytest.raises(ValueError, match="100,000 records"):
        read_cloud(tmp_path / "a.las")


@pytest.mark.parametrize("shape", [(3, 1000), (4, 12), (6, 500), (2, 100), (1, 3000), (100, 100)])
def test_a_transposed_table_or_a_grid_is_refused(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.ones(shape))
    np.savez(tmp_path / "a.npz", points=np.ones(shape))
    np.savetxt(tmp_path / "a.txt", np.ones(shape))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="transpose"):
            read_cloud(path)
        assert read_cloud(path, fields=[*"xyz"]).points.shape == shape


def test_coordinates_may_be_images_of_one_shape(tmp_path):
    np.savez(tmp_path / "a.npz", **dict(zip(FIELDS, POINTS.T.reshape(4, 20, -1), strict=True)))
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.npz").points, POINTS)
    np.savez(tmp_path / "a.npz", x=np.ones(2), y=np.ones(2), z=np.ones(3))
    with pytest.raises(ValueError, match="differ in shape"):
        read_cloud(tmp_path / "a.npz")


def test_other_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    np.save(tmp_path / "flat.npy", np.zeros(9))
    (tmp_path / "a.e57").write_text("1 2 3")
    (tmp_path / "lfs.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    messages = {"objects.npy": "pickle", "flat.npy": "shape", "a.e57": "suffix", "lfs.bin": "LFS", "no.bin": "exist"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            read_cloud(tmp_path / name)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "fields"),
    [
        ("kitti.bin", 124_668, "intensity"),
        ("kitti_fov.bin", 17_238, "intensity"),
        ("nuscenes.pcd.bin", 34_688, "intensity ring"),
        ("indoor.bin", 40_684, "red green blue"),
        ("lidar32_binary.ply", 69_792, "intensity"),
        ("bunny_ascii.ply", 35_947, "confidence intensity"),
        ("room_compressed.pcd", 112_586, ""),
        ("milk_compressed.pcd", 13_704, "red green blue"),
        ("colored_binary.pcd", 1_000, "red green blue normal_x normal_y normal_z curvature"),
        ("lamppost_ascii.pcd", 1_771, ""),
    ],
)
def test_real_clouds(name, count, fields):
    cloud = read_cloud(SHARED / "clouds" / name)
    assert (len(cloud.points), cloud.fields) == (count, ("x", "y", "z", *fields.split()))


@needs_shared
@pytest.mark.parametrize(
    ("name", "count"),
    [("simple.las", 1_065), ("simple.laz", 1_065), ("las14_format6.las", 1_000), ("autzen_trim.laz", 110_000)],
)
def test_real_surveys_reach_the_corners_in_their_headers(name, count):
    xyz = read_cloud(SHARED / "clouds" / name).points[:, :3]
    corners = np.fromfile(SHARED / "clouds" / name, "<f8", 6, offset=179).reshape(3, 2)
    assert len(xyz) == count
    np.testing.assert_allclose(np.stack([xyz.max(0), xyz.min(0)], 1), corners, rtol=0, atol=0.005)
