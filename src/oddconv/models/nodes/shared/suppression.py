"""Greedy non-maximum suppression in standard ONNX, for boxes of any outline.

Each pass of a `Loop` keeps the best box that is left in every list, and measures it against the boxes whose bounding
circles meet its own. So memory grows with the number of boxes, not with its square.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import INT32
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.onnx_tools.loops import Turn, loop

# Takes the flat indices [pairs] of kept boxes and of later ones. Gives each pair's overlap, in float64.
Measure: TypeAlias = Callable[[Builder, ir.Value, ir.Value], ir.Value]


class Circles(NamedTuple):
    """Bounding circles, in float64. That of an empty box has NaN for its `x`."""

    x: ir.Value
    y: ir.Value
    radius: ir.Value


def circles_meet(b: Builder, first: Circles, second: Circles) -> ir.Value:
    x = b.Sub(second.x, first.x)
    y = b.Sub(second.y, first.y)
    reach = b.Add(second.radius, first.radius)
    return b.Less(b.Add(b.Mul(x, x), b.Mul(y, y)), b.Mul(reach, reach))


def true_places(b: Builder, flags: ir.Value) -> ir.Value:
    """The flat indices at which `flags` is true."""
    return b.Squeeze(b.NonZero(b.Reshape(flags, [-1])), [0])


def _any(b: Builder, flags: ir.Value) -> ir.Value:
    return b.Greater(b.Size(true_places(b, flags)), 0)


def survivors(b: Builder, circles: Circles, measure: Measure, limits: Sequence[float]) -> ir.Value:
    """Which boxes stay: bool [lists, n], as `circles` are. Each list has its best box first.

    A box is dropped if its overlap with a kept one is above `limits[k]`, where k boxes were kept ahead of it. Limits
    are at least 0 and never rise, and the last holds from there on.
    """
    shape = b.Shape(circles.x)
    length = b.Gather(shape, 1)
    columns = common.arange(b, length)
    starts = b.Unsqueeze(b.Mul(common.arange(b, b.Gather(shape, 0)), length), [1])
    empty = b.IsNaN(circles.x)
    solid = b.Not(empty)

    def keep_best(b: Builder, number: ir.Value, state: Sequence[ir.Value]) -> Turn:
        waiting, kept, worst = state
        best = b.ArgMax(b.Cast(waiting, to=INT32), axis=1)  # the first of them
        chosen = b.And(waiting, b.Equal(columns, best))
        waiting = b.Xor(waiting, chosen)
        own = Circles(*(b.GatherElements(part, best, axis=1) for part in circles))
        later = true_places(b, b.And(waiting, circles_meet(b, own, circles)))
        earlier = b.Gather(b.Reshape(b.Add(best, starts), [-1]), b.Div(later, length))
        overlaps = measure(b, earlier, later)
        so_far = b.Gather(worst, later)
        worst = b.ScatterElements(worst, later, b.Where(b.Greater(overlaps, so_far), overlaps, so_far))
        limit = b.Gather(np.array(limits, np.float64), b.Min(b.Add(number, 1), len(limits) - 1))
        waiting = b.And(waiting, b.Reshape(b.LessOrEqual(worst, limit), shape))
        return Turn([waiting, b.Or(kept, chosen), worst], again=_any(b, waiting))

    no_overlaps = b.Expand(np.float64(0), b.Unsqueeze(b.Size(circles.x), [0]))
    dtypes = [ir.DataType.BOOL, ir.DataType.BOOL, ir.DataType.DOUBLE]
    return loop(b, keep_best, dtypes, initial=[solid, empty, no_overlaps], condition=_any(b, solid))[1]
