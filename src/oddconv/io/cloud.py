"""A point cloud in memory, whatever file it came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oddconv.base.checks import Array
from oddconv.io.names import default_fields, field_places, kept_places

_BLOCK_ROWS = 2**14


def named_columns(table: Array, fields: Sequence[str] | None = None) -> dict[str, Array]:
    """The columns of a record array, or of a plain one whose rows are points. `fields` names the latter's."""
    if table.dtype.names:
        if fields:
            raise ValueError("it names its own columns; leave out --fields (fields=)")
        columns: dict[str, Array] = {}
        for name in table.dtype.names:
            columns |= spread(name, table[name].reshape(table.size, math.prod(table.dtype[name].shape)))
        return columns
    if table.ndim != 2 or table.shape[1] < 3:
        raise ValueError(f"points need a row each, of x, y, z and any other fields; got the shape {table.shape}")
    if not fields:
        check_upright(*table.shape)
    return unnamed_columns(table, fields)


def unnamed_columns(table: Array, fields: Sequence[str] | None) -> dict[str, Array]:
    """The columns of a plain table, under the names `fields` or else the usual ones."""
    return dict(zip(default_fields(table.shape[1], fields), table.T, strict=True))


def spread(name: str, values: Array) -> dict[str, Array]:
    """Split a field [n, width] into columns. A wide field `h` gives `h__0000`, `h__0001` and so on."""
    if values.shape[1] == 1:
        return {name: values[:, 0]}
    return {f"{name}__{place:04d}": column for place, column in enumerate(values.T)}


def check_upright(rows: int, columns: int) -> None:
    """Refuse an unnamed table with so many columns for its rows that it may be transposed, or a height map."""
    if rows and columns > max(9, rows / 8):
        raise ValueError(
            f"points need a row each, but the shape ({rows}, {columns}) looks transposed, or like a grid of heights; "
            "if its rows are points, name their first columns with --fields x,y,z (fields=)"
        )


@dataclass(frozen=True, eq=False)
class Cloud:
    """A point cloud with named columns, as `read_cloud` returns it.

    Attributes:
        points: [n, fields], float32, or float64 where that is needed to keep the file's values.
        fields: The columns' names. x, y and z come first.
        kept: [points in the file], bool: False for a point that was dropped, since it had no finite position.

    >>> import numpy as np
    >>> from oddconv.io import Cloud
    >>> cloud = Cloud.of({"x": np.array([1.0, np.nan]), "y": np.zeros(2), "z": np.zeros(2)})
    >>> cloud.points.tolist(), cloud.dropped
    ([[1.0, 0.0, 0.0]], 1)
    """

    points: Array  # [n, fields]: float32, or float64 where that is needed to keep the file's values
    fields: tuple[str, ...]  # x, y and z come first
    kept: Array  # [points in the file], bool: False where a coordinate was NaN or infinite

    @classmethod
    def of(cls, columns: Mapping[str, Array]) -> "Cloud":
        """Gather columns by name, and drop the points that have no position. Words between features become NaN."""
        names = list(columns)
        arrays = list(columns.values())
        numeric = {place for place, values in enumerate(arrays) if values.dtype.kind in "biuf"}
        field_places([names[place] for place in sorted(numeric)])  # the coordinates must be among these
        places = kept_places(names, numeric)
        dtype = np.result_type(np.float32, *(arrays[place].dtype for place in numeric))
        kept = [arrays[place] if place in numeric else np.full(len(arrays[place]), np.nan) for place in places]
        return cloud_in_place(np.stack(kept, 1, dtype=dtype), field_places([names[place] for place in places]))

    @property
    def dropped(self) -> int:
        """How many of the file's points had no position."""
        return len(self.kept) - len(self.points)


def cloud_in_place(table: Array, fields: Mapping[str, int]) -> Cloud:
    """Make a cloud from the columns `fields` of a table, dropping non-finite points. The table is overwritten."""
    places = list(fields.values())
    points = table.reshape(-1)[: len(table) * len(places)].reshape(len(table), len(places))
    kept = np.empty(len(table), bool)
    count = 0
    for start in range(0, len(table), _BLOCK_ROWS):
        block = table[start : start + _BLOCK_ROWS, places]  # a copy
        finite = kept[start : start + _BLOCK_ROWS] = np.isfinite(block[:, :3]).all(1)
        block = block if finite.all() else block[finite]
        points[count : count + len(block)] = block
        count += len(block)
    return Cloud(points[:count], tuple(fields), kept)
