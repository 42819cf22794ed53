"""Run-time and load-time assertions, which make a converted graph fail where it would give a wrong number.

Not every runtime has ONNX's integers. OpenVINO holds int64 as int32, in which it adds, multiplies and sorts exactly.
But it divides, compares, takes maxima and runs a fused `Where` in float32, which rounds above 2^24. So the lowerings
do those only to coordinates, never to the number of a cell. That is enough for the cells of a tensor in memory. It is
not for the keys of sparse sites, which pass 2^31 in a batch of 24 scans, so those graphs do not load there.
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import FLOAT, INT64
from oddconv.models.onnx_tools.assertions import require
from oddconv.models.onnx_tools.builder import Builder


def with_wide_integers(b: Builder, value: ir.Value, users: str) -> ir.Value:
    """Pass `value` through nodes that keep the graph from loading on OpenVINO, which lacks 64-bit integers.

    The shape is cast to strings and back, which OpenVINO does not support and which costs next to nothing. `users`
    names what needs int64, for the error. A check in each run would not do: OpenVINO cuts int64 inputs to 32 bits
    before any node sees them, and on one thread it swallows a node's error.
    """
    text = b.Cast(b.Shape(value), to=int(ir.DataType.STRING))
    b.added[-1].name = f"oddconv: {users} need a runtime with 64-bit integers, such as onnxruntime"
    return b.Reshape(value, b.Cast(text, to=INT64), allowzero=1)


def coordinates(b: Builder, coords: ir.Value) -> ir.Value:
    """Cast `coords` to int64 for computing keys, and require a runtime that really has int64."""
    return with_wide_integers(b, b.Cast(coords, to=INT64), "sparse layers")


def numbered(b: Builder, sizes: Sequence[ir.Value]) -> list[ir.Value]:
    """Pass on a box's `sizes`, each of one element, with a run-time assertion that its cell count fits int64."""
    cells = common.product(b, [b.Cast(size, to=FLOAT) for size in sizes])
    fits = b.LessOrEqual(cells, 2.0**62)
    return [*sizes[:-1], require(b, sizes[-1], fits, "the sites must lie in a box of under 2^62 cells")]
