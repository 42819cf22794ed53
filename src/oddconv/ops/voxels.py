"""Assigning points to the cells of a grid. Axes are in the points' order, (x, y, z), until `cells` is made."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.ops.checks import Array, Shape
from oddconv.ops.sites import group_keys, site_keys


class Assignment(NamedTuple):
    cells: Array  # [voxels, axes], int64, axes reversed: (z, y, x)
    voxel_of_point: Array  # [points], int64: a row of `cells`, or -1 for a point that was dropped
    counts: Array  # [voxels], int64: the number of points in each

    @property
    def place(self) -> Array:
        """[points], int64: how many earlier points share each point's voxel; -1 for a dropped point."""
        groups, place = group_keys(self.voxel_of_point + 1), np.empty_like(self.voxel_of_point)
        place[groups.order] = np.arange(len(place)) - np.repeat(groups.starts, groups.counts)
        return np.where(self.voxel_of_point < 0, -1, place)


def cell_positions(positions: Array, origin: ArrayLike, voxel_size: ArrayLike) -> Array:
    """[axes, points]: floor((p - origin) / voxel_size), in float32 unless the positions need float64."""
    dtype = np.float32 if positions.dtype in (np.float16, np.float32) else np.float64
    with np.errstate(over="ignore", invalid="ignore"):  # such points fall outside every grid
        cells: Array = np.subtract(positions.T, np.asarray(origin, dtype)[:, None], dtype=dtype, order="C")
        cells /= np.asarray(voxel_size, dtype)[:, None]
    return np.floor(cells, out=cells)


def assign_voxels(cells: Array, grid: Shape, max_voxels: int | None = None, *, sort: bool = False) -> Assignment:
    """Number the occupied cells in order of first appearance, or with `sort` by (z, y, x).

    `cells` comes from `cell_positions`. Points outside the grid are dropped, NaN included, and so are those
    whose cell appears after `max_voxels` others.
    """
    inside = np.ones(cells.shape[1], bool)
    for axis, size in zip(cells, grid, strict=True):
        inside &= (axis >= 0) & (axis < np.float64(size))
    if not inside.all():
        cells = cells.compress(inside, axis=1)
    groups = group_keys(site_keys(cells[::-1].T, grid[::-1]))
    first, counts, voxels = groups.first, groups.counts, groups.of_row
    if not sort or (max_voxels is not None and max_voxels < len(groups)):
        chosen = first.argsort()[:max_voxels]
        if sort:
            chosen.sort()
        number = np.full(len(groups), -1)
        number[chosen] = np.arange(len(chosen))
        first, counts, voxels = first[chosen], counts[chosen], number[voxels]
    voxel_of_point = np.full(len(inside), -1)
    voxel_of_point[inside] = voxels
    return Assignment(cells.take(first, axis=1)[::-1].astype(np.int64).T, voxel_of_point, counts)
