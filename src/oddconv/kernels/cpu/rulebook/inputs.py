"""Sites as a plan's input, with what earlier calls found out about them: their bounding box and their sorted order."""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.kernels.cpu.rulebook.keys import Coords, coords_in
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.indices import Indices

_SORTED_ROWS = "sorted rows"
_FIELDS = (*Coords._fields, "bounds", "is_bounded", "order")


class SitesInput(NamedTuple):
    """Sites [n, 1 + rank] in a plan."""

    name: str  # for messages, and for the output that holds their order if they have to be sorted
    rank: int
    dtype: str  # empty if each call has its own
    coords: Coords
    bounds: int  # the address of int64 [2, 1 + rank]: the least and the greatest of each column
    is_bounded: int  # whether `bounds` is filled in already
    order: int  # the address of int32 [n + SENTINELS]: their rows in sorted order; 0 if that is not known

    @staticmethod
    def of(plan: Plan, name: str, view: View) -> "SitesInput":
        """Sites of which nothing is known."""
        bounds = plan.temporary((2, view.shape[1]), "int64")
        return SitesInput(name, view.shape[1] - 1, view.dtype, coords_in(view), bounds.start, is_bounded=0, order=0)


def bounds_key(grid: Shape) -> tuple[str, Shape]:
    """The name of a bounding box in `Indices.known`. The sites' maker may store one as loose as `grid`."""
    return "bounds", grid


class SitesArgument:
    """Sites that each Python call of a plan passes as `Indices`, on which it caches what it finds."""

    def __init__(self, plan: Plan, name: str, rank: int) -> None:
        self._names = [f"{name}.{field}" for field in _FIELDS]
        *coords, bounds, is_bounded, order = map(plan.argument, self._names)
        self._bounds_name = bounds.name
        self.input = SitesInput(name, rank, "", Coords._make(coords), bounds, is_bounded, order)

    def values(self, sites: Indices, grid: Shape = ()) -> dict[str, int | Array | None]:
        """The plan's arguments for these sites."""
        array = sites.array
        if not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="))
        itemsize = array.itemsize
        row_stride, axis_stride = array.strides
        bounds = sites.known.get(bounds_key(grid))
        values = (
            array if itemsize == 4 else 0,
            array if itemsize == 8 else 0,
            row_stride // itemsize,
            axis_stride // itemsize,
            len(array),
            np.empty(2 * array.shape[1], np.int64) if bounds is None else bounds,
            bounds is not None,
            sites.known.get(_SORTED_ROWS),
        )
        return dict(zip(self._names, values, strict=True))

    def remember(
        self, sites: Indices, arguments: dict[str, int | Array | None], outputs: dict[str, Array], grid: Shape = ()
    ) -> None:
        """Cache what a finished call found. Keys differ from call to call, but their order does not."""
        sites.known[bounds_key(grid)] = arguments[self._bounds_name]
        if self.input.name in outputs:
            sites.known[_SORTED_ROWS] = outputs[self.input.name]
