"""The output sites of a strided or generative layer whose sites have no grid, as in MinkowskiEngine.

coords [n, 1 + rank] -> distinct coords [m, 1 + rank], sorted. The bounding box of all that the taps can reach stands in
for a grid, and `rulebook.reach` lists the sites on it.
"""

from collections import Counter

import numpy as np

from oddconv.base.memory import memory_limit
from oddconv.base.sizes import most, volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.rulebook.bounding import bounding_box, checked_extent
from oddconv.kernels.cpu.rulebook.inputs import SitesArgument, SitesInput, bounds_key
from oddconv.kernels.cpu.rulebook.keys import KeyWidth, write_integers
from oddconv.kernels.cpu.rulebook.reach import Axis, Reach
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.bounds import TOO_FAR_OUT, Bounds, gaps
from oddconv.ops.cells import CELLS, CellsProblem
from oddconv.ops.indices import Indices


def _reach(p: CellsProblem, bounds: Bounds) -> Reach:
    """How the taps lead to the cells of `bounds`."""
    offsets = p.displacements()
    axes = []
    taps = []
    for along, low, side, size in zip(offsets.T, bounds.low[1:], p.cell, bounds.sides(p.cell)[1:], strict=True):
        values, step_of_tap = np.unique(along, return_inverse=True)
        steps = [(-(-offset // side), -offset % side) for offset in values.tolist()]
        axes.append(Axis(factor=1, padding=-low, divisor=side, size=size, steps=steps, scale=side, origin=low))
        taps.append(step_of_tap)
    reached = max(Counter(map(tuple, offsets % p.cell)).values())
    return Reach(axes, np.stack(taps, 1), reached, first_batch=bounds.low[0], floors=p.floors)


def record(plan: Plan, p: CellsProblem, coords: SitesInput, memory: int) -> tuple[View, Bounds]:
    """Record the output `sites`. Returns it, and a box that holds it."""
    bounds = bounding_box(plan, coords).grown(p.displacements()).floored(p.cell)
    reach = _reach(p, bounds)
    with plan.when(coords.coords.rows):
        corner = gaps(1 + p.rank)
        plan.require(bounds.fits(p.dtype), TOO_FAR_OUT.format(corner, corner, p.dtype), *bounds.low, *bounds.high)
        cells = volume(checked_extent(plan, bounds, p.cell))
        width = KeyWidth.of(most(cells, *(volume((axis.size, axis.divisor)) for axis in reach.axes)), p.rank)
        reached = reach.search(plan, width, coords.coords, memory)
    sites = plan.output("sites", (reached.found.distinct, 1 + p.rank), p.dtype)
    with plan.when(coords.coords.rows):
        reach.decode(plan, width, reached, sites)
    return sites, bounds


class Listed(Bound[CellsProblem]):
    name = "listed"

    def __init__(self, spec: CellsProblem, target: None) -> None:
        plan = Plan()
        self._coords = SitesArgument(plan, "coords", spec.rank)
        _, bounds = record(plan, spec, self._coords.input, plan.argument("memory"))
        write_integers(plan, plan.argument("out_bounds"), (*bounds.low, *bounds.high))
        self._executor = Executor(plan)

    def reshape(self, call: Call[CellsProblem]) -> Run:
        columns = 1 + call.problem.rank

        def run(operands: Operands) -> Indices:
            coords = call.native(operands["coords"])
            arguments = self._coords.values(coords)
            out_bounds = np.empty((2, columns), np.int64)
            outputs = self._executor(call.team, call.frame, out_bounds=out_bounds, memory=memory_limit(), **arguments)
            self._coords.remember(coords, arguments, outputs)
            return Indices(outputs["sites"], {bounds_key(()): out_bounds})

        return run


serve(CELLS, Listed)
