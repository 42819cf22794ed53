"""The output sites of a strided or generative layer whose sites have no grid, as in MinkowskiEngine.

coords [n, 1 + rank] -> distinct coords [m, 1 + rank], sorted. The bounding box of all that the taps can reach stands in
for a grid, and `rulebook.reach` lists the sites on it.
"""

import math
from collections import Counter

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.rulebook.keys import key_variant
from oddconv.kernels.cpu.rulebook.reach import Axis, Reach
from oddconv.kernels.cpu.rulebook.site_keys import bounds_of
from oddconv.ops.bounds import Bounds
from oddconv.ops.cells import CELLS, CellsProblem
from oddconv.ops.indices import Indices


class Listed(Bound[CellsProblem]):
    name = "listed"

    def __init__(self, spec: CellsProblem, target: None) -> None:
        offsets = spec.displacements()
        distinct = [np.unique(along, return_inverse=True) for along in offsets.T]
        self._spec = spec
        self._taps = np.stack([step_of_tap for _, step_of_tap in distinct], 1)
        self._steps = [
            [(-(-offset // side), -offset % side) for offset in values.tolist()]
            for (values, _), side in zip(distinct, spec.cell, strict=True)
        ]
        self._most = max(Counter(map(tuple, offsets % spec.cell)).values())

    def _sites(self, coords: Indices, team: Team) -> Indices:
        p = self._spec
        if not len(coords.array):
            return Indices(coords.array.copy())
        bounds = p.out_bounds(bounds_of(coords))
        extent = bounds.extent(p.cell)
        axes = [
            Axis(factor=1, padding=-low, divisor=side, size=size, steps=steps, scale=side, origin=low)
            for low, side, size, steps in zip(bounds.low[1:], p.cell, extent[1:], self._steps, strict=True)
        ]
        reach = Reach(axes, self._taps, self._most, p.dtype, team, first_batch=bounds.low[0], floors=p.floors)
        longest = max(axis.size * axis.divisor for axis in axes)
        return Indices(
            reach.sites(key_variant(max(math.prod(extent), longest), p.rank), coords.array), {Bounds: bounds}
        )

    def reshape(self, call: Call[CellsProblem]) -> Run:
        def run(operands: Operands) -> Indices:
            return self._sites(call.native(operands["coords"]), call.team)

        return run


serve(CELLS, Listed)
