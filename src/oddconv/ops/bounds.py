"""The bounding box of sites that have no declared grid. Kernels use it as the grid, to give sites their keys."""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, integers


class Bounds(NamedTuple):
    """The least and the greatest value of each column of some coordinates, the batch first."""

    low: Shape
    high: Shape

    @staticmethod
    def of(coords: Array) -> "Bounds":
        """The bounding box of `coords` [n, 1 + rank], where n is at least 1."""
        return Bounds(tuple(int(axis.min()) for axis in coords.T), tuple(int(axis.max()) for axis in coords.T))

    def joined(self, other: "Bounds") -> "Bounds":
        return Bounds(tuple(map(min, self.low, other.low)), tuple(map(max, self.high, other.high)))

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

    def extent(self, cell: Shape | None = None) -> Shape:
        """The number of cells along each column. Their product fits a 64-bit key."""
        sides = (1,) * len(self.low) if cell is None else (1, *cell)
        extent = tuple((high - low) // side + 1 for low, high, side in zip(self.low, self.high, sides, strict=True))
        if math.prod(extent) >= 2**62:
            raise ValueError(
                f"the coordinates are too far apart for 64-bit keys: they reach from {self.low} to {self.high}; "
                "use larger voxels, drop the outliers, or shift each sample towards the origin"
            )
        return extent

    def check_dtype(self, dtype: str) -> None:
        limits = np.iinfo(dtype)
        if min(self.low) < limits.min or max(self.high) > limits.max:
            raise ValueError(
                f"the output sites would reach from {self.low} to {self.high}, which does not fit {dtype} "
                "coordinates; shift them towards the origin"
            )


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
