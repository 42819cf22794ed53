"""Each query's k nearest points, through `point_tree`. A child's key is its distance."""

import math
from typing import Any

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Variant, bit_count, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree.layout import LEVELS, NO_ROW, WIDTH, is_finite, least_of
from oddconv.kernels.cpu.point_tree.samples import cloud_of
from oddconv.kernels.cpu.point_tree.searching import Clouds, Job, Scratch, Search, moved_up, record, searching
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, load, splat, splat_int, store, where
from oddconv.ops.points import NEAREST, SearchProblem


@inline
def _start(v: Variant, job: Job, s: Scratch, centre: Floats, follows: bool) -> None:
    """No neighbour is farther than all of the last query's. In a scan's own order, that is a close bound."""
    bound = math.inf
    if follows and s.rows[job.k - 1] >= 0 and is_finite(centre):
        bound = 0.0
        for i in range(job.k):
            point = job.points + 3 * s.rows[i]
            x, y, z = point[0] - centre[0], point[1] - centre[1], point[2] - centre[2]
            bound = max(bound, x * x + y * y + z * z)
    for i in range(0, job.k, WIDTH):
        store(s.distances + i, splat(v, bound))
        store(s.rows + i, splat_int(v, NO_ROW if bound < math.inf else -1))


@inline
def _keys(v: Variant, job: Job, distances: Any, rows: Any) -> Any:
    return distances


@inline
def _precedes(distances: Any, rows: Any, other_distances: Any, other_rows: Any) -> Any:
    return (distances < other_distances) | ((distances == other_distances) & (rows < other_rows))


@inline
def _wanted(v: Variant, job: Job, s: Scratch, distances: Any, rows: Any) -> Any:
    return _precedes(distances, rows, splat(v, s.distances[job.k - 1]), splat_int(v, s.rows[job.k - 1]))


@inline
def _insert(v: Variant, job: Job, s: Scratch, distance: float, row: int) -> None:
    """Move the later entries up, a vector at a time from the end, with no branch for each."""
    new_distances = splat(v, distance)
    new_rows = splat_int(v, row)
    i = job.k - 1 & -WIDTH
    while True:
        distances = load(v, s.distances + i)
        rows = load(v, s.rows + i)
        earlier_distances = moved_up(splat(v, s.distances[i - 1]) if i else splat(v, -1), distances)
        earlier_rows = moved_up(splat_int(v, s.rows[i - 1]) if i else splat_int(v, 0), rows)
        leaves = _precedes(new_distances, new_rows, distances, rows)
        follows = _precedes(new_distances, new_rows, earlier_distances, earlier_rows)
        nearer = where(new_distances < distances, new_distances, distances)
        store(s.distances + i, where(nearer < earlier_distances, earlier_distances, nearer))
        store(s.rows + i, where(follows, earlier_rows, where(leaves, new_rows, rows)))
        if i == 0 or not bits(follows) & 1:
            return
        i -= WIDTH


@inline
def _visit(v: Variant, job: Job, s: Scratch, distances: Any, rows: Int32s) -> None:
    """Where far more points are wanted than the list holds, only the nearest of them enter."""
    kept = s.keys + LEVELS * WIDTH
    store(kept, distances)
    wanted = _wanted(v, job, s, distances, load(v, rows))
    left = bits(wanted)
    if bit_count(left) > 2 * job.k:
        bound = splat(v, 0)
        rest = distances
        for _ in range(job.k):
            bound = splat(v, least_of(rest))
            rest = where(bound < rest, rest, splat(v, math.inf))
        left &= bits(bound >= distances)
    while left:
        _insert(v, job, s, kept[lowest_bit(left)], rows[lowest_bit(left)])
        left &= left - 1


@inline
def _finish(job: Job, s: Scratch, query: int) -> None:
    for i in range(job.k):
        job.rows[query * job.k + i] = s.rows[i]
        job.distances[query * job.k + i] = s.distances[i]


_answer = searching(Search(_start, _keys, _wanted, _visit, _finish))


def _nearest(v: Variant, job: Job, index: int, scratch: Scratch) -> None:
    _answer(v, job, index, scratch)


def nearest(plan: Plan, clouds: Clouds, k: int) -> tuple[View, View]:
    """Record the search. Its outputs are the rows and their squared distances, [m, k] each."""
    shape = (clouds.queries.shape[0], k)
    rows = plan.output("rows", shape, "int64")
    distances = plan.output("distances", shape, clouds.points.dtype)
    record(plan, _nearest, clouds, rows, distances, None)
    return rows, distances


_recorded = Recorded(lambda plan, k, *clouds: nearest(plan, Clouds(*clouds), plan.read(k)))


class Walked(Bound[SearchProblem]):
    name = "tree"

    def __init__(self, spec: str, target: None) -> None:
        """One plan serves every size."""

    def reshape(self, call: Call[SearchProblem]) -> Run:
        k = np.array([call.problem.k], np.int64)

        def run(operands: Operands) -> tuple[Array, Array]:
            points = cloud_of(call, operands, "points", "counts")
            queries = cloud_of(call, operands, "queries", "query_counts")
            rows, distances = _recorded(k, *points, *queries, frame=call.frame)
            return rows, distances.astype(call.problem.dtype, copy=False)

        return run


serve(NEAREST, Walked)
