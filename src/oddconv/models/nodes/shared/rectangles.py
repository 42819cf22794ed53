"""Rotated rectangles in standard ONNX, in float64.

The arithmetic is that of `kernels.cpu.simd.rectangles`, step for step, so that both settle ties alike.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.suppression import Circles
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.ops.boxes import RECTANGLE

DOUBLE = int(ir.DataType.DOUBLE)
_ZERO, _HALF, _ONE, _TWO, _FOUR = np.array([0, 0.5, 1, 2, 4])


class Rectangles(NamedTuple):
    """Rectangles as one vector for each of their numbers. An empty one has NaN for its `x`."""

    x: ir.Value
    y: ir.Value
    half_dx: ir.Value
    half_dy: ir.Value
    heading: ir.Value
    cos: ir.Value
    sin: ir.Value

    def take(self, b: Builder, rows: ir.Value) -> "Rectangles":
        return Rectangles(*(b.Gather(part, rows) for part in self))

    def circles(self, b: Builder) -> Circles:
        squares = b.Add(b.Mul(self.half_dx, self.half_dx), b.Mul(self.half_dy, self.half_dy))
        return Circles(self.x, self.y, b.Sqrt(squares))

    def quarter_areas(self, b: Builder) -> ir.Value:
        return b.Mul(self.half_dx, self.half_dy)


def check_shape(name: str, value: ir.Value, *axes: str) -> None:
    """Raise if the graph says that `value` is not [*axes, 5]."""
    shape = graphs.dims(value)
    if shape is not None and (len(shape) != len(axes) + 1 or (isinstance(shape[-1], int) and shape[-1] != 5)):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}, 5), as ({RECTANGLE}), got {shape}")


def rectangles(b: Builder, boxes: ir.Value) -> Rectangles:
    """From `boxes` [n, 5]. A run fails on any other number of columns."""
    split = b.node("Split", [b.Cast(boxes, to=DOUBLE), [1] * 5], {"axis": 1}, outputs=5)
    columns = [b.Reshape(column, [-1]) for column in split]
    finite = [b.Less(b.Abs(column), np.float64(np.inf)) for column in columns]
    solid = common.every(b, [*finite, b.Greater(columns[2], _ZERO), b.Greater(columns[3], _ZERO)])
    y, dx, dy, heading = (b.Where(solid, column, _ZERO) for column in columns[1:])
    half_sine = b.Sin(b.Mul(heading, _HALF))  # ONNX Runtime 1.19 has no float64 `Cos`
    return Rectangles(
        x=b.Where(solid, columns[0], np.float64(np.nan)),
        y=y,
        half_dx=b.Mul(dx, _HALF),
        half_dy=b.Mul(dy, _HALF),
        heading=heading,
        cos=b.Sub(_ONE, b.Mul(_TWO, b.Mul(half_sine, half_sine))),
        sin=b.Sin(heading),
    )


def shared_areas(b: Builder, first: Rectangles, second: Rectangles) -> ir.Value:
    """The intersection area of each rectangle of `first` with the same row of `second`."""

    def turned(x: ir.Value, y: ir.Value, cos: ir.Value, sin: ir.Value) -> tuple[ir.Value, ir.Value]:
        return b.Add(b.Mul(x, cos), b.Mul(y, sin)), b.Sub(b.Mul(y, cos), b.Mul(x, sin))

    def closer(distance: ir.Value, half: ir.Value, one: ir.Value, other: ir.Value) -> ir.Value:
        return b.Less(b.Abs(distance), b.Add(b.Add(half, b.Abs(one)), b.Abs(other)))

    def round_the_outline(one: ir.Value, other: ir.Value) -> ir.Value:
        """[4, n]: `one`, `other`, and then their negatives."""
        half = b.Concat(b.Unsqueeze(one, [0]), b.Unsqueeze(other, [0]), axis=0)
        return b.Concat(half, b.Neg(half), axis=0)

    x, y = turned(b.Sub(first.x, second.x), b.Sub(first.y, second.y), second.cos, second.sin)
    cos, sin = turned(first.cos, first.sin, second.cos, second.sin)
    parallel = b.Equal(first.heading, second.heading)
    cos = b.Where(parallel, _ONE, cos)
    sin = b.Where(parallel, _ZERO, sin)
    ux, uy = b.Mul(first.half_dx, cos), b.Mul(first.half_dx, sin)
    wx, wy = b.Neg(b.Mul(first.half_dy, sin)), b.Mul(first.half_dy, cos)
    along, across = turned(x, y, cos, sin)
    meet = [
        closer(x, second.half_dx, ux, wx),
        closer(y, second.half_dy, uy, wy),
        closer(along, first.half_dx, b.Mul(second.half_dx, cos), b.Mul(second.half_dy, sin)),
        closer(across, first.half_dy, b.Mul(second.half_dx, sin), b.Mul(second.half_dy, cos)),
    ]
    starts = []
    steps = []
    for centre, u, w in ((x, ux, wx), (y, uy, wy)):
        to_side = round_the_outline(u, w)
        half_side = b.Gather(to_side, [1, 2, 3, 0])
        starts.append(b.Sub(b.Add(centre, to_side), half_side))
        steps.append(b.Mul(half_side, _TWO))
    edges = _along_edges(b, starts[0], starts[1], steps[0], steps[1], second)
    area = b.Gather(edges, 0)
    for edge in (1, 2, 3):
        area = b.Add(area, b.Gather(edges, edge))
    most = b.Mul(_FOUR, b.Min(first.quarter_areas(b), second.quarter_areas(b)))
    return b.Where(common.every(b, meet), b.Min(b.Max(area, _ZERO), most), _ZERO)


def _along_edges(b: Builder, x: ir.Value, y: ir.Value, dx: ir.Value, dy: ir.Value, frame: Rectangles) -> ir.Value:
    """The integral of clamp(x) d clamp(y) from (x, y) to (x + dx, y + dy), each [4, n], in the frame's own axes."""

    def clamp(value: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
        return b.Min(b.Max(value, low), high)

    def ordered(one: ir.Value, other: ir.Value, low: ir.Value, high: ir.Value) -> tuple[ir.Value, ir.Value]:
        return clamp(b.Min(one, other), low, high), clamp(b.Max(one, other), low, high)

    def height_at(side: ir.Value, if_upright: ir.Value) -> ir.Value:
        return b.Where(upright, if_upright, b.Add(y, b.Mul(b.Div(b.Sub(side, x), dx), dy)))

    left = b.Neg(frame.half_dx)
    upright = b.Equal(dx, _ZERO)
    low, high = ordered(y, b.Add(y, dy), b.Neg(frame.half_dy), frame.half_dy)
    first, second = ordered(height_at(left, low), height_at(frame.half_dx, high), low, high)
    parts = []
    for begin, end in ((low, first), (first, second), (second, high)):
        middle = b.Add(x, b.Mul(b.Div(b.Sub(b.Mul(b.Add(begin, end), _HALF), y), dy), dx))
        parts.append(
            b.Where(b.Greater(end, begin), b.Mul(b.Sub(end, begin), clamp(middle, left, frame.half_dx)), _ZERO)
        )
    return b.Mul(b.Add(b.Add(parts[0], parts[1]), parts[2]), b.Sign(dy))
