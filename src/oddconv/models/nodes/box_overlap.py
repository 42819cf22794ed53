"""The `BoxOverlap` node: the intersection areas of rotated rectangles.

a [n, 5], b [m, 5] -> areas [n, m], or [n] if paired.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.rectangles import check_shape, rectangles, shared_areas
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.nodes.shared.suppression import Circles, circles_meet, true_places
from oddconv.models.onnx_tools.assertions import require
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.onnx_tools.loops import Turn, loop
from oddconv.models.schema import BoxOverlapAttributes
from oddconv.ops.boxes import OVERLAP

_PAIRS = 1 << 16  # that the lowering looks at in one pass


def infer(given: Given, attrs: BoxOverlapAttributes) -> Inferred:
    first, second = given["a"], given["b"]
    check_shape("a", first, "n")
    check_shape("b", second, "m")
    if first.dtype and second.dtype and first.dtype != second.dtype:
        raise TypeError(f"a and b must have one dtype, got {str(first.dtype).lower()} and {str(second.dtype).lower()}")
    return [(first.dtype, (axis_of(first, 0),) if attrs.paired else (axis_of(first, 0), axis_of(second, 0)))]


class BoxOverlapStep(NodeStep[BoxOverlapAttributes]):
    _call = Caller(OVERLAP)

    def run(self, *arrays: Array) -> Sequence[Array]:
        a, b = arrays
        return (self._call({"a": a, "b": b}, {"paired": bool(self.attrs.paired)}),)


def lower(b: Builder, given: Given, attrs: BoxOverlapAttributes) -> Sequence[ir.Value]:
    areas = (_paired if attrs.paired else _every_pair)(b, given["a"], given["b"])
    return [common.finish(b, areas, {}, given["a"])]


def _paired(b: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    rows, columns = (b.Shape(boxes, end=1) for boxes in (first, second))
    rows = require(b, rows, b.Equal(rows, columns), "paired=1 needs as many rectangles in a as in b")
    return common.reshape(b, shared_areas(b, rectangles(b, first), rectangles(b, second)), rows)


def _every_pair(b: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Loop over blocks of rows, and compute an area only where the bounding circles meet."""
    rows, columns = (b.Shape(boxes, end=1) for boxes in (first, second))
    width = b.Max(columns, [1])
    height = b.Max(b.Min(b.Div([_PAIRS], width), rows), [1])
    blocks = b.Max(b.Div(b.Add(rows, b.Sub(height, 1)), height), [1])
    padded_rows = b.Mul(blocks, height)
    down = rectangles(b, b.Pad(first, common.vector(b, [0, 0, b.Sub(padded_rows, rows), 0])))
    across = rectangles(b, second)
    down_circles = down.circles(b)
    across_circles = across.circles(b)
    zeros = b.Expand(np.float64(0), b.Mul(height, columns))
    dtype = ir.DataType.FLOAT if first.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) else ir.DataType.DOUBLE

    def one_block(b: Builder, number: ir.Value, state: Sequence[ir.Value]) -> Turn:
        own = b.Add(common.arange(b, height), b.Mul(number, height))
        circles = Circles(*(b.Gather(part, b.Unsqueeze(own, [1])) for part in down_circles))
        cells = true_places(b, circles_meet(b, circles, across_circles))
        areas = shared_areas(b, down.take(b, b.Gather(own, b.Div(cells, width))), across.take(b, b.Mod(cells, width)))
        return Turn(stacked=[b.Cast(b.ScatterElements(zeros, cells, areas), to=int(dtype))])

    (stacked,) = loop(b, one_block, [dtype], count=b.Squeeze(blocks))
    return b.Slice(common.reshape(b, stacked, padded_rows, columns), [0], rows)


def native(n: NativeNode, given: Given, attrs: BoxOverlapAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.overlap import overlap_plan

    a = n.input("a", given["a"], (None, 5))
    b = n.input("b", given["b"], (a.shape[0] if attrs.paired else None, 5))
    arguments = {"a": a.start, "b": b.start, "rows": a.shape[0], "columns": b.shape[0]}
    return n.finish(n.include(overlap_plan(a.dtype, bool(attrs.paired)), arguments)["areas"])


RECORD = NodeRecord(schema.BOX_OVERLAP, floats=("a", "b"), infer=infer, step=BoxOverlapStep, lower=lower, native=native)
