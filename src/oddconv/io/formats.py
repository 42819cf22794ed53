"""Reading a cloud from any supported file, and writing one as PLY."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from oddconv.io.cloud import XYZ, Cloud, field_name, named_columns
from oddconv.io.files import PathLike, optional, reading
from oddconv.io.raw import read_raw
from oddconv.io.text import read_text
from oddconv.ops.checks import Array
from oddconv.ops.memory import check_fits

TEXT_SUFFIXES = (".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc")
_PLY_TYPES = {"float32": "float", "float64": "double", "uint8": "uchar"}


def read_cloud(path: PathLike, *, columns: int | None = None, decimal: str | None = None) -> Cloud:
    """Read the points of a file, by its suffix.

    `columns` is the number of values per point of a `.bin` file, and `decimal` the decimal mark of a text
    file. Both are found from the content where that leaves no doubt; other formats describe themselves.
    """
    if columns is not None and (not isinstance(columns, int | np.integer) or columns < 3):
        raise ValueError(f"columns must be an integer of at least 3, got {columns!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    with reading(path, "a point cloud") as file:
        suffix = file.suffix.lower()
        if suffix == ".bin":
            return Cloud.of(named_columns(read_raw(file, columns)))
        if suffix in TEXT_SUFFIXES:
            return Cloud.of(read_text(file, decimal))
        if suffix not in _READERS:
            raise ValueError(f"its suffix is none of {' '.join(CLOUD_SUFFIXES)}")
        return Cloud.of(_READERS[suffix](file))


def load_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of an `.npy` file, or those of an `.npz` file by name."""
    with path.open("rb") as stream:
        if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("it was not written by numpy.save or numpy.savez")
        stream.seek(0)
        loaded = np.load(stream, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def write_ply(path: Path, columns: Mapping[str, Array]) -> None:
    """Write float32, float64 and uint8 columns as the vertices of a binary PLY file."""
    layout = [(name, values.dtype.newbyteorder("<")) for name, values in columns.items()]
    vertices = np.rec.fromarrays(list(columns.values()), dtype=layout)
    properties = "".join(f"property {_PLY_TYPES[dtype.name]} {name}\n" for name, dtype in layout)
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(vertices)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + vertices.tobytes())


def _numpy(path: Path) -> dict[str, Array]:
    arrays = load_arrays(path)
    if isinstance(arrays, np.ndarray):
        return named_columns(arrays)
    if {field_name(name) for name in arrays} >= set(XYZ):
        columns = {name: values for name, values in arrays.items() if field_name(name) in XYZ}
    else:
        tables = [name for name in arrays if name.lower() in ("points", "xyz")] or list(arrays)
        if len(tables) != 1:
            raise ValueError(f"it holds {', '.join(arrays) or 'nothing'}; name the array of points 'points'")
        columns = named_columns(arrays[tables[0]])
    shape = next(iter(columns.values())).shape
    return columns | {
        name: values for name, values in arrays.items() if values.shape == shape and not values.dtype.names
    }


def _pcd(path: Path) -> dict[str, Array]:
    pypcd4 = optional("pypcd4", "clouds", "reading PCD")
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    header, marker, body = content.partition(b"\nDATA ascii")
    if marker:  # pypcd4 takes single spaces only
        content = header + marker + b"".join(b" ".join(line.split()) + b"\n" for line in body.splitlines())
    pcd = pypcd4.PointCloud.from_fileobj(io.BytesIO(content))
    records = np.atleast_1d(pcd.pc_data)
    _check_count(len(records), pcd.metadata.points)
    columns: dict[str, Array] = {}
    for name, values in named_columns(records).items():
        if name in ("rgb", "rgba") and values.itemsize == 4:  # packed bytes, whatever type the header claims
            packed = values.view(np.uint32)
            if marker and values.dtype.kind == "f" and (values == np.floor(values)).all():
                packed = values.astype(np.uint32)  # the integer was printed, not the float with its bits
            columns |= {c: (packed >> shift).astype(np.uint8) for c, shift in (("red", 16), ("green", 8), ("blue", 0))}
        elif not name.startswith("#"):  # pypcd4's name for padding
            columns[name] = values
    return columns


def _ply(path: Path) -> dict[str, Array]:
    ply = optional("trimesh.exchange.ply", "clouds", "reading PLY")
    with path.open("rb") as stream:
        elements = ply.load_ply(stream, fix_texture=False, skip_materials=True)["metadata"]["_ply_raw"]
    if "vertex" not in elements:
        raise ValueError("it has no vertex element")
    vertex = elements["vertex"]
    if vertex["length"] == 0:
        return {name: np.empty(0, np.float32) for name in vertex["properties"]}
    columns: dict[str, Array] = {}
    for name, dtype in vertex["properties"].items():
        if "," not in dtype:  # not a list
            values = np.asarray(vertex["data"][name]).ravel()
            if values.dtype == object:
                raise ValueError("its rows of vertices differ in length")
            _check_count(len(values), vertex["length"])
            columns[name] = values
    return columns


def _las(path: Path) -> dict[str, Array]:
    laspy = optional("laspy", "clouds", "reading LAS and LAZ")
    with laspy.open(path) as reader:
        count = reader.header.point_count
        if reader.header.are_points_compressed:
            optional("lazrs", "clouds", "reading LAZ")
        check_fits("the cloud", (count, len(list(reader.header.point_format.dimension_names))), 8)
        las = reader.read()
    _check_count(len(las.points), count)
    others = [name for name in las.point_format.dimension_names if name not in ("X", "Y", "Z")]
    columns = {name: np.asarray(las[name]) for name in (*XYZ, *others)}  # x, y and z come scaled, as float64
    return {name: values for name, values in columns.items() if values.ndim == 1}


def _check_count(found: int, promised: int) -> None:
    if found != promised:
        raise ValueError(f"its header promises {promised:,} points, but it holds {found:,}")


_READERS: dict[str, Callable[[Path], dict[str, Array]]] = {
    ".pcd": _pcd,
    ".ply": _ply,
    ".las": _las,
    ".laz": _las,
    ".npy": _numpy,
    ".npz": _numpy,
}
CLOUD_SUFFIXES = (".bin", *_READERS, *TEXT_SUFFIXES)
