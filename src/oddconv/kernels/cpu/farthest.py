"""Farthest-point sampling, through `point_tree`. A task owns a sample.

Each point has a *gap*, its squared distance to the nearest pick. A node keeps each child's widest gap, and the lowest
row that has it, so the root names the next pick. A pick then narrows gaps only in the boxes that are nearer to it than
their widest.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, lowest_bit, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree import layout
from oddconv.kernels.cpu.point_tree.building import build
from oddconv.kernels.cpu.point_tree.layout import NO_ROW, SHIFT, WIDTH, Tree, first_leaf, greatest_of, least_of
from oddconv.kernels.cpu.point_tree.samples import Samples, cloud_of, run_count, samples_of
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, load, splat, splat_int, store, where
from oddconv.ops.points import FARTHEST, FarthestProblem

_PICK_WORK = 8192  # multiply-adds in the time that a pick takes


class _Job(NamedTuple):
    tree: Tree  # whose `lowest_rows` become those of the widest gaps
    points: Floats
    gaps: Floats  # [leaves, WIDTH]
    widest: Floats  # [nodes, WIDTH]
    picks: Samples
    rows: Int64s


@inline
def _open_gaps(v: Variant, gaps: Floats, rows: Int32s, first: int, end: int) -> None:
    for i in range(first * WIDTH, end * WIDTH, WIDTH):
        store(gaps + i, where(load(v, rows + i) == splat_int(v, NO_ROW), splat(v, 0), splat(v, math.inf)))


@inline
def _widest_of(v: Variant, gaps: Any, rows: Int32s) -> tuple[float, int]:
    widest = greatest_of(gaps)
    return widest, least_of(where(gaps == splat(v, widest), load(v, rows), splat_int(v, NO_ROW)))


@inline
def _narrow(v: Variant, job: _Job, pick: Floats, leaves: int, firsts: Int64s, top: int) -> None:
    tree = job.tree
    waiting = registers(0)  # a bit for each child of the node that is open on each level
    level = top
    number = 0  # within its level
    is_new = True
    while True:
        node = firsts[level] + number
        if is_new:
            waiting[level] = bits(layout.to_boxes(v, tree, node, pick) < load(v, job.widest + node * WIDTH))
        while level == 0 and waiting[0]:
            lane = lowest_bit(waiting[0])
            waiting[0] &= waiting[0] - 1
            leaf = leaves + number * WIDTH + lane
            gaps = load(v, job.gaps + leaf * WIDTH)
            distances = layout.to_points(v, tree, leaf, pick)
            gaps = where(distances < gaps, distances, gaps)
            store(job.gaps + leaf * WIDTH, gaps)
            cell = node * WIDTH + lane
            job.widest[cell], tree.lowest_rows[cell] = _widest_of(v, gaps, tree.rows + leaf * WIDTH)
        is_new = waiting[level] != 0
        if is_new:
            number = number * WIDTH + lowest_bit(waiting[level])
            waiting[level] &= waiting[level] - 1
            level -= 1
        elif level == top:
            return
        else:
            level += 1
            cell = firsts[level] * WIDTH + number
            gaps = load(v, job.widest + node * WIDTH)
            job.widest[cell], tree.lowest_rows[cell] = _widest_of(v, gaps, tree.lowest_rows + node * WIDTH)
            number >>= SHIFT


def _farthest(v: Variant, job: _Job, sample: int) -> None:
    tree = job.tree
    firsts = registers(0)
    top = layout.find_levels(tree, sample, firsts)
    root = firsts[top] * WIDTH
    leaves = first_leaf(tree, sample)
    _open_gaps(v, job.gaps, tree.rows, leaves, leaves - (-tree.sizes[sample] // WIDTH))
    _open_gaps(v, job.widest, tree.lowest_rows, firsts[0], firsts[top + 1])
    for i in range(job.picks.starts[sample], job.picks.starts[sample + 1]):
        gap, row = _widest_of(v, load(v, job.widest + root), tree.lowest_rows + root)
        job.rows[i] = row if gap > 0 else -1
        if gap > 0:
            _narrow(v, job, job.points + 3 * row, leaves, firsts, top)


def farthest(plan: Plan, points: View, counts: View, picks: View, total: int) -> View:
    """Record the sampling. `counts` and `picks` are int64 [samples], and the output is the rows [total]."""
    count = points.shape[0]
    rows = plan.output("rows", (total,), "int64")
    tree = build(plan, points, counts)
    job = _Job(
        tree=tree,
        points=points,
        gaps=plan.temporary((run_count(tree.samples, count, WIDTH), WIDTH), points.dtype),
        widest=plan.temporary((layout.node_room(count, counts.shape[0]), WIDTH), points.dtype),
        picks=samples_of(plan, picks, total, "picks", "the result"),
        rows=rows,
    )
    plan.launch(_farthest, layout.variant(points.dtype), job, tasks=counts.shape[0], work=volume((total, _PICK_WORK)))
    return rows


_recorded = Recorded(
    lambda plan, total, points, counts, picks: [farthest(plan, points, counts, picks, plan.read(total))]
)


class Pruned(Bound[FarthestProblem]):
    name = "tree"

    def __init__(self, spec: str, target: None) -> None:
        """One plan serves every size."""

    def reshape(self, call: Call[FarthestProblem]) -> Run:
        picks = np.array(call.problem.each_picks, np.int64)
        total = np.array(call.problem.out_shape, np.int64)

        def run(operands: Operands) -> Array:
            return _recorded(total, *cloud_of(call, operands, "points", "counts"), picks, frame=call.frame)[0]

        return run


serve(FARTHEST, Pruned)
