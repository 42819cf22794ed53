"""A point cloud in memory, whatever file it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from oddconv.ops.checks import Array

XYZ = ("x", "y", "z")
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


def field_name(name: str) -> str:
    """Our spelling of a column's name: `//X`, `x (m)` and `Easting` are `x`; `scalar_Intensity` is `intensity`."""
    bare = name.replace("[", "(").partition("(")[0].strip().lstrip("/# ").lower().removeprefix("scalar_")
    return _SYNONYMS.get(bare, bare)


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
    return dict(zip(default_fields(table.shape[1]), table.T, strict=True))


@dataclass(frozen=True, eq=False)
class Cloud:
    points: Array  # [n, fields]: float32, or float64 where that is needed to keep the file's values
    fields: tuple[str, ...]  # x, y and z come first
    kept: Array  # [points in the file], bool: False where a coordinate was NaN or infinite

    @classmethod
    def of(cls, columns: Mapping[str, Array]) -> Self:
        """Gather numeric columns by name, and drop the points that have no position."""
        named: dict[str, Array] = {}
        for name, values in columns.items():
            if values.dtype.kind in "biuf":
                named[name if field_name(name) in named else field_name(name)] = values
        if not named.keys() >= set(XYZ):
            raise ValueError(f"it needs numeric fields named x, y and z, but has {', '.join(named) or 'none'}")
        fields = (*XYZ, *(name for name in named if name not in XYZ))
        dtype = np.result_type(np.float32, *(values.dtype for values in named.values()))
        points = np.stack([named[name] for name in fields], 1, dtype=dtype)
        kept = np.asarray(np.isfinite(points[:, :3]).all(1))
        return cls(points if kept.all() else points[kept], fields, kept)

    @property
    def dropped(self) -> int:
        """How many of the file's points had no position."""
        return len(self.kept) - len(self.points)
