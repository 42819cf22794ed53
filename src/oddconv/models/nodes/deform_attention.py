"""The `DeformAttention` node: multi-scale deformable attention. It is lowered to a `GridSample` for each level."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Attribute
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, native_images
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import OperatorStep
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import OPSET, Builder
from oddconv.models.schema import Attributes
from oddconv.ops.attention import ATTENTION


def infer(given: Given, attrs: Attributes) -> Inferred:
    value = given["value"]
    heads, channels = (graphs.size(given["value"], axis) for axis in (2, 3))
    return [(value.dtype, (axis_of(value, 0), axis_of(given["locations"], 1), heads and channels and heads * channels))]


class DeformAttentionStep(OperatorStep[Attributes]):
    operator = ATTENTION

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        return {}


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    levels = graphs.size(given["shapes"], 0) or graphs.size(given["locations"], 3) or graphs.size(given["weights"], 3)
    if not levels:
        raise ValueError("its number of levels must be fixed in the graph, to be written as standard ONNX")
    wide = common.widened(b, given, "value", "locations", "weights")
    value, locations, weights = (
        b.Transpose(wide[name], perm=order)
        for name, order in zip(("value", "locations", "weights"), schema.ATTENTION_ORDERS, strict=True)
    )
    one, two, outside = (b.like(number, wide["value"]) for number in (1, 2, schema.ATTENTION_OUTSIDE))
    images = _merged_with_batch(b, value, 4)
    grids = b.Sub(b.Mul(locations, two), one)
    grids = b.Where(b.Less(b.Abs(grids), outside), grids, outside)
    shapes = b.Cast(given["shapes"], to=ir.DataType.INT64)
    start = b.const([0])
    sums = []
    for level in range(levels):
        size = b.Gather(shapes, level)
        end = b.Add(start, common.product(b, common.entries(b, size, 2)))
        image = b.Reshape(b.Slice(images, start, end, [2]), b.Concat(np.array([0, 0]), size, axis=0))
        samples = b.GridSample(image, _merged_with_batch(b, b.Gather(grids, level), 5))
        scales = b.Unsqueeze(_merged_with_batch(b, b.Gather(weights, level), 4), [1])
        sums.append(b.ReduceSum(b.Mul(samples, scales), [3], keepdims=0))
        start = end
    batch, queries = (b.Gather(b.Shape(given["weights"]), [axis]) for axis in (0, 1))
    by_channel = b.Reshape(b.Sum(*sums), b.Concat(batch, np.array([-1]), queries, axis=0))
    return [b.CastLike(b.Transpose(by_channel, perm=[0, 2, 1]), given["value"])]


def _merged_with_batch(b: Builder, x: ir.Value, rank: int) -> ir.Value:
    """[N, heads, ...] as [N * heads, ...]."""
    return b.Reshape(x, b.Concat(np.array([-1]), b.Slice(b.Shape(x), [2], [rank]), axis=0))


def native(n: NativeNode, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    """Any size may be free. The kernel checks the levels' shapes in each call."""
    native_images.check_dtypes({name: given[name] for name in ("value", "locations", "weights")})
    sizes = given["shapes"]
    if sizes.dtype not in (None, ir.DataType.INT32, ir.DataType.INT64):
        raise ValueError(f"its shapes must be int32 or int64, got {sizes.dtype}")
    if sizes.dtype != ir.DataType.INT64:
        sizes = n.b.Cast(sizes, to=common.INT64)
        sizes.dtype = ir.DataType.INT64
    value = native_images.data(n, "value", given["value"], (None, None, None, graphs.size(given["value"], 3)))
    shapes = native_images.data(n, "shapes", sizes, (graphs.size(given["shapes"], 0), 2))
    batch, _, heads, _ = value.shape
    locations = native_images.data(n, "locations", given["locations"], (batch, None, heads, shapes.shape[0], None, 2))
    weights = native_images.data(n, "weights", given["weights"], locations.shape[:5])
    counts = (*value.shape[1:], *weights.shape[3:])
    for count in counts:
        message = "it needs pixels, heads, channels, levels and points, but has {}, {}, {}, {} and {}"
        n.plan.require(count > 0, message, *counts)
    operands = {"value": value, "shapes": shapes, "locations": locations, "weights": weights}
    return n.finish(n.call(ATTENTION, operands, {})["out"])


def opset(node: ir.Node) -> int:
    """The opset that the lowering needs. ONNX Runtime has a float64 `GridSample` only in a later one."""
    return runtime.GENERAL_GRID_SAMPLE if node.outputs[0].dtype == ir.DataType.DOUBLE else OPSET


RECORD = NodeRecord(
    schema.DEFORM_ATTENTION,
    floats=("value",),
    infer=infer,
    step=DeformAttentionStep,
    lower=lower,
    opset=opset,
    native=native,
)
