"""Grouping points into voxels on their own device, in spconv's order, with one synchronisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.kernels.gpu.sites import NO_SITE, keys_of


class Voxels(NamedTuple):
    voxels: Tensor  # [V, max_points, F]: each voxel's first points, then zeros
    coords: Tensor  # [V, rank], int32, with the axes reversed: (z, y, x)
    counts: Tensor  # [V], int32
    voxel_of_point: Tensor  # [n], int64; -1 outside the grid, or in a voxel past `max_voxels`


def voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    low: Sequence[float],
    grid: Sequence[int],
    max_voxels: int,
    max_points: int,
) -> Voxels:
    """Voxels come in order of first appearance. `voxel_size`, `low` and `grid` follow the points' columns."""
    if math.prod(grid) >= 2**62 or max(grid) >= 2**31:
        raise ValueError(f"the grid {tuple(grid)} is too large for 64-bit keys and 32-bit indices; use larger voxels")
    cells, inside = _cells(points, voxel_size, low, grid)
    keys, order = torch.where(inside, keys_of(cells, tuple(grid[1:])), NO_SITE).sort(stable=True)
    run_start = torch.searchsorted(keys, keys)
    everyone = torch.arange(len(points), device=points.device)
    slot = torch.empty_like(order).scatter_(0, order, everyone - run_start)  # a point's place within its voxel
    opener = torch.empty_like(order).scatter_(0, order, order[run_start])  # the first point of its voxel
    opens = inside & (slot == 0)
    voxel = (opens.cumsum(0) - 1)[opener]
    count = min(int(opens.sum()), max_voxels)
    kept = inside & (voxel < count)
    stored = kept & (slot < max_points)

    # What is dropped goes to one spare row, so that no further size has to reach the host.
    voxels = points.new_zeros(count * max_points + 1, points.shape[1])
    voxels[torch.where(stored, voxel * max_points + slot, count * max_points)] = points
    coords = cells.new_empty(count + 1, len(grid))
    coords[torch.where(kept & opens, voxel, count)] = cells.flip(1)
    counts = cells.new_zeros(count + 1).index_add_(0, torch.where(stored, voxel, count), stored.int())
    return Voxels(
        voxels[:-1].view(count, max_points, points.shape[1]), coords[:-1], counts[:-1], torch.where(kept, voxel, -1)
    )


def _cells(
    points: Tensor, voxel_size: Sequence[float], low: Sequence[float], grid: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Each point's cell [n, rank], and whether it is in the grid. A NaN is not."""
    cells, inside = [], points.new_ones(len(points), dtype=torch.bool)
    for column, step, start, size in zip(points[:, : len(grid)].float().unbind(1), voxel_size, low, grid, strict=True):
        # CUDA divides by a Python number through its reciprocal, which would move points on a cell's border.
        cell = ((column - start) / column.new_full((), step)).floor()
        inside &= (cell >= 0) & (cell < size)
        cells.append(cell)
    return torch.where(inside[:, None], torch.stack(cells, 1), 0).int(), inside
