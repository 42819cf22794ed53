"""The rulebook of sites that have no grid, as in MinkowskiEngine, for any list of offsets.

coords [n, 1 + rank], targets [m, 1 + rank] -> table [taps, m], int32: the row of `coords` at each target plus each
offset, or -1. The bounding box of both sets and their taps stands in for a grid, and `rulebook.matching` fills the
table.
"""

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.rulebook.keys import key_variant
from oddconv.kernels.cpu.rulebook.matching import match, passes
from oddconv.kernels.cpu.rulebook.site_keys import Numbering, bounds_of, sorted_keys
from oddconv.ops.bounds import row_major_steps
from oddconv.ops.indices import Indices
from oddconv.ops.neighbours import NEIGHBOURS, NeighboursProblem
from oddconv.ops.table import Rulebook, with_structure


class Merge(Bound[NeighboursProblem]):
    name = "merge"

    def __init__(self, spec: NeighboursProblem, target: None) -> None:
        self._offsets = spec.displacements()
        self._mirrored = spec.is_mirrored
        self._passes = passes(self._offsets)

    def _table(self, coords: Indices, targets: Indices, call: Call[NeighboursProblem]) -> Rulebook:
        team = call.team
        taps, rank = self._offsets.shape
        if not (len(coords.array) and len(targets.array)):
            return Rulebook(np.full((taps, len(targets.array)), -1, np.int32))
        bounds = bounds_of(targets).grown(self._offsets).joined(bounds_of(coords))
        extent = bounds.extent()
        steps = row_major_steps(extent)
        v = key_variant(extent[0] * steps[0], rank)
        numbering = Numbering(extent, steps, origin=0, lows=bounds.low)
        sources, queries = sorted_keys(v, coords, numbering, team), sorted_keys(v, targets, numbering, team)
        assert sources is not None and queries is not None
        table = match(v, sources.distinct(), queries, self._passes, self._offsets @ np.array(steps[1:]), call)
        return with_structure(table, distinct=not queries.repeats, mirrored=self._mirrored)

    def reshape(self, call: Call[NeighboursProblem]) -> Run:
        def run(operands: Operands) -> Rulebook:
            coords = call.native(operands["coords"])
            return self._table(coords, call.native(operands.get("targets")) or coords, call)

        return run


serve(NEIGHBOURS, Merge)
