"""The cell of each point: floor((position - origin) / voxel size), in the precision of the positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View

CHUNK = 2048  # points or voxels in a task


class Grid(NamedTuple):
    """A grid of voxels, as arrays of a plan. Axes are in the points' order (x, y, z)."""

    limits: View  # [axes, 3], in the positions' dtype: see `limits_of`
    sizes: View  # [axes], int64; their product is below 2**62


def limits_of(origin: Sequence[float], voxel_size: Sequence[float], end: Sequence[float], dtype: str) -> Array:
    """[axes, 3]: each axis's origin, voxel size and end. If `end` is empty, only the grid ends the range."""
    with np.errstate(over="ignore"):
        return np.array(list(zip(origin, voxel_size, end or [np.inf] * len(origin), strict=True)), dtype)


def fixed_grid(
    plan: Plan, origin: Sequence[float], voxel_size: Sequence[float], sizes: Sequence[int], dtype: str
) -> Grid:
    """A grid that is the same in every call."""
    return Grid(plan.constant(limits_of(origin, voxel_size, (), dtype)), plan.integers(sizes))


class _Locating(NamedTuple):
    positions: Floats
    point_step: int
    axis_step: int
    points: int
    axes: int
    limits: Floats
    sizes: Int64s
    keys: Int64s


def _locate(v: Variant, job: _Locating, index: int) -> None:
    """A key is built from the last axis to the first. It needs no floor, since a negative quotient is outside."""
    first = index * CHUNK
    end = min(first + CHUNK, job.points)
    for point in range(first, end):
        job.keys[point] = 0
    for axis in range(job.axes - 1, -1, -1):
        column = job.positions + axis * job.axis_step
        origin = job.limits[3 * axis]
        voxel_size = job.limits[3 * axis + 1]
        far = job.limits[3 * axis + 2]
        size = job.sizes[axis]
        cells = float(size)
        for point in range(first, end):
            position = column[point * job.point_step]
            cell = (position - origin) / voxel_size
            key = job.keys[point]
            inside = (cell >= 0) & (cell < cells) & (position < far) & (key >= 0)
            job.keys[point] = key * size + int(cell) if inside else -1


def locate(plan: Plan, positions: View, grid: Grid, keys: View) -> None:
    """Record the filling of `keys` [n], int64, from the first columns of `positions` [n, axes or more]."""
    points = positions.shape[0]
    (axes,) = grid.sizes.shape
    job = _Locating(positions, positions.steps[0], positions.steps[1], points, axes, grid.limits, grid.sizes, keys)
    plan.launch(_locate, Variant(positions.dtype), job, tasks=-(-points // CHUNK), work=points * axes * 64)


class _Decoding(NamedTuple):
    keys: Int64s
    count: int  # type: ignore[assignment]
    axes: int
    sizes: Int64s
    cells: Floats  # of the variant's dtype, which here is an integer type


def _decode(v: Variant, job: _Decoding, index: int) -> None:
    for row in range(index * CHUNK, min((index + 1) * CHUNK, job.count)):
        key = job.keys[row]
        cell = job.cells + row * job.axes
        rest = max(key, 0)
        for axis in range(job.axes - 1):
            size = np.uint64(job.sizes[axis])  # which spares the division its corrections for signs
            outer = np.int64(np.uint64(rest) // size)
            cell[job.axes - 1 - axis] = -1 if key < 0 else rest - outer * job.sizes[axis]
            rest = outer
        cell[0] = -1 if key < 0 else rest


def cells_of(plan: Plan, keys: View, grid: Grid, dtype: str) -> View:
    """Record the output `cells` [n, axes], as (z, y, x). The key -1 gives -1 on every axis."""
    (count,) = keys.shape
    (axes,) = grid.sizes.shape
    cells = plan.output("cells", (count, axes), dtype)
    job = _Decoding(keys, count, axes, grid.sizes, cells)
    plan.launch(_decode, Variant(dtype), job, tasks=-(-count // CHUNK), work=count * axes * 128)
    return cells


def dynamic_voxels(plan: Plan, points: View, grid: Grid) -> View:
    """Record dynamic voxelisation: points [n, F] -> each one's cell [n, axes] in int32, or -1 on every axis."""
    keys = plan.temporary(points.shape[:1], "int64")
    locate(plan, points, grid, keys)
    return cells_of(plan, keys, grid, "int32")
