"""A point cloud in memory, whatever file it came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oddconv.ops.checks import Array

XYZ = ("x", "y", "z")
_SPELLINGS = (  # of each coordinate; where a file has several, the first wins
    ("x", "easting", "east", "e"),
    ("y", "northing", "north", "n"),
    ("z", "elevation", "elev", "height", "altitude", "alt", "up", "h"),
)
UNIT = r"(?:[mck]?m|ft|feet|met(?:er|re)s?)"
_UNIT_SUFFIX = re.compile(rf"[ _/,]+(?:in )?{UNIT}$")
_BLOCK_ROWS = 2**14
_SYNONYMS = {
    "easting": "x",
    "northing": "y",
    "elevation": "z",
    "i": "intensity",
    "reflectance": "intensity",
    "remission": "intensity",
    "r": "red",
    "g": "green",
    "b": "blue",
}


def _bare(name: str) -> str:
    return name.replace("[", "(").partition("(")[0].strip().lstrip("/#% ").lower().removeprefix("scalar_")


def field_name(name: str) -> str:
    """Our spelling of a column's name: `//X`, `x (m)` and `Easting` are `x`; `scalar_Intensity` is `intensity`."""
    return _SYNONYMS.get(_bare(name), _bare(name))


def coordinate_places(names: Sequence[str]) -> list[int]:
    """Where x, y and z are among the names of columns. Empty unless all three are there."""
    bare = [_UNIT_SUFFIX.sub("", _bare(name)) for name in names]
    found = [next((spelling for spelling in spellings if spelling in bare), "") for spellings in _SPELLINGS]
    return [bare.index(spelling) for spelling in found] if all(found) else []


def field_places(names: Sequence[str]) -> dict[str, int]:
    """Our name for each column, with its place. x, y and z come first."""
    coordinates = coordinate_places(names)
    if not coordinates:
        raise ValueError(f"it needs numeric fields named x, y and z, but has {', '.join(names) or 'none'}")
    fields = dict(zip(XYZ, coordinates, strict=True))
    for place, name in enumerate(names):
        if place not in coordinates:
            spellings = field_name(name), name, f"column{place + 1}"
            fields[next(spelling for spelling in spellings if spelling not in fields)] = place
    return fields


def default_fields(columns: int) -> list[str]:
    """Names for columns that have none, after the data sets that use each count."""
    known = {4: ["intensity"], 5: ["intensity", "ring"], 6: ["red", "green", "blue"]}
    return [*XYZ, *known.get(columns, [f"column{number}" for number in range(4, columns + 1)])]


def named_columns(table: Array) -> dict[str, Array]:
    """The columns of a record array, or of a plain one whose rows are points."""
    if table.dtype.names:
        return {name: table[name].ravel() for name in table.dtype.names if not table.dtype[name].shape}
    if table.ndim != 2 or table.shape[1] < 3:
        raise ValueError(f"points need a row each, of x, y, z and any other fields; got the shape {table.shape}")
    check_upright(*table.shape)
    return unnamed_columns(table)


def unnamed_columns(table: Array) -> dict[str, Array]:
    return dict(zip(default_fields(table.shape[1]), table.T, strict=True))


def check_upright(rows: int, columns: int) -> None:
    """Refuse an unnamed table that is far likelier to be transposed or flattened than to be so few, so wide points."""
    if rows and columns > max(2 * rows, 9 if rows >= 3 else 64):
        raise ValueError(
            f"points need a row each, but the shape ({rows}, {columns}) looks transposed; "
            f"transpose it, or name the columns if these are {rows} points of {columns} fields"
        )


@dataclass(frozen=True, eq=False)
class Cloud:
    points: Array  # [n, fields]: float32, or float64 where that is needed to keep the file's values
    fields: tuple[str, ...]  # x, y and z come first
    kept: Array  # [points in the file], bool: False where a coordinate was NaN or infinite

    @classmethod
    def of(cls, columns: Mapping[str, Array]) -> "Cloud":
        """Gather numeric columns by name, and drop the points that have no position."""
        names = [name for name, values in columns.items() if values.dtype.kind in "biuf"]
        dtype = np.result_type(np.float32, *(columns[name].dtype for name in names))
        fields = field_places(names)
        return cloud_in_place(np.stack([columns[name] for name in names], 1, dtype=dtype), fields)

    @property
    def dropped(self) -> int:
        """How many of the file's points had no position."""
        return len(self.kept) - len(self.points)


def cloud_in_place(table: Array, fields: Mapping[str, int]) -> Cloud:
    """The cloud of these columns of a table. It takes over the table's memory, so that no second copy is needed."""
    places = list(fields.values())
    points = table.reshape(-1)[: len(table) * len(places)].reshape(len(table), len(places))
    kept, count = np.empty(len(table), bool), 0
    for start in range(0, len(table), _BLOCK_ROWS):
        block = table[start : start + _BLOCK_ROWS, places]  # a copy
        finite = kept[start : start + _BLOCK_ROWS] = np.isfinite(block[:, :3]).all(1)
        block = block if finite.all() else block[finite]
        points[count : count + len(block)] = block
        count += len(block)
    return Cloud(points[:count], tuple(fields), kept)
