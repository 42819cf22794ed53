"""Voxels by sorting the points' keys. The host waits once, to learn how many there are.

positions [n, 3] as (x, y, z) -> cells [voxels, 3] as (z, y, x), counts [voxels], each point's voxel [n] or -1, and, if
asked for, each point's place in its voxel [n].
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.rulebook.sites import NO_SITE, keys_of
from oddconv.ops.voxels import VoxelProblem

_FAR = 2.0**62  # beyond every grid


def forward(p: VoxelProblem, positions: Tensor) -> tuple[Tensor, ...]:
    cells, inside = _cells(p, positions)
    keys, order = torch.where(inside, keys_of(cells, p.grid[-2::-1]), NO_SITE).sort(stable=True)

    def unsorted(values: Tensor) -> Tensor:
        return torch.empty_like(order).scatter_(0, order, values)

    run_start = torch.searchsorted(keys, keys)
    place = unsorted(torch.arange(p.points, device=keys.device) - run_start)
    opens = inside & (place == 0)
    voxel = (opens.cumsum(0) - 1)[unsorted(order[run_start])]
    count = min(int(opens.sum()), p.max_voxels)
    kept = inside & (voxel < count)
    if p.sort:
        voxel = unsorted((kept & opens)[order].cumsum(0) - 1)

    # What is dropped goes to one spare row, so that no further size has to reach the host.
    voxel_cells = cells.new_empty(count + 1, len(p.grid))
    voxel_cells[torch.where(kept & opens, voxel, count)] = cells
    counts = cells.new_zeros(count + 1).index_add_(0, torch.where(kept, voxel, count), kept.long())
    places = torch.where(kept, place, -1) if p.places else place.new_empty(0)
    return voxel_cells[:-1], counts[:-1], torch.where(kept, voxel, -1), places


def _cells(p: VoxelProblem, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's cell [n, axes] with the axes reversed, and whether it is in the grid. A NaN is not."""
    cells = []
    inside = positions.new_ones(p.points, dtype=torch.bool)
    for column, start, step, size in zip(positions.unbind(1), p.origin, p.voxel_size, p.grid, strict=True):
        # CUDA divides by a Python number through its reciprocal, which would move points on a cell's border.
        cell = ((column - start) / column.new_full((), step)).floor()
        inside &= (cell >= 0) & (cell < _FAR)
        cells.append(torch.where(inside, cell, 0).long())
        inside &= cells[-1] < size
    for column, end in zip(positions.unbind(1), p.end, strict=False):
        inside &= column < end
    return torch.stack(cells[::-1], 1), inside
