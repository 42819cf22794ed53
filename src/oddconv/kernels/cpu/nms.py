"""Greedy non-maximum suppression of rotated rectangles, on one thread.

boxes [n, 5], by falling score -> kept [n], bool. Only a kept rectangle is compared with later ones, so there is no n by
n matrix. `simd.rectangles` has the geometry.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Flags, Variant, lowest_bit
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.simd.rectangles import Rectangles, in_float64, nearby, rectangles, shared_area
from oddconv.ops.boxes import NMS, BoxProblem

_ROWS = 256  # in a task


class _Job(NamedTuple):
    boxes: Rectangles
    threshold: float
    kept: Flags


def _suppress(v: Variant, job: _Job, index: int) -> None:
    """Drop the later rectangles that overlap the kept ones of this task's rows.

    Tasks must run in order. One that is dropped becomes empty, so that no later test finds it.
    """
    r = job.boxes
    for i in range(index * _ROWS, min((index + 1) * _ROWS, r.count)):
        for first in range(i + 1, r.count if job.kept[i] else 0, v.lanes):
            left = nearby(v, r, i, r, first)
            while left:
                j = first + lowest_bit(left)
                left = left & left - 1
                shared = shared_area(r, i, r, j)
                both = 4 * (r.half_dx[i] * r.half_dy[i] + r.half_dx[j] * r.half_dy[j])
                if shared > job.threshold * (both - shared):
                    job.kept[j], r.x[j] = 0, np.nan


class Greedy(Bound[BoxProblem]):
    name = "greedy"

    def __init__(self, spec: str, target: None) -> None:
        self._v = in_float64()

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem
        alone = call.team._replace(size=1)

        def run(operands: Operands) -> Array:
            kept = np.ones(p.rows, bool)
            job = _Job(boxes=rectangles(call.native(operands["boxes"])), threshold=float(p.threshold), kept=kept)
            Launch(_suppress, self._v, job).run(alone, tasks=-(-p.rows // _ROWS), work=4 * p.rows**2)
            return kept

        return run


serve(NMS, Greedy)
