"""The bounding box of sites that have no declared grid. Kernels use it as the grid, to give sites their keys."""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, integers
from oddconv.base.sizes import least, most

KEY_LIMIT = 2**62  # a grid has fewer cells

# Messages, with gaps for a box's corners and a dtype.
TOO_FAR_APART = (
    "the coordinates are too far apart for 64-bit keys: they reach from {} to {}; "
    "use larger voxels, drop the outliers, or shift each sample towards the origin"
)
TOO_FAR_OUT = (
    "the output sites would reach from {} to {}, which does not fit {} coordinates; shift them towards the origin"
)


class Bounds(NamedTuple):
    """The least and the greatest value of each column of some coordinates, the batch first.

    In a plan they are `Size`s, for which `sides` and `fits` stand in for the two methods that raise.
    """

    low: Shape
    high: Shape

    @staticmethod
    def of(coords: Array) -> "Bounds":
        """The bounding box of `coords` [n, 1 + rank], where n is at least 1."""
        return Bounds(tuple(int(axis.min()) for axis in coords.T), tuple(int(axis.max()) for axis in coords.T))

    def joined(self, other: "Bounds") -> "Bounds":
        return Bounds(tuple(map(least, self.low, other.low)), tuple(map(most, self.high, other.high)))

    def grown(self, offsets: Array) -> "Bounds":
        """The box enlarged to hold every position that one of `offsets` [taps, rank] leads to."""
        below = (0, *offsets.min(0, initial=0).tolist())
        above = (0, *offsets.max(0, initial=0).tolist())
        low = tuple(n + offset for n, offset in zip(self.low, below, strict=True))
        return Bounds(low, tuple(n + offset for n, offset in zip(self.high, above, strict=True)))

    def floored(self, cell: Shape) -> "Bounds":
        """The box with its corners' positions rounded down to multiples of `cell`."""
        low, high = (tuple(n - n % side for n, side in zip(ends, (1, *cell), strict=True)) for ends in self)
        return Bounds(low, high)

    def sides(self, cell: Shape | None = None) -> Shape:
        """The number of cells along each column."""
        sizes = (1,) * len(self.low) if cell is None else (1, *cell)
        return tuple((high - low) // size + 1 for low, high, size in zip(self.low, self.high, sizes, strict=True))

    def extent(self, cell: Shape | None = None) -> Shape:
        """`sides`, once it is checked that their product fits a 64-bit key."""
        extent = self.sides(cell)
        if math.prod(extent) >= KEY_LIMIT:
            raise ValueError(TOO_FAR_APART.format(*self))
        return extent

    def fits(self, dtype: str) -> int:
        """Whether coordinates of this dtype can hold the whole box."""
        limits = np.iinfo(dtype)
        return (least(*self.low) >= limits.min) & (most(*self.high) <= limits.max)

    def check_dtype(self, dtype: str) -> None:
        if not self.fits(dtype):
            raise ValueError(TOO_FAR_OUT.format(*self, dtype))


def gaps(count: int) -> str:
    """The place of a tuple of `count` numbers, such as a corner, in a message that is formatted later."""
    return f"({', '.join(['{}'] * count)})"


def row_major_steps(extent: Shape) -> Shape:
    return tuple(math.prod(extent[axis + 1 :]) for axis in range(len(extent)))


def rank_of(name: str, shape: Shape) -> int:
    """The number of spatial axes of coordinates of this shape, which must be [n, 1 + rank]."""
    if len(shape) != 2 or not 2 <= shape[1] <= 5:
        raise ValueError(f"{name} need a row (batch, *position) for each site, with 1 to 4 axes; got shape {shape}")
    return shape[1] - 1


def checked_offsets(offsets: Ints, rank: int) -> Shape:
    """Validate the taps' offsets, given as `rank` integers for each tap in turn, and return them as a tuple."""
    flat = integers("offsets", offsets)
    if len(flat) % rank or max(map(abs, flat), default=0) >= 2**31:
        raise ValueError(f"offsets need {rank} integers for each tap, each below 2**31 in size; got {flat}")
    return flat
