"""Intersection areas of rotated rectangles in Triton.

a [n, 5], b [m, 5] -> areas [n, m], or [n] if paired. A program owns a tile of pairs, and skips the float64 arithmetic
if none of them is close enough to meet.
"""

import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, Tiles, blocks, device_function, kernel
from oddconv.kernels.gpu.tensors import allocator, reader, stored_dtype
from oddconv.ops.boxes import BoxProblem

_PAIRS = 128  # one for each thread


@device_function
def rectangles(boxes: Tile, row: Tile, live: Tile) -> Tiles:
    """Load rectangles in float64, as (x, y, half dx, half dy, heading, whether it is finite and has an area)."""
    x = tl.load(boxes + 5 * row, live, 0.0).to(tl.float64)
    y = tl.load(boxes + 5 * row + 1, live, 0.0).to(tl.float64)
    dx = tl.load(boxes + 5 * row + 2, live, 0.0).to(tl.float64)
    dy = tl.load(boxes + 5 * row + 3, live, 0.0).to(tl.float64)
    heading = tl.load(boxes + 5 * row + 4, live, 0.0).to(tl.float64)
    return x, y, dx / 2, dy / 2, heading, (dx > 0) & (dy > 0) & ((x + y + dx + dy + heading) * 0 == 0)


@device_function
def _clamp(value: Tile, low: Tile, high: Tile) -> Tile:
    return tl.minimum(tl.maximum(value, low), high)


@device_function
def _piece(begin: Tile, end: Tile, x: Tile, y: Tile, slope: Tile, half_dx: Tile) -> Tile:
    """The integral of x, clamped to the rectangle's width, over y from `begin` to `end` along a line through (x, y)."""
    return tl.where(end > begin, (end - begin) * _clamp(x + ((begin + end) / 2 - y) * slope, -half_dx, half_dx), 0.0)


@device_function
def _along_edge(x: Tile, y: Tile, dx: Tile, dy: Tile, half_dx: Tile, half_dy: Tile) -> Tile:
    """One edge's term in the intersection's area: the line integral of clamp(x) d clamp(y) along it.

    The edge runs from (x, y) by (dx, dy). The rectangle is axis-aligned and centred on the origin. The edge is cut
    where it crosses the rectangle's left and right sides, so that each of the three pieces is linear.
    """
    low = _clamp(tl.minimum(y, y + dy), -half_dy, half_dy)
    high = _clamp(tl.maximum(y, y + dy), -half_dy, half_dy)
    rise = dy / dx
    slope = dx / dy
    one = tl.where(dx != 0, y + (-half_dx - x) * rise, low)
    other = tl.where(dx != 0, y + (half_dx - x) * rise, high)
    first = _clamp(tl.minimum(one, other), low, high)
    second = _clamp(tl.maximum(one, other), low, high)
    area = _piece(low, first, x, y, slope, half_dx) + _piece(first, second, x, y, slope, half_dx)
    area += _piece(second, high, x, y, slope, half_dx)
    return tl.where(dy > 0, area, -area)


@device_function
def shared_areas(a: Tiles, b: Tiles) -> Tile:
    """The intersection areas of two tiles of rectangles, each as `rectangles` returns it.

    `a` is moved into the frame of `b`. Pairs that pass the separating axis test are integrated along the edges of `a`.
    """
    own_x, own_y, own_dx, own_dy, own_heading, own_solid = a
    other_x, other_y, half_dx, half_dy, heading, solid = b
    east = own_x - other_x
    north = own_y - other_y
    reach = own_dx + own_dy + half_dx + half_dy
    near = own_solid & solid & (east * east + north * north < reach * reach)
    area = tl.zeros_like(east)
    if tl.max(near.to(tl.int32)) > 0:
        x = east * tl.cos(heading) + north * tl.sin(heading)
        y = north * tl.cos(heading) - east * tl.sin(heading)
        cos = tl.cos(own_heading - heading)
        sin = tl.sin(own_heading - heading)
        ux = own_dx * cos
        uy = own_dx * sin
        wx = -own_dy * sin
        wy = own_dy * cos
        meet = near & (tl.abs(x) < half_dx + tl.abs(ux) + tl.abs(wx)) & (tl.abs(y) < half_dy + tl.abs(uy) + tl.abs(wy))
        meet &= tl.abs(x * cos + y * sin) < own_dx + half_dx * tl.abs(cos) + half_dy * tl.abs(sin)
        meet &= tl.abs(y * cos - x * sin) < own_dy + half_dx * tl.abs(sin) + half_dy * tl.abs(cos)
        for _ in range(4):
            area += _along_edge(x + ux - wx, y + uy - wy, 2 * wx, 2 * wy, half_dx, half_dy)
            ux, uy, wx, wy = wx, wy, -ux, -uy
        area = tl.where(meet, _clamp(area, 0.0, 4 * tl.minimum(own_dx * own_dy, half_dx * half_dy)), 0.0)
    return area


@kernel("a", "b")
def _areas(a: Tile, b: Tile, out: Tile, pairs: Long, columns: Size, PAIRED: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = pair if PAIRED else pair // columns
    column = pair % columns
    areas = shared_areas(rectangles(a, row, pair < pairs), rectangles(b, column, pair < pairs))
    tl.store(out + pair, areas.to(tl.float32), pair < pairs)


class Forward(Bound[BoxProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        """One kernel serves every size."""

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem
        a = reader(call, "a")
        b = reader(call, "b")
        pairs = p.rows * (1 if p.paired else p.columns)
        empty = allocator(call, p.out_shape, stored_dtype(p))
        areas = _areas.configure(PAIRED=p.paired, BLOCK=_PAIRS)

        def run(operands: Operands) -> Tensor:
            out = empty()
            areas.enqueue(blocks(pairs, _PAIRS), a=a(operands), b=b(operands), out=out, pairs=pairs, columns=p.columns)
            return out

        return run
