"""Reading a cloud from any supported file, and writing one as PLY."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from oddconv.base.checks import Array
from oddconv.io.cloud import Cloud, named_columns, unnamed_columns
from oddconv.io.files import PathLike, reading
from oddconv.io.las import read_las
from oddconv.io.names import coordinate_places
from oddconv.io.pcd import read_pcd
from oddconv.io.ply import read_ply
from oddconv.io.raw import read_raw
from oddconv.io.text import read_text

# For each suffix, the arguments of `read_cloud` that tell how to parse such a file.
FORMAT_OPTIONS: dict[str, tuple[str, ...]] = {
    ".bin": ("columns", "dtype", "fields"),
    **dict.fromkeys((".pcd", ".ply"), ("decimal",)),
    **dict.fromkeys((".las", ".laz"), ()),
    **dict.fromkeys((".npy", ".npz"), ("fields",)),
    **dict.fromkeys((".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc"), ("decimal", "fields")),
}
_PLY_TYPES = {"float32": "float", "float64": "double", "uint8": "uchar"}


def read_cloud(
    path: PathLike,
    *,
    columns: int | None = None,
    decimal: str | None = None,
    fields: Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
) -> Cloud:
    """Read the points of a file, by its suffix.

    A file that can be read in two ways is refused, with the name of the argument that settles it.

    Args:
        path: The file.
        columns: The number of values per point, should it be a `.bin` file.
        decimal: The decimal mark, should it hold numbers as text.
        fields: Names for the first columns of a text file, in place of any header, or of an unnamed table.
        dtype: The type of a `.bin` file's values.

    Returns:
        The points [n, fields], whose first fields are x, y and z.

    >>> import numpy as np
    >>> from oddconv.io import read_cloud
    >>> np.savez("scan.npz", x=[1.0], y=[2.0], z=[3.0], intensity=[0.5])
    >>> cloud = read_cloud("scan.npz")
    >>> cloud.fields, cloud.points.tolist()
    (('x', 'y', 'z', 'intensity'), [[1.0, 2.0, 3.0, 0.5]])
    """
    if columns is not None and (not isinstance(columns, int | np.integer) or columns < 3):
        raise ValueError(f"columns must be an integer of at least 3, got {columns!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if fields is not None:
        if isinstance(fields, str) or not all(isinstance(name, str) for name in fields):
            raise ValueError(f"fields must be a list of names, got {fields!r}")
        if not coordinate_places(fields) or len(set(fields)) < len(fields):
            raise ValueError(f"fields must be distinct names that include x, y and z, got {fields!r}")
    stored = None if dtype is None else _number_type(dtype)
    with reading(path, "a point cloud") as file:
        suffix = file.suffix.lower()
        if suffix not in FORMAT_OPTIONS:
            raise ValueError(f"its suffix is none of {' '.join(FORMAT_OPTIONS)}")
        for name, value in (("fields", fields), ("dtype", dtype)):
            if value is not None and name not in FORMAT_OPTIONS[suffix]:
                raise ValueError(f"{name} does not apply to a {suffix} file; leave it out")
        match suffix:
            case ".bin":
                return Cloud.of(unnamed_columns(read_raw(file, columns, stored), fields))
            case ".pcd":
                return Cloud.of(read_pcd(file, decimal))
            case ".ply":
                return Cloud.of(read_ply(file, decimal))
            case ".las" | ".laz":
                return Cloud.of(read_las(file))
            case ".npy" | ".npz":
                return Cloud.of(_numpy(file, fields))
        return read_text(file, decimal, fields)


def _number_type(dtype: DTypeLike) -> np.dtype[np.generic]:
    with contextlib.suppress(TypeError, SyntaxError):
        if (stored := np.dtype(dtype)).kind in "iuf":
            return stored
    raise ValueError(f"dtype must be a NumPy type of numbers, such as float64, int32 or >f4, got {dtype!r}")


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


def _numpy(path: Path, fields: Sequence[str] | None) -> dict[str, Array]:
    """The columns of an `.npy` table, or of an `.npz` file with a table of points or an array for each column."""
    arrays = load_arrays(path)
    if isinstance(arrays, np.ndarray):
        return named_columns(arrays, fields)
    if places := coordinate_places(list(arrays)):
        if fields:
            raise ValueError("it names its own columns; leave out --fields (fields=)")
        columns = {name: values for place, (name, values) in enumerate(arrays.items()) if place in places}
        if len({values.shape for values in columns.values()}) > 1:
            shapes = ", ".join(f"{name} is {values.shape}" for name, values in columns.items())
            raise ValueError(f"its coordinates differ in shape: {shapes}")
    else:
        tables = [name for name in arrays if name.lower() in ("points", "xyz")] or list(arrays)
        if len(tables) != 1:
            raise ValueError(f"it holds {', '.join(arrays) or 'nothing'}; name the array of points 'points'")
        columns = named_columns(arrays.pop(tables[0]), fields)
        if twice := [name for name in columns if name in arrays]:
            raise ValueError(f"{twice[0]} is an array, and also a column of {tables[0]}; name those with --fields")
    shape = next(iter(columns.values())).shape
    columns |= {name: values for name, values in arrays.items() if values.shape == shape and not values.dtype.names}
    return {name: values.ravel() if values.ndim != 1 else values for name, values in columns.items()}
