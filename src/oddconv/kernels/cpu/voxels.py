"""Voxels by sorting the points' keys, in NumPy."""

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.grouping import group_keys, site_keys
from oddconv.dispatch.kernel import Builtin
from oddconv.dispatch.registry import register_kernel
from oddconv.ops.voxels import VOXELS, VoxelProblem, cell_positions


class Sorted(Builtin):
    name = "sorted"

    def run(self, p: VoxelProblem, state: None, /, positions: Array) -> tuple[Array, ...]:
        cells, inside = cell_positions(positions, p.origin, p.voxel_size), np.ones(len(positions), bool)
        for axis, size in zip(cells, p.grid, strict=True):
            inside &= (axis >= 0) & (axis < np.float64(size))
        for axis, end in zip(positions.T, p.end, strict=False):
            inside &= axis < positions.dtype.type(end)
        if not inside.all():
            cells = cells.compress(inside, axis=1)
        groups = group_keys(site_keys(cells[::-1].T, p.grid[::-1]))
        first, counts, voxels = groups.first, groups.counts, groups.of_row
        if not p.sort or p.max_voxels < len(groups):
            chosen = first.argsort()[: p.max_voxels]
            if p.sort:
                chosen.sort()
            number = np.full(len(groups), -1)
            number[chosen] = np.arange(len(chosen))
            first, counts, voxels = first[chosen], counts[chosen], number[voxels]
        voxel_of_point, place = np.full(len(inside), -1), np.full(len(inside) if p.places else 0, -1)
        voxel_of_point[inside] = voxels
        if p.places:
            within = np.empty_like(voxels)
            within[groups.order] = np.arange(len(voxels)) - np.repeat(groups.starts, groups.counts)
            place[inside] = np.where(voxels < 0, -1, within)
        return np.ascontiguousarray(cells.take(first, axis=1)[::-1].T, np.int64), counts, voxel_of_point, place


register_kernel(VOXELS.name, Sorted())
