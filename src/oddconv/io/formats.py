"""Reading a cloud from any supported file, and writing one as PLY."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from oddconv.io.cloud import Cloud, coordinate_places, named_columns, unnamed_columns
from oddconv.io.files import PathLike, reading
from oddconv.io.las import read_las
from oddconv.io.pcd import read_pcd
from oddconv.io.ply import read_ply
from oddconv.io.raw import read_raw
from oddconv.io.text import read_text
from oddconv.ops.checks import Array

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
            return Cloud.of(unnamed_columns(read_raw(file, columns)))
        if suffix in TEXT_SUFFIXES:
            return read_text(file, decimal)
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
    if places := coordinate_places(list(arrays)):
        columns = {name: values for place, (name, values) in enumerate(arrays.items()) if place in places}
        if len({values.shape for values in columns.values()}) > 1:
            shapes = ", ".join(f"{name} is {values.shape}" for name, values in columns.items())
            raise ValueError(f"its coordinates differ in shape: {shapes}")
    else:
        tables = [name for name in arrays if name.lower() in ("points", "xyz")] or list(arrays)
        if len(tables) != 1:
            raise ValueError(f"it holds {', '.join(arrays) or 'nothing'}; name the array of points 'points'")
        columns = named_columns(arrays[tables[0]])
    shape = next(iter(columns.values())).shape
    columns |= {name: values for name, values in arrays.items() if values.shape == shape and not values.dtype.names}
    return {name: values.ravel() if values.ndim != 1 else values for name, values in columns.items()}


_READERS: dict[str, Callable[[Path], dict[str, Array]]] = {
    ".pcd": read_pcd,
    ".ply": read_ply,
    ".las": read_las,
    ".laz": read_las,
    ".npy": _numpy,
    ".npz": _numpy,
}
CLOUD_SUFFIXES = (".bin", *_READERS, *TEXT_SUFFIXES)
