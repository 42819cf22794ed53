"""Each query's k nearest points, through `point_tree`. A child's key is its distance."""

import math
from typing import Any

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Int32s, Variant
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree.layout import LEVELS, WIDTH
from oddconv.kernels.cpu.point_tree.samples import cloud_of
from oddconv.kernels.cpu.point_tree.searching import Clouds, Job, Scratch, Search, most_promising, record, searching
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, load, splat, splat_int, store, where
from oddconv.ops.points import NEAREST, SearchProblem


@inline
def _start(job: Job, s: Scratch) -> None:
    for i in range(job.k):
        s.distances[i] = math.inf
        s.rows[i] = -1


@inline
def _keys(v: Variant, job: Job, distances: Any, rows: Any) -> Any:
    return distances


@inline
def _wanted(v: Variant, job: Job, s: Scratch, distances: Any, rows: Any) -> Any:
    worst = splat(v, s.distances[job.k - 1])
    return (distances < worst) | ((distances == worst) & (rows < splat_int(v, s.rows[job.k - 1])))


@inline
def _visit(v: Variant, job: Job, s: Scratch, distances: Any, rows: Int32s) -> None:
    """The points enter from the nearest on, so that none pushes another of them out."""
    kept = s.keys + LEVELS * WIDTH
    store(kept, distances)
    wanted = _wanted(v, job, s, distances, load(v, rows))
    while bits(wanted):
        lane = most_promising(v, distances, wanted)
        distance = kept[lane]
        row = rows[lane]
        distances = where(load(v, rows) == splat_int(v, row), splat(v, math.inf), distances)
        i = job.k - 1
        while i and (distance < s.distances[i - 1] or (distance == s.distances[i - 1] and row < s.rows[i - 1])):
            s.distances[i], s.rows[i] = s.distances[i - 1], s.rows[i - 1]
            i -= 1
        s.distances[i], s.rows[i] = distance, row
        wanted = _wanted(v, job, s, distances, load(v, rows))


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
