"""Intersection areas of rotated rectangles.

a [n, 5], b [m, 5] -> areas [n, m], or [n] if paired. A task owns a run of the rows of `a`. It tests bounding circles a
vector at a time, and computes the exact area, in float64, only where those meet.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Float32s, Floats, Variant, address, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.simd.rectangles import Rectangles, in_float64, nearby, rectangles, shared_area
from oddconv.ops.boxes import OVERLAP, BoxProblem

_ROWS = 16  # in a task


class _Job(NamedTuple):
    a: Rectangles
    b: Rectangles
    paired: int
    narrow: Float32s  # the result, which starts as zeros; the pointer of the other width is null
    wide: Floats


@inline
def _store(job: _Job, cell: int, area: float) -> None:
    if address(job.wide):
        job.wide[cell] = area
    else:
        job.narrow[cell] = area


def _overlap(v: Variant, job: _Job, index: int) -> None:
    for i in range(index * _ROWS, min((index + 1) * _ROWS, job.a.count)):
        if job.paired:
            _store(job, i, shared_area(job.a, i, job.b, i))
        for first in range(0, 0 if job.paired else job.b.count, v.lanes):
            left = nearby(v, job.a, i, job.b, first)
            while left:
                j = first + lowest_bit(left)
                left = left & left - 1
                _store(job, i * job.b.count + j, shared_area(job.a, i, job.b, j))


class Clamped(Bound[BoxProblem]):
    name = "clamped"

    def __init__(self, spec: str, target: None) -> None:
        self._v = in_float64()

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem
        wide = call.problem.dtype == "float64"

        def run(operands: Operands) -> Array:
            a, b = (rectangles(call.native(operands[name])) for name in "ab")
            out = np.zeros(p.out_shape, np.float64 if wide else np.float32)
            job = _Job(a=a, b=b, paired=p.paired, narrow=None if wide else out, wide=out if wide else None)
            Launch(_overlap, self._v, job).run(call.team, tasks=-(-p.rows // _ROWS), work=p.work)
            return out.astype(p.dtype, copy=False)

        return run


serve(OVERLAP, Clamped)
