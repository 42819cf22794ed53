"""Intersection areas of rotated rectangles.

a [n, 5], b [m, 5] -> areas [n, m], or [n] if paired. A task owns a run of the rows of `a`. It tests bounding circles a
vector at a time, and computes the exact area, in float64, only where those meet.
"""

import functools
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import LARGEST, volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Variant, lowest_bit
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.simd.reals import Reals, clear, in_float64, reals, stored_as, write
from oddconv.kernels.cpu.simd.rectangles import Rectangles, nearby, rectangles, shared_area
from oddconv.ops.boxes import OVERLAP, BoxProblem

_ROWS = 16  # in a task


class _Job(NamedTuple):
    a: Rectangles
    b: Rectangles
    paired: int
    areas: Reals


def _overlap(v: Variant, job: _Job, index: int) -> None:
    columns = job.b.count
    for i in range(index * _ROWS, min((index + 1) * _ROWS, job.a.count)):
        if job.paired:
            write(job.areas, i, shared_area(job.a, i, job.b, i))
            continue
        clear(job.areas, i * columns, columns)
        for first in range(0, columns, v.lanes):
            left = nearby(v, job.a, i, job.b, first)
            while left:
                j = first + lowest_bit(left)
                left = left & left - 1
                write(job.areas, i * columns + j, shared_area(job.a, i, job.b, j))


def overlap_plan(dtype: str, paired: bool) -> Plan:
    """The plan from `a` [rows, 5] and `b` [columns, 5] to `areas`, all row-major and float32 or float64.

    If `paired`, the caller has checked that `columns` equals `rows`.
    """
    plan = Plan()
    rows = plan.argument("rows")
    columns = plan.argument("columns")
    shape = (rows,) if paired else (rows, columns)
    work = volume((*shape, 32))
    plan.require(work < LARGEST, "{} by {} rectangles are too many", rows, columns)
    areas = plan.output("areas", shape, dtype)
    a = rectangles(plan, reals(plan.argument("a"), dtype), rows)
    b = rectangles(plan, reals(plan.argument("b"), dtype), columns)
    job = _Job(a=a, b=b, paired=paired, areas=reals(areas.start, dtype))
    plan.launch(_overlap, in_float64(), job, tasks=-(-rows // _ROWS), work=work)
    return plan


class Clamped(Bound[BoxProblem]):
    name = "clamped"

    def __init__(self, spec: str, target: None) -> None:
        self._dtype = stored_as(spec)
        self._executor = functools.cache(lambda paired: Executor(overlap_plan(self._dtype, paired)))

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem
        executor = self._executor(p.paired)

        def run(operands: Operands) -> Array:
            a, b = (np.require(call.native(operands[name]), self._dtype, ["C", "A"]) for name in "ab")
            areas = executor(call.team, call.frame, a=a, b=b, rows=p.rows, columns=p.columns)["areas"]
            return areas.astype(p.dtype, copy=False)

        return run


serve(OVERLAP, Clamped)
