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
    place: Array  # [points], int64: how many earlier points share the voxel; -1 for a dropped point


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
    points = cells.shape[1]
    kept = np.flatnonzero(((cells >= 0) & (cells < np.array(grid, np.float64)[:, None])).all(0))
    coords = cells[::-1].take(kept, axis=1).astype(np.int64)
    groups = group_keys(site_keys(coords.T, grid[::-1]))
    chosen = np.arange(len(groups))
    if not sort or (max_voxels is not None and max_voxels < len(groups)):
        chosen = groups.first.argsort()[:max_voxels]
        if sort:
            chosen.sort()
    number = np.full(len(groups), -1)
    number[chosen] = np.arange(len(chosen))
    rows, voxels = kept[groups.order], np.repeat(number, groups.counts)
    voxel_of_point, place = np.full(points, -1), np.full(points, -1)
    voxel_of_point[rows] = voxels
    place[rows] = np.where(voxels < 0, -1, np.arange(len(rows)) - np.repeat(groups.starts, groups.counts))
    return Assignment(coords.take(groups.first[chosen], axis=1).T, voxel_of_point, groups.counts[chosen], place)
