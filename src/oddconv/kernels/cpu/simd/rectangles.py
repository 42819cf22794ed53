"""Rotated rectangles in a kernel: a vector test of their circles, and the exact area of those that pass it.

In the frame of `b`, clamping the outline of `a` to `b` leaves the outline of what they share, plus stretches along the
sides of `b` that enclose nothing. So the area is the integral of clamp(x) d clamp(y) round `a`. That needs no list of
corners, and is continuous in its operands, so sides that coincide are no special case.
"""

import math
from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.simd.elementary import cos_and_sin, square_root
from oddconv.kernels.cpu.simd.reals import Reals, in_float64, is_solid, read
from oddconv.kernels.cpu.simd.vector import bits, load, splat

_PADDING = 8  # empty rectangles after the last, so that a vector can start at any
_ROWS = 1024  # that a task unpacks
_ROW_WORK = 128


class Rectangles(NamedTuple):
    """Rectangles as one array for each of their numbers.

    An empty one has NaN for its `x`.
    """

    x: Floats
    y: Floats
    half_dx: Floats
    half_dy: Floats
    heading: Floats
    cos: Floats
    sin: Floats
    radius: Floats
    count: int  # type: ignore[assignment]


class _Job(NamedTuple):
    boxes: Reals
    unpacked: Rectangles


def _unpack(v: Variant, job: _Job, index: int) -> None:
    r = job.unpacked
    for i in range(index * _ROWS, min((index + 1) * _ROWS, r.count + _PADDING)):
        solid = i < r.count and is_solid(job.boxes, 5 * i, 2)
        r.x[i] = read(job.boxes, 5 * i) if solid else math.nan
        r.y[i] = read(job.boxes, 5 * i + 1) if solid else 0.0
        r.half_dx[i] = read(job.boxes, 5 * i + 2) / 2 if solid else 0.0
        r.half_dy[i] = read(job.boxes, 5 * i + 3) / 2 if solid else 0.0
        r.heading[i] = read(job.boxes, 5 * i + 4) if solid else 0.0
        r.cos[i], r.sin[i] = cos_and_sin(r.heading[i])
        r.radius[i] = square_root(r.half_dx[i] * r.half_dx[i] + r.half_dy[i] * r.half_dy[i])


def rectangles(plan: Plan, boxes: Reals, count: int) -> Rectangles:
    """Record the unpacking of `boxes` [count, 5] into a temporary."""
    padded = count + _PADDING
    table = plan.temporary((8, padded), "float64")
    x, y, half_dx, half_dy, heading, cos, sin, radius = (table.part(0, row, 1) for row in range(8))
    unpacked = Rectangles(x, y, half_dx, half_dy, heading, cos, sin, radius, count)
    plan.launch(_unpack, in_float64(), _Job(boxes, unpacked), tasks=-(-padded // _ROWS), work=padded * _ROW_WORK)
    return unpacked


@inline
def nearby(v: Variant, a: Rectangles, i: int, b: Rectangles, first: int) -> int:
    """A bit for each of a vector of `b` whose circle meets that of `a[i]`."""
    x, y = load(v, b.x + first) - splat(v, a.x[i]), load(v, b.y + first) - splat(v, a.y[i])
    reach = load(v, b.radius + first) + splat(v, a.radius[i])
    found: int = bits(x * x + y * y < reach * reach)
    return found


@inline
def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@routine
def _along_edge(x: float, y: float, dx: float, dy: float, half_dx: float, half_dy: float) -> float:
    """The integral from (x, y) to (x + dx, y + dy). Between the heights at which x is clamped, it is linear."""
    if dy == 0:
        return 0.0
    low, high = _clamp(min(y, y + dy), -half_dy, half_dy), _clamp(max(y, y + dy), -half_dy, half_dy)
    first, second = (y + (-half_dx - x) / dx * dy, y + (half_dx - x) / dx * dy) if dx != 0 else (low, high)
    first, second = _clamp(min(first, second), low, high), _clamp(max(first, second), low, high)
    area = 0.0
    for begin, end in ((low, first), (first, second), (second, high)):
        if end > begin:
            area += (end - begin) * _clamp(x + ((begin + end) / 2 - y) / dy * dx, -half_dx, half_dx)
    return area if dy > 0 else -area


@routine
def shared_area(a: Rectangles, i: int, b: Rectangles, j: int) -> float:
    """The intersection area of rectangles `a[i]` and `b[j]`."""
    x = a.x[i] - b.x[j]
    y = a.y[i] - b.y[j]
    half_dx = b.half_dx[j]
    half_dy = b.half_dy[j]
    x, y = x * b.cos[j] + y * b.sin[j], y * b.cos[j] - x * b.sin[j]
    cos, sin = a.cos[i] * b.cos[j] + a.sin[i] * b.sin[j], a.sin[i] * b.cos[j] - a.cos[i] * b.sin[j]
    if a.heading[i] == b.heading[j]:
        cos, sin = 1.0, 0.0
    ux, uy, wx, wy = a.half_dx[i] * cos, a.half_dx[i] * sin, -a.half_dy[i] * sin, a.half_dy[i] * cos
    meet = (abs(x) < half_dx + abs(ux) + abs(wx)) & (abs(y) < half_dy + abs(uy) + abs(wy))
    meet &= abs(x * cos + y * sin) < a.half_dx[i] + half_dx * abs(cos) + half_dy * abs(sin)
    meet &= abs(y * cos - x * sin) < a.half_dy[i] + half_dx * abs(sin) + half_dy * abs(cos)
    if not meet:  # a side of one separates them, or one is empty
        return 0.0
    area = 0.0
    for _ in range(4):
        area += _along_edge(x + ux - wx, y + uy - wy, 2 * wx, 2 * wy, half_dx, half_dy)
        ux, uy, wx, wy = wx, wy, -ux, -uy
    return _clamp(area, 0.0, 4 * min(a.half_dx[i] * a.half_dy[i], half_dx * half_dy))
