"""Which points lie in which boxes. A task owns a run of points, which stay in its cache for all the boxes.

boxes [n, 7], points [m, 3] -> bool [n, m]. The points are transposed to [3, m] in float64, so that a vector of them is
rotated into a box's frame and compared with its half sides.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Flags, Floats, Variant, lowest_bit
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.simd.rectangles import in_float64
from oddconv.kernels.cpu.simd.vector import bits, load_part, splat
from oddconv.ops.boxes import CONTAIN, BoxProblem, is_solid

_POINTS = 1024  # in a task


class _Job(NamedTuple):
    boxes: Floats  # [box_count, 8]: the centre, the half sides, and the heading's cosine and sine
    box_count: int
    points: Floats  # [3, point_count]
    point_count: int
    inside: Flags  # which starts as zeros


def _contain(v: Variant, job: _Job, index: int) -> None:
    count = job.point_count
    end = min((index + 1) * _POINTS, job.point_count)
    zero = splat(v, 0)
    for row in range(job.box_count):
        box = job.boxes + 8 * row
        half_dx, half_dy, half_dz = splat(v, box[3]), splat(v, box[4]), splat(v, box[5])
        cos, sin = splat(v, box[6]), splat(v, box[7])
        for first in range(index * _POINTS, end, v.lanes):
            x = load_part(v, job.points + first, end - first) - splat(v, box[0])
            y = load_part(v, job.points + (count + first), end - first) - splat(v, box[1])
            z = load_part(v, job.points + (2 * count + first), end - first) - splat(v, box[2])
            x, y = x * cos + y * sin, y * cos - x * sin
            inside = (x < half_dx) & (zero - x < half_dx) & (y < half_dy) & (zero - y < half_dy)
            left = bits(inside & (half_dz >= z) & (half_dz >= zero - z)) & (1 << min(end - first, v.lanes)) - 1
            while left:
                job.inside[row * count + first + lowest_bit(left)], left = 1, left & left - 1


class Turned(Bound[BoxProblem]):
    name = "turned"

    def __init__(self, spec: str, target: None) -> None:
        self._v = in_float64()

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem

        def run(operands: Operands) -> Array:
            boxes, points = (call.native(operands[name]) for name in ("boxes", "points"))
            boxes = np.where(is_solid(boxes)[:, None], boxes.astype(float), np.nan)
            halves = boxes[:, 3:6] / 2 + (p.margin, p.margin, 0)
            table = np.column_stack([boxes[:, :3], halves, np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
            inside = np.zeros(p.out_shape, bool)
            job = _Job(
                boxes=np.ascontiguousarray(table),
                box_count=p.rows,
                points=np.ascontiguousarray(points.T, float),
                point_count=p.columns,
                inside=inside,
            )
            Launch(_contain, self._v, job).run(call.team, tasks=-(-p.columns // _POINTS), work=p.work)
            return inside

        return run


serve(CONTAIN, Turned)
