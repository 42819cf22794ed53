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
    """The centres, the half sides, the headings, and whether each is not empty."""
    x, y = tl.load(boxes + 5 * row, live, 0.0).to(tl.float64), tl.load(boxes + 5 * row + 1, live, 0.0).to(tl.float64)
    dx = tl.load(boxes + 5 * row + 2, live, 0.0).to(tl.float64)
    dy = tl.load(boxes + 5 * row + 3, live, 0.0).to(tl.float64)
    heading = tl.load(boxes + 5 * row + 4, live, 0.0).to(tl.float64)
    return x, y, dx / 2, dy / 2, heading, (dx > 0) & (dy > 0) & ((x + y + dx + dy + heading) * 0 == 0)


@device_function
def _clamp(value: Tile, low: Tile, high: Tile) -> Tile:
    return tl.minimum(tl.maximum(value, low), high)


@device_function
def _piece(begin: Tile, end: Tile, x: Tile, y: Tile, slope: Tile, half_dx: Tile) -> Tile:
    return tl.where(end > begin, (end - begin) * _clamp(x + ((begin + end) / 2 - y) * slope, -half_dx, half_dx), 0.0)


@device_function
def _along_edge(x: Tile, y: Tile, dx: Tile, dy: Tile, half_dx: Tile, half_dy: Tile) -> Tile:
    low, high = _clamp(tl.minimum(y, y + dy), -half_dy, half_dy), _clamp(tl.maximum(y, y + dy), -half_dy, half_dy)
    rise, slope = dy / dx, dx / dy
    one, other = tl.where(dx != 0, y + (-half_dx - x) * rise, low), tl.where(dx != 0, y + (half_dx - x) * rise, high)
    first, second = _clamp(tl.minimum(one, other), low, high), _clamp(tl.maximum(one, other), low, high)
    area = _piece(low, first, x, y, slope, half_dx) + _piece(first, second, x, y, slope, half_dx)
    area += _piece(second, high, x, y, slope, half_dx)
    return tl.where(dy > 0, area, -area)


@device_function
def shared_areas(a: Tiles, b: Tiles) -> Tile:
    """The intersection areas of two results of `rectangles`, of one shape."""
    own_x, own_y, own_dx, own_dy, own_heading, own_solid = a
    other_x, other_y, half_dx, half_dy, heading, solid = b
    east, north, reach = own_x - other_x, own_y - other_y, own_dx + own_dy + half_dx + half_dy
    near, area = own_solid & solid & (east * east + north * north < reach * reach), tl.zeros_like(east)
    if tl.max(near.to(tl.int32)) > 0:
        x, y = east * tl.cos(heading) + north * tl.sin(heading), north * tl.cos(heading) - east * tl.sin(heading)
        cos, sin = tl.cos(own_heading - heading), tl.sin(own_heading - heading)
        ux, uy, wx, wy = own_dx * cos, own_dx * sin, -own_dy * sin, own_dy * cos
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
    row, column = pair if PAIRED else pair // columns, pair % columns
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
