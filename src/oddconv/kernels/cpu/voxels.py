"""Voxelisation: assigning points to grid cells by sorting their cells' keys, in NumPy.

positions [n, 3] as (x, y, z) -> cells [voxels, 3] as (z, y, x), counts [voxels], each point's voxel [n] or -1, and, if
asked for, each point's place in its voxel [n].
"""

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.grouping import group_keys, site_keys
from oddconv.dispatch.kernel import Builtin
from oddconv.dispatch.registry import register_kernel
from oddconv.ops.voxels import VOXELS, VoxelProblem, cell_positions


class Sorted(Builtin):
    name = "sorted"

    def run(self, p: VoxelProblem, state: None, /, positions: Array) -> tuple[Array, ...]:
        cells = cell_positions(positions, p.origin, p.voxel_size)
        inside = np.ones(len(positions), bool)
        for axis, size in zip(cells, p.grid, strict=True):
            inside &= (axis >= 0) & (axis < np.float64(size))
        for axis, end in zip(positions.T, p.end, strict=False):
            inside &= axis < positions.dtype.type(end)
        if not inside.all():
            cells = cells.compress(inside, axis=1)
        groups = group_keys(site_keys(cells[::-1].T, p.grid[::-1]))
        first = groups.first
        counts = groups.counts
        voxels = groups.of_row
        if not p.sort or p.max_voxels < len(groups):
            chosen = first.argsort()[: p.max_voxels]
            if p.sort:
                chosen.sort()
            number = np.full(len(groups), -1)
            number[chosen] = np.arange(len(chosen))
            first = first[chosen]
            counts = counts[chosen]
            voxels = number[voxels]
        voxel_of_point = np.full(len(inside), -1)
        place = np.full(len(inside) if p.places else 0, -1)
        voxel_of_point[inside] = voxels
        if p.places:
            within = np.empty_like(voxels)
            within[groups.order] = np.arange(len(voxels)) - np.repeat(groups.starts, groups.counts)
            place[inside] = np.where(voxels < 0, -1, within)
        return np.ascontiguousarray(cells.take(first, axis=1)[::-1].T, np.int64), counts, voxel_of_point, place


register_kernel(VOXELS.name, Sorted())
