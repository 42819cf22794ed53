"""Which points lie in which boxes. A task owns a run of points, which stay in its cache for all the boxes.

boxes [n, 7], points [m, 3] -> bool [n, m]. The points are transposed to [3, m] in float64, so that a vector of them is
rotated into a box's frame and compared with its half sides.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import volume
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Flags, Floats, Variant, lowest_bit
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.simd.elementary import cos_and_sin
from oddconv.kernels.cpu.simd.reals import Reals, in_float64, is_solid, read, reals, stored_as
from oddconv.kernels.cpu.simd.vector import bits, load, splat
from oddconv.ops.boxes import CONTAIN, BoxProblem

_BOXES = 1024  # that a task unpacks
_POINTS = 1024  # in a task; whole vectors


class _Job(NamedTuple):
    boxes: Reals
    box_count: int
    margin: Floats  # one number
    unpacked: Floats  # [box_count, 8]: the centre, the half sides, and the heading's cosine and sine
    points: Reals
    point_count: int
    inside: Flags


class _Scratch(NamedTuple):
    points: Floats  # [3, _POINTS]


def _unpack(v: Variant, job: _Job, index: int) -> None:
    for row in range(index * _BOXES, min((index + 1) * _BOXES, job.box_count)):
        box = job.unpacked + 8 * row
        for axis in range(3):
            box[axis] = read(job.boxes, 7 * row + axis)
            box[3 + axis] = read(job.boxes, 7 * row + 3 + axis) / 2 + (job.margin[0] if axis < 2 else 0.0)
        box[6], box[7] = cos_and_sin(read(job.boxes, 7 * row + 6))
        if not is_solid(job.boxes, 7 * row, 3):
            box[0] = math.nan


def _contain(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    start = index * _POINTS
    count = min(_POINTS, job.point_count - start)
    for i in range(-(-count // v.lanes) * v.lanes):
        for axis in range(3):
            scratch.points[axis * _POINTS + i] = read(job.points, 3 * (start + i) + axis) if i < count else math.nan
    zero = splat(v, 0)
    for row in range(job.box_count):
        box = job.unpacked + 8 * row
        flags = job.inside + (row * job.point_count + start)
        for i in range(count):
            flags[i] = 0
        half_dx, half_dy, half_dz = splat(v, box[3]), splat(v, box[4]), splat(v, box[5])
        cos, sin = splat(v, box[6]), splat(v, box[7])
        for first in range(0, count, v.lanes):
            x = load(v, scratch.points + first) - splat(v, box[0])
            y = load(v, scratch.points + (_POINTS + first)) - splat(v, box[1])
            z = load(v, scratch.points + (2 * _POINTS + first)) - splat(v, box[2])
            x, y = x * cos + y * sin, y * cos - x * sin
            inside = (x < half_dx) & (zero - x < half_dx) & (y < half_dy) & (zero - y < half_dy)
            left = bits(inside & (half_dz >= z) & (half_dz >= zero - z))
            while left:
                flags[first + lowest_bit(left)] = 1
                left = left & left - 1


def _plan(dtype: str) -> Plan:
    plan = Plan()
    v = in_float64()
    rows = plan.argument("rows")
    columns = plan.argument("columns")
    job = _Job(
        boxes=reals(plan.argument("boxes"), dtype),
        box_count=rows,
        margin=plan.argument("margin"),
        unpacked=plan.temporary((rows, 8), "float64"),
        points=reals(plan.argument("points"), dtype),
        point_count=columns,
        inside=plan.output("inside", (rows, columns), "bool"),
    )
    plan.launch(_unpack, v, job, tasks=-(-rows // _BOXES), work=128 * rows)
    work = volume((rows, columns, 32))
    plan.launch(_contain, v, job, tasks=-(-columns // _POINTS), work=work, scratch=_Scratch(3 * _POINTS))
    return plan


class Turned(Bound[BoxProblem]):
    name = "turned"

    def __init__(self, spec: str, target: None) -> None:
        self._dtype = stored_as(spec)
        self._executor = Executor(_plan(self._dtype))

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem
        margin = np.array([p.margin], np.float64)

        def run(operands: Operands) -> Array:
            arrays = {
                name: np.require(call.native(operands[name]), self._dtype, ["C", "A"]) for name in ("boxes", "points")
            }
            outputs = self._executor(call.team, call.frame, **arrays, rows=p.rows, columns=p.columns, margin=margin)
            return outputs["inside"]

        return run


serve(CONTAIN, Turned)
