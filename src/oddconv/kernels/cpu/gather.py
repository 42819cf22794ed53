"""Gathering rows, forward and backward. Vectors run along the channels.

features [n, C], rows [m, k], weights [m, k] -> out [m, k, C], or [m, C] with weights.

The rows are first checked, and copied as int32. Forward, and for the weights' gradient, a task owns a run of queries.
For the features' gradient a task owns a run of features, and looks through all the rows for those. It adds in the order
of the rows, so the runs change no bit.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import equal, most, volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.keys import Coords, coordinate, coords_in, write_integers
from oddconv.kernels.cpu.rulebook.pairs import present
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import TEAM, Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.packing import COPY_WORK
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import fma, load_part, splat, store_part, total
from oddconv.ops.points import GATHER, GatherProblem
from oddconv.ops.points.clouds import MOST_POINTS, computed_in
from oddconv.ops.points.gather import BAD_ROWS

_CHECKED = 1 << 14  # rows in a task
_TASK_SIZE = 1 << 14  # gathered numbers


class _Check(NamedTuple):
    given: Coords
    limit: int
    rows: Int32s
    fault: Int64s  # [1]: a row that is outside, or -1


def _check(v: Variant, job: _Check, index: int) -> None:
    for i in range(index * _CHECKED, min((index + 1) * _CHECKED, job.given.rows)):
        row = coordinate(job.given, i, 0)
        job.rows[i] = row
        if not -1 <= row < job.limit:
            job.fault[0] = row


class _Job(NamedTuple):
    features: Floats
    feature_count: int
    channels: int
    rows: Int32s
    weights: Floats
    weighted: int  # a null pointer would not tell, since empty weights may have one too
    queries: int
    k: int
    run: int  # queries or features in a task
    grad: Floats = None
    out: Floats = None


def _job(plan: Plan, features: View, rows: View, weights: View | None) -> _Job:
    count, channels = features.shape
    queries, k = rows.shape
    plan.require(count <= MOST_POINTS, "features must have fewer than 2**31 - 1 rows, got {}", count)
    checked = plan.temporary(rows.shape, "int32")
    fault = plan.temporary((1,), "int64")
    write_integers(plan, fault.start, [-1])
    check = _Check(coords_in(View.dense(rows.start, (queries * k, 1), rows.dtype)), count, checked, fault)
    plan.launch(_check, Variant(), check, tasks=-(-queries * k // _CHECKED), work=queries * k * COPY_WORK)
    plan.require(equal(plan.read(fault), -1), BAD_ROWS, count, plan.read(fault))
    run = _TASK_SIZE // most(k * channels, 1) + 1
    return _Job(features, count, channels, checked, weights, weights is not None, queries, k, run)


def _work(job: _Job) -> int:
    return volume((job.queries, job.k, job.channels + 8, COPY_WORK))


def _gather(v: Variant, job: _Job, index: int) -> None:
    channels = job.channels
    first = index * job.run
    end = min(first + job.run, job.queries)
    for i in range(first * job.k, 0 if job.weighted else end * job.k):
        row = job.rows[i]
        for j in range(0, channels, v.lanes):
            value = load_part(v, job.features + (row * channels + j), channels - j) if row >= 0 else splat(v, 0)
            store_part(v, job.out + (i * channels + j), value, channels - j)
    for query in range(first, end if job.weighted else 0):
        for j in range(0, channels, v.lanes):
            value = splat(v, 0)
            for i in range(query * job.k, (query + 1) * job.k):
                if job.rows[i] >= 0:
                    feature = load_part(v, job.features + (job.rows[i] * channels + j), channels - j)
                    value = fma(splat(v, job.weights[i]), feature, value)
            store_part(v, job.out + (query * channels + j), value, channels - j)


@inline
def _add_share(v: Variant, job: _Job, i: int) -> None:
    weighted = job.weighted != 0
    weight = splat(v, job.weights[i]) if weighted else splat(v, 1)
    grad = job.grad + (i // job.k if weighted else i) * job.channels
    sums = job.out + job.rows[i] * job.channels
    for j in range(0, job.channels, v.lanes):
        left = job.channels - j
        store_part(v, sums + j, fma(weight, load_part(v, grad + j, left), load_part(v, sums + j, left)), left)


def _scatter(v: Variant, job: _Job, index: int) -> None:
    first = index * job.run
    end = min(first + job.run, job.feature_count)
    for i in range(first * job.channels, end * job.channels):
        job.out[i] = 0
    entries = job.queries * job.k
    for word in range(0, entries, 64):
        left = present(v, job.rows + word, entries - word, first, end)
        while left:
            _add_share(v, job, word + lowest_bit(left))
            left &= left - 1


def _weigh(v: Variant, job: _Job, index: int) -> None:
    for query in range(index * job.run, min((index + 1) * job.run, job.queries)):
        for i in range(query * job.k, (query + 1) * job.k):
            products = splat(v, 0)
            for j in range(0, job.channels if job.rows[i] >= 0 else 0, v.lanes):
                feature = load_part(v, job.features + (job.rows[i] * job.channels + j), job.channels - j)
                products = fma(feature, load_part(v, job.grad + (query * job.channels + j), job.channels - j), products)
            job.out[i] = total(products)


def gather(plan: Plan, features: View, rows: View, weights: View | None = None) -> list[View]:
    """Record the gathering, and give its one output. Operands are row-major, and the floats float32 or float64."""
    job = _job(plan, features, rows, weights)
    out = plan.output("out", (*(rows.shape if weights is None else rows.shape[:1]), job.channels), features.dtype)
    v = plain(host(), features.dtype)
    plan.launch(_gather, v, job._replace(out=out), tasks=-(-job.queries // job.run), work=_work(job))
    return [out]


def _gradients(
    plan: Plan, grad: View, features: View, rows: View, weights: View | None = None, *, wanted: tuple[str, ...]
) -> list[View]:
    job = _job(plan, features, rows, weights)._replace(grad=grad)
    v = plain(host(), features.dtype)
    shapes = {"features": features.shape, "weights": rows.shape}
    outs = {name: plan.output(name, shapes[name], features.dtype) for name in wanted}
    if "features" in outs:
        run = job.feature_count // (2 * TEAM - 1) + 1  # few runs, since each looks through all the rows
        tasks = -(-job.feature_count // run)
        plan.launch(_scatter, v, job._replace(run=run, out=outs["features"]), tasks=tasks, work=_work(job))
    if "weights" in outs:
        plan.launch(_weigh, v, job._replace(out=outs["weights"]), tasks=-(-job.queries // job.run), work=_work(job))
    return list(outs.values())


def _arrays(call: Call[GatherProblem], operands: Operands, *names: str) -> list[Array]:
    """Those that are given, with the floats in the kernels' dtype."""
    dtype = computed_in(call.problem.dtype)
    given = {name: call.native(operands[name]) for name in names if operands.get(name) is not None}
    return [x if name == "rows" else np.asarray(x, dtype) for name, x in given.items()]


class Rows(Bound[GatherProblem]):
    name = "rows"

    def __init__(self, spec: str, target: None) -> None:
        self._gather = Recorded(gather)

    def reshape(self, call: Call[GatherProblem]) -> Run:
        def run(operands: Operands) -> Array:
            (out,) = self._gather(*_arrays(call, operands, "features", "rows", "weights"), frame=call.frame)
            return out.astype(call.problem.dtype, copy=False)

        return run


class RowsGrad(Bound[GatherProblem]):
    name = "rows"

    def __init__(self, spec: str, target: None) -> None:
        self._gradients = Recorded(_gradients)

    def reshape(self, call: Call[GatherProblem]) -> Run:
        wanted = tuple(sorted(call.wanted))

        def run(operands: Operands) -> dict[str, Array]:
            arrays = _arrays(call, operands, "grad", "features", "rows", "weights")
            grads = dict(zip(wanted, self._gradients(*arrays, frame=call.frame, wanted=wanted), strict=True))
            if "features" in grads:
                grads["features"] = grads["features"].astype(call.problem.dtype, copy=False)
            return grads

        return run


serve(GATHER, Rows)
serve(GATHER.gradient, RowsGrad)
