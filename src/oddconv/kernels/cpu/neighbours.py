"""The rulebook of sites that have no grid, as in MinkowskiEngine, for any list of offsets.

coords [n, 1 + rank], targets [m, 1 + rank] -> table [taps, m], int32: the row of `coords` at each target plus each
offset, or -1. The bounding box of both sets and their taps stands in for a grid, and `rulebook.matching` fills the
table.
"""

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import memory_limit
from oddconv.base.sizes import equal, volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.rulebook.bounding import bounding_box, checked_extent
from oddconv.kernels.cpu.rulebook.first_rows import first_rows
from oddconv.kernels.cpu.rulebook.inputs import SitesArgument, SitesInput
from oddconv.kernels.cpu.rulebook.keys import KeyWidth, write_integers
from oddconv.kernels.cpu.rulebook.matching import Matching
from oddconv.kernels.cpu.rulebook.site_keys import Numbering, sorted_keys
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.bounds import row_major_steps
from oddconv.ops.neighbours import NEIGHBOURS, NeighboursProblem
from oddconv.ops.table import Rulebook, with_structure


def record(plan: Plan, offsets: Array, coords: SitesInput, targets: SitesInput | None, memory: int) -> tuple[View, int]:
    """Record the output `table`. Returns it, and whether the targets are known to be distinct."""
    out_rows = (targets or coords).coords.rows
    box = bounding_box(plan, coords)
    out_box = box if targets is None else bounding_box(plan, targets)
    matching = Matching(plan, offsets, out_rows, memory)
    has_sites = (coords.coords.rows > 0) & (out_rows > 0)
    with plan.when(equal(has_sites, 0)):
        matching.blank(KeyWidth(is_wide=0, rank=coords.rank))
    with plan.when(has_sites):
        bounds = out_box.grown(offsets).joined(box)
        extent = checked_extent(plan, bounds)
        width = KeyWidth.of(volume(extent), coords.rank)
        numbering = Numbering(extent, row_major_steps(extent), origin=0, lows=bounds.low)
        sources = sorted_keys(plan, width, coords, numbering)
        queries = sources if targets is None else sorted_keys(plan, width, targets, numbering)
        matching.match(width, first_rows(plan, width, sources).distinct, queries, numbering.steps[1:])
    return matching.table, has_sites & equal(queries.repeats, 0)


class Merge(Bound[NeighboursProblem]):
    name = "merge"

    def __init__(self, spec: NeighboursProblem, target: None) -> None:
        plan = Plan()
        self._mirrored = spec.is_mirrored
        self._coords = SitesArgument(plan, "coords", spec.rank)
        self._targets = SitesArgument(plan, "targets", spec.rank)
        targets = None if spec.on_itself else self._targets.input
        _, is_distinct = record(plan, spec.displacements(), self._coords.input, targets, plan.argument("memory"))
        write_integers(plan, plan.argument("is_distinct"), [is_distinct])
        self._executor = Executor(plan)

    def reshape(self, call: Call[NeighboursProblem]) -> Run:
        def run(operands: Operands) -> Rulebook:
            coords = call.native(operands["coords"])
            targets = call.native(operands.get("targets"))
            arguments = self._coords.values(coords)
            if targets is not None:
                arguments |= self._targets.values(targets)
            is_distinct: Array = np.empty(1, np.int64)
            outputs = self._executor(call.team, call.frame, is_distinct=is_distinct, memory=memory_limit(), **arguments)
            self._coords.remember(coords, arguments, outputs)
            if targets is not None:
                self._targets.remember(targets, arguments, outputs)
            return with_structure(outputs["table"], distinct=is_distinct.item() > 0, mirrored=self._mirrored)

        return run


serve(NEIGHBOURS, Merge)
