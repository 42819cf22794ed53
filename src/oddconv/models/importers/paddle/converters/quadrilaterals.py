"""Greedy suppression of Paddle's boxes of eight numbers, (x1, y1, ... x4, y4), in standard ONNX and float64.

They are any quadrilaterals: clockwise or not, concave, or crossing themselves. Each is cut into two triangles that do
not overlap. Count an edge as +1 if its triangle lies below it, and as -1 if above. The area that two shapes share is
then -1/2 times the sum, over pairs of their edges, of both signs times the area between the two edges. That needs no
list of corners, and edges that coincide are no special case.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.nodes.shared.suppression import Circles, survivors
from oddconv.models.onnx_tools.builder import Builder

_DOUBLE = int(DataType.DOUBLE)
_ZERO, _QUARTER, _HALF, _TWO = np.array([0, 0.25, 0.5, 2])
_NOISE = np.float64(1e-13)  # a shared area below this share of the circles' squared radii is rounding
_NEXT = [1, 2, 3, 0]
_PREVIOUS = [3, 0, 1, 2]


class _Points(NamedTuple):
    """[n, corners] each."""

    x: ir.Value
    y: ir.Value

    def pick(self, b: Builder, corners: Sequence[int]) -> "_Points":
        return _Points(*(b.Gather(part, list(corners), axis=1) for part in self))


class _Edges(NamedTuple):
    """[n, 6] each. An edge runs from `left` to `right`, and starts at `height`."""

    left: ir.Value
    right: ir.Value
    height: ir.Value
    slope: ir.Value
    sign: ir.Value


def _turns(b: Builder, points: _Points, before: Sequence[int], after: Sequence[int]) -> ir.Value:
    """At each corner, twice the signed area of its triangle with the corners before and after it."""
    back = [b.Sub(other, own) for own, other in zip(points, points.pick(b, before), strict=True)]
    ahead = [b.Sub(other, own) for own, other in zip(points, points.pick(b, after), strict=True)]
    return b.Sub(b.Mul(ahead[0], back[1]), b.Mul(ahead[1], back[0]))


def _triangles(b: Builder, corners: _Points, turns: ir.Value) -> _Points:
    """The corners [n, 6] of two triangles: (P, 1, 2) and (Q, 3, 0).

    The numbering is first moved on by one where needed. Then either the diagonal from P = 0 to Q = 2 lies inside, or
    the edges 01 and 23 cross at P = Q.
    """

    def opposed(first: int, second: int) -> ir.Value:
        return b.Less(b.Mul(b.Gather(turns, [first], axis=1), b.Gather(turns, [second], axis=1)), _ZERO)

    crossed = b.And(opposed(1, 3), opposed(0, 2))
    moved = b.And(opposed(1, 3), b.Or(b.Not(crossed), opposed(1, 2)))
    x, y, own_turns = (b.Where(moved, b.Gather(part, _NEXT, axis=1), part) for part in (*corners, turns))
    third, fourth = (b.Gather(own_turns, [corner], axis=1) for corner in (2, 3))
    share = b.Div(fourth, b.Sub(fourth, third))
    parts = []
    for part in (x, y):
        one, two, three, four = (b.Gather(part, [corner], axis=1) for corner in range(4))
        crossing = b.Add(one, b.Mul(share, b.Sub(two, one)))
        p, q = (b.Where(crossed, crossing, corner) for corner in (one, three))
        parts.append(b.Concat(p, two, three, q, four, one, axis=1))
    return _Points(*parts)


def _edges(b: Builder, starts: _Points) -> _Edges:
    following = [1, 2, 0, 4, 5, 3]
    ends = starts.pick(b, following)
    run = b.Sub(ends.x, starts.x)
    return _Edges(
        left=b.Min(starts.x, ends.x),
        right=b.Max(starts.x, ends.x),
        height=b.Where(b.Less(run, _ZERO), ends.y, starts.y),
        slope=b.Where(b.Equal(run, _ZERO), _ZERO, b.Div(b.Sub(ends.y, starts.y), run)),
        sign=b.Neg(b.Mul(b.Sign(run), b.Sign(_turns(b, starts, [2, 0, 1, 5, 3, 4], following)))),
    )


def _shared_areas(b: Builder, first: _Edges, second: _Edges) -> ir.Value:
    """The edges are [pairs, 6, 1] and [pairs, 1, 6]."""
    left = b.Max(first.left, second.left)
    right = b.Min(first.right, second.right)

    def gap(x: ir.Value) -> ir.Value:
        rises = [b.Mul(edges.slope, b.Sub(x, edges.left)) for edges in (first, second)]
        return b.Add(b.Sub(first.height, second.height), b.Sub(*rises))

    start = gap(left)
    end = gap(right)
    both = b.Add(b.Abs(start), b.Abs(end))
    product = b.Mul(start, end)
    twice_mean = b.Where(b.Less(product, _ZERO), b.Add(both, b.Div(b.Mul(_TWO, product), both)), both)
    between = b.Where(b.Less(left, right), b.Mul(b.Sub(right, left), twice_mean), _ZERO)
    return b.Mul(b.ReduceSum(b.Mul(between, b.Mul(first.sign, second.sign)), [1, 2], keepdims=0), -_QUARTER)


def suppress(b: Builder, boxes: ir.Value, dtype: DataType, limits: Sequence[float]) -> ir.Value:
    """Which of `boxes` [n, 8], best first, stay: bool [n]. `limits` are the IoU thresholds, and `dtype` is the IoU's.

    A box with no area, or with a number that is not finite, overlaps nothing.
    """
    numbers = b.Cast(boxes, to=_DOUBLE)
    corners = _Points(*(b.Gather(numbers, list(range(axis, 8, 2)), axis=1) for axis in range(2)))
    turns = _turns(b, corners, _PREVIOUS, _NEXT)
    # As in Paddle, the two halves of a box that crosses itself count against each other in its own area.
    areas = b.Mul(b.Abs(b.Add(b.Gather(turns, 1, axis=1), b.Gather(turns, 3, axis=1))), _HALF)
    edges = _edges(b, _triangles(b, corners, turns))
    x, y = (b.ReduceMean(part, [1]) for part in corners)
    across = b.Sub(corners.x, x)
    down = b.Sub(corners.y, y)
    squares = b.ReduceMax(b.Add(b.Mul(across, across), b.Mul(down, down)), [1], keepdims=0)
    solid = b.And(b.Greater(areas, _ZERO), b.Less(areas, np.float64(np.inf)))
    parts = (b.Where(solid, b.Squeeze(x, [1]), np.float64(np.nan)), y, b.Sqrt(squares))

    def iou(b: Builder, earlier: ir.Value, later: ir.Value) -> ir.Value:
        first = _Edges(*(b.Unsqueeze(b.Gather(part, earlier), [2]) for part in edges))
        second = _Edges(*(b.Unsqueeze(b.Gather(part, later), [1]) for part in edges))
        shared = _shared_areas(b, first, second)
        ratios = b.Div(shared, b.Sub(b.Add(b.Gather(areas, earlier), b.Gather(areas, later)), shared))
        meet = b.Greater(shared, b.Mul(_NOISE, b.Add(b.Gather(squares, earlier), b.Gather(squares, later))))
        return b.Where(meet, b.Cast(b.Cast(ratios, to=int(dtype)), to=_DOUBLE), _ZERO)

    return b.Squeeze(survivors(b, Circles(*(b.Reshape(part, [1, -1]) for part in parts)), iou, limits), [0])
