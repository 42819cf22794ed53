"""Building the tree: points [n, 3], counts [samples] -> `Tree`.

A task lists a sample's finite points. Launch after launch then cuts each run into four, down to chunks. A task divides
a chunk further, and writes its leaves and the lowest nodes. Last, a task bounds a sample's nodes, level by level.
"""

import math
from typing import NamedTuple

from oddconv.base.sizes import most
from oddconv.kernels.cpu.compiler.native import Int32s, Variant, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree import layout
from oddconv.kernels.cpu.point_tree.dividing import BUCKETS, Rows, divide
from oddconv.kernels.cpu.point_tree.layout import NO_ROW, WIDTH, Tree, find_levels, first_leaf, greatest_of, least_of
from oddconv.kernels.cpu.point_tree.samples import first_run, owner_of, run_count, samples_of
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import first_lanes, load, splat, splat_int, store, where
from oddconv.ops.points.clouds import MOST_POINTS

_CHUNK = 16 * WIDTH * WIDTH  # points
_POINT_WORK = 128  # multiply-adds in the time that a launch spends on one point
_LIST, _CUT, _FILL, _BOUND = range(4)  # the stages


class _Job(NamedTuple):
    tree: Tree
    order: Rows
    stage: int
    run: int  # points in a task that cuts or fills


class _Scratch(NamedTuple):
    ends: Int32s  # [BUCKETS]


@inline
def _list(job: _Job, sample: int) -> None:
    starts = job.tree.samples.starts
    end = starts[sample]
    for row in range(starts[sample], starts[sample + 1]):
        job.order.rows[end] = row
        end += layout.is_finite(job.order.points + 3 * row)
    job.tree.sizes[sample] = end - starts[sample]


@inline
def _clear_node(v: Variant, tree: Tree, node: int) -> None:
    for side in range(6):
        store(tree.boxes + (node * 6 + side) * WIDTH, splat(v, math.inf if side < 3 else -math.inf))
    store(tree.lowest_rows + node * WIDTH, splat_int(v, NO_ROW))


@inline
def _fill_leaf(v: Variant, job: _Job, leaf: int, rows: Int32s, count: int, node: int, lane: int) -> None:
    tree = job.tree
    points = tree.points + leaf * 3 * WIDTH
    for i in range(WIDTH):
        tree.rows[leaf * WIDTH + i] = rows[i] if i < count else NO_ROW
        for axis in range(3):
            points[axis * WIDTH + i] = job.order.points[3 * rows[i] + axis] if i < count else math.inf
    box = tree.boxes + (node * 6 * WIDTH + lane)
    for axis in range(3):
        positions = load(v, points + axis * WIDTH)
        box[axis * WIDTH] = least_of(positions)
        box[(3 + axis) * WIDTH] = greatest_of(where(first_lanes(v, count), positions, splat(v, -math.inf)))
    tree.lowest_rows[node * WIDTH + lane] = least_of(load(v, tree.rows + leaf * WIDTH))


@inline
def _divide(v: Variant, job: _Job, index: int, ends: Int32s) -> None:
    tree = job.tree
    sample = owner_of(tree.samples, index, job.run)
    start = tree.samples.starts[sample]
    begin = (index - first_run(tree.samples, sample, job.run)) * job.run
    end = min(begin + job.run, tree.sizes[sample])
    firsts = registers(0)
    find_levels(tree, sample, firsts)
    divide(job.order, start + begin, start + end, WIDTH if job.stage == _FILL else job.run // 4, ends)
    for first in range(begin, end if job.stage == _FILL else 0, WIDTH):
        node, lane = divmod(first // WIDTH, WIDTH)
        if lane == 0:
            _clear_node(v, tree, firsts[0] + node)
        leaf = first_leaf(tree, sample) + first // WIDTH
        _fill_leaf(v, job, leaf, job.order.rows + (start + first), end - first, firsts[0] + node, lane)


@inline
def _bound(v: Variant, tree: Tree, sample: int) -> None:
    firsts = registers(0)
    top = find_levels(tree, sample, firsts)
    for node in range(firsts[1 if tree.sizes[sample] else 0], firsts[top + 1]):
        _clear_node(v, tree, node)
    for level in range(top):
        for child in range(firsts[level], firsts[level + 1]):
            node, lane = divmod(child - firsts[level], WIDTH)
            node += firsts[level + 1]
            for side in range(6):
                corners = load(v, tree.boxes + (child * 6 + side) * WIDTH)
                tree.boxes[(node * 6 + side) * WIDTH + lane] = least_of(corners) if side < 3 else greatest_of(corners)
            tree.lowest_rows[node * WIDTH + lane] = least_of(load(v, tree.lowest_rows + child * WIDTH))


def _build(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    """The stages are one task, so that they are compiled together."""
    if job.stage == _LIST:
        _list(job, index)
    elif job.stage == _BOUND:
        _bound(v, job.tree, index)
    else:
        _divide(v, job, index, scratch.ends)


def build(plan: Plan, points: View, counts: View) -> Tree:
    """Record the tree of row-major `points`, float32 or float64, with int64 `counts`."""
    rows = points.shape[0]
    plan.require(rows <= MOST_POINTS, "points must have fewer than 2**31 - 1 rows, got {}; split the batch", rows)
    samples = samples_of(plan, counts, rows, "counts", "points")
    leaves = run_count(samples, rows, WIDTH)
    nodes = layout.node_room(rows, samples.length)
    tree = Tree(
        samples=samples,
        sizes=plan.temporary((samples.length,), "int64"),
        points=plan.temporary((leaves, 3, WIDTH), points.dtype),
        rows=plan.temporary((leaves, WIDTH), "int32"),
        boxes=plan.temporary((nodes, 2, 3, WIDTH), points.dtype),
        lowest_rows=plan.temporary((nodes, WIDTH), "int32"),
    )
    order = Rows(points, *(plan.temporary((rows,), "int32") for _ in range(3)))

    def record(stage: int, work: int, run: int | None = None) -> None:
        job = _Job(tree, order, stage, 0 if run is None else run)
        tasks = samples.length if run is None else run_count(samples, rows, run)
        plan.launch(_build, layout.variant(points.dtype), job, tasks=tasks, work=work, scratch=_Scratch(BUCKETS))

    record(_LIST, rows * _POINT_WORK // 8)
    cuts = ((most(rows - 1, 0) // _CHUNK).bit_length() + 1) // 2
    with plan.repeat(cuts) as done:
        record(_CUT, rows * _POINT_WORK, run=_CHUNK << 2 * (cuts - done))
    record(_FILL, rows * _POINT_WORK * 4, run=_CHUNK)
    record(_BOUND, rows)
    return tree
