"""Each query's lowest k rows within a radius, through `point_tree`. A child's key is its lowest row."""

import math
from typing import Any

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Variant, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree.layout import NO_ROW, WIDTH
from oddconv.kernels.cpu.point_tree.samples import cloud_of
from oddconv.kernels.cpu.point_tree.searching import Clouds, Job, Scratch, Search, moved_up, record, searching
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, load, splat, splat_int, store, to_float, where
from oddconv.ops.points import WITHIN, SearchProblem


@inline
def _start(v: Variant, job: Job, s: Scratch, centre: Floats, follows: bool) -> None:
    for i in range(0, job.k, WIDTH):
        store(s.rows + i, splat_int(v, NO_ROW))


@inline
def _keys(v: Variant, job: Job, distances: Any, rows: Any) -> Any:
    return where(distances < splat(v, job.limits[1]), to_float(v, rows), splat(v, math.inf))


@inline
def _wanted(v: Variant, job: Job, s: Scratch, keys: Any, rows: Any) -> Any:
    return (keys < splat(v, math.inf)) & (rows < splat_int(v, s.rows[job.k - 1]))


@inline
def _insert(v: Variant, job: Job, s: Scratch, row: int) -> None:
    """Move the later entries up, a vector at a time from the end, with no branch for each."""
    i = job.k - 1 & -WIDTH
    while True:
        rows = load(v, s.rows + i)
        before = s.rows[i - 1] + 0 if i else -1
        earlier = moved_up(splat_int(v, before), rows)
        lower = where(splat_int(v, row) < rows, splat_int(v, row), rows)
        store(s.rows + i, where(lower < earlier, earlier, lower))
        if before < row:
            return
        i -= WIDTH


@inline
def _visit(v: Variant, job: Job, s: Scratch, distances: Any, rows: Int32s) -> None:
    solid = (distances >= splat(v, job.limits[0])) | (distances == splat(v, 0))
    left = bits(solid & (distances < splat(v, job.limits[1])) & (load(v, rows) < splat_int(v, s.rows[job.k - 1])))
    while left:
        _insert(v, job, s, rows[lowest_bit(left)])
        left &= left - 1


@inline
def _finish(job: Job, s: Scratch, query: int) -> None:
    for i in range(job.k):
        job.rows[query * job.k + i] = s.rows[i] if s.rows[i] < NO_ROW else -1


_answer = searching(Search(_start, _keys, _wanted, _visit, _finish))


def _within(v: Variant, job: Job, index: int, scratch: Scratch) -> None:
    _answer(v, job, index, scratch)


def within(plan: Plan, clouds: Clouds, k: int, limits: View) -> View:
    """Record the search, for the `limits` of a `SearchProblem`. Its output is the rows [m, k]."""
    rows = plan.output("rows", (clouds.queries.shape[0], k), "int64")
    record(plan, _within, clouds, rows, None, limits)
    return rows


_recorded = Recorded(lambda plan, k, limits, *clouds: [within(plan, Clouds(*clouds), plan.read(k), limits)])


class Walked(Bound[SearchProblem]):
    name = "tree"

    def __init__(self, spec: str, target: None) -> None:
        """One plan serves every size."""

    def reshape(self, call: Call[SearchProblem]) -> Run:
        k = np.array([call.problem.k], np.int64)
        limits = call.problem.limits

        def run(operands: Operands) -> Array:
            points = cloud_of(call, operands, "points", "counts")
            queries = cloud_of(call, operands, "queries", "query_counts")
            return _recorded(k, limits, *points, *queries, frame=call.frame)[0]

        return run


serve(WITHIN, Walked)
