"""Greedy non-maximum suppression of rotated rectangles, on one thread.

boxes [n, 5], by falling score -> kept [n], bool. Only a kept rectangle is compared with later ones, so there is no n by
n matrix. `simd.rectangles` has the geometry.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Flags, Floats, Variant, lowest_bit
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import TEAM, Plan
from oddconv.kernels.cpu.simd.reals import in_float64, reals, stored_as
from oddconv.kernels.cpu.simd.rectangles import Rectangles, nearby, rectangles, shared_area
from oddconv.ops.boxes import NMS, BoxProblem

_ROWS = 256  # in a task


class _Job(NamedTuple):
    boxes: Rectangles  # all the lists, one after another
    length: int  # of a list
    threshold: Floats  # one number
    kept: Flags


def _suppress(v: Variant, job: _Job, index: int) -> None:
    """Drop the later rectangles of their list that overlap the kept ones of this task's rows.

    Tasks must run in order. One that is dropped gets NaN for its radius, so that no later test finds it.
    """
    r = job.boxes
    threshold = job.threshold[0]
    for i in range(index * _ROWS, min((index + 1) * _ROWS, r.count)):
        job.kept[i] = r.radius[i] >= 0
        end = (i // job.length + 1) * job.length if r.radius[i] > 0 else 0
        for first in range(i + 1, end, v.lanes):
            left = nearby(v, r, i, r, first)
            while left:
                j = first + lowest_bit(left)
                if j >= end:
                    break
                left = left & left - 1
                shared = shared_area(r, i, r, j)
                both = 4 * (r.half_dx[i] * r.half_dy[i] + r.half_dx[j] * r.half_dy[j])
                if shared > threshold * (both - shared):
                    r.radius[j] = math.nan


def nms_plan(dtype: str) -> Plan:
    """The plan from row-major `boxes` [lists, length, 5], float32 or float64, to `kept` [lists, length].

    `threshold` is the address of a float64. Steps that are recorded after these have only one thread.
    """
    plan = Plan()
    lists = plan.argument("lists")
    length = plan.argument("length")
    count = lists * length
    kept = plan.output("kept", (lists, length), "bool")
    boxes = rectangles(plan, reals(plan.argument("boxes"), dtype), count)
    job = _Job(boxes=boxes, length=length, threshold=plan.argument("threshold"), kept=kept)
    plan.let(TEAM, 1)
    plan.launch(_suppress, in_float64(), job, tasks=-(-count // _ROWS), work=volume((count, length, 4)))
    return plan


class Greedy(Bound[BoxProblem]):
    name = "greedy"

    def __init__(self, spec: str, target: None) -> None:
        self._dtype = stored_as(spec)
        self._executor = Executor(nms_plan(self._dtype))

    def reshape(self, call: Call[BoxProblem]) -> Run:
        rows = call.problem.rows
        threshold = np.array([call.problem.threshold], np.float64)

        def run(operands: Operands) -> Array:
            boxes = np.require(call.native(operands["boxes"]), self._dtype, ["C", "A"])
            return self._executor(call.team, boxes=boxes, lists=1, length=rows, threshold=threshold)["kept"].ravel()

        return run


serve(NMS, Greedy)
