"""Multi-scale deformable attention: the plug-in nodes of mmdeploy and TensorRT, and our own export."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects.fields import inputs
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder

_INT64 = int(ir.DataType.INT64)
_BETWEEN = ("Reshape", "Unsqueeze", "Squeeze", "Gather", "Split", "SplitToSequence", "SequenceAt", "Slice", "ReduceSum")
_JOINING = ("Add", "Sub", "Mul", "GridSample")


def mmdeploy(b: Builder, node: ir.Node) -> ir.Value:
    """mmdeploy's `MMCVMultiScaleDeformableAttention`. `level_start_index` is redundant, so it is only checked."""
    value, shapes, starts, locations, weights = inputs(
        node, "value", "spatial_shapes", "level_start_index", "sampling_locations", "attention_weights"
    )
    sizes = graphs.constant(shapes)
    firsts = graphs.constant(starts)
    if sizes is None or firsts is None:
        shapes = _checked_in_each_run(b, shapes, starts)
    elif not np.array_equal(firsts, sizes.prod(-1).cumsum() - sizes.prod(-1)):
        raise ValueError(
            f"level_start_index {firsts.tolist()} must place the levels {sizes.tolist()} one after another"
        )
    return b.ours(schema.DEFORM_ATTENTION, value, shapes, locations, weights)[0]


def _checked_in_each_run(b: Builder, shapes: ir.Value, starts: ir.Value) -> ir.Value:
    """Pass on `shapes`, with a run-time assertion that `starts` is the running sum of the levels' areas."""
    shapes = b.Cast(shapes, to=_INT64)
    pixels = b.Mul(b.Gather(shapes, 0, axis=1), b.Gather(shapes, 1, axis=1))
    right = b.Equal(b.Cast(starts, to=_INT64), b.Sub(b.CumSum(pixels, 0), pixels))
    return require_all(b, shapes, right, "level_start_index must place the levels one after another")


def tensorrt(b: Builder, node: ir.Node) -> ir.Value:
    """TensorRT's `MultiscaleDeformableAttnPlugin_TRT`: mmdeploy's node, with a result [N, Q, heads, D]."""
    out = mmdeploy(b, node)
    heads_and_channels = b.Slice(b.Shape(node.inputs[0]), [2], [4])
    return b.Reshape(out, b.Concat(np.array([0, 0]), heads_and_channels, axis=0))


def _walk(value: ir.Value | None) -> Iterator[ir.Node | None]:
    """Yield the nodes upstream of a value, passing through the kinds that our export writes and no others."""
    if value is None or graphs.constant(value) is not None:
        return
    yield (node := value.producer())
    if node is not None and graphs.is_standard(node, "Where"):  # it moves locations that are not finite off the image
        yield from _walk(node.inputs[1])
    elif node is not None and graphs.is_standard(node, *_BETWEEN, *_JOINING):
        for each in node.inputs[: 2 if node.op_type in _JOINING else 1]:
            yield from _walk(each)


def exported(b: Builder, node: ir.Node) -> ir.Value | None:
    """Recognise the standard nodes that we export for deformable attention, and replace them with our node.

    `node` is the last of them, which carries `schema.ATTENTION_MARK`. If an optimiser has changed the pattern, it is
    left alone.
    """
    found = list(dict.fromkeys(_walk(node.inputs[0])))
    ends = [each for each in found if not graphs.is_standard(each, "Where", *_BETWEEN, *_JOINING)]
    entries = {graphs.attributes(end).get("perm"): end.inputs[0] for end in ends if end and end.op_type == "Transpose"}
    images = [each.inputs[0].producer() for each in found if each and each.op_type == "GridSample" and each.inputs[0]]
    if (
        graphs.attributes(node).get("perm") != (0, 2, 1)
        or len(ends) != 3
        or set(entries) != set(schema.ATTENTION_ORDERS)
    ):
        return None
    targets = [image.inputs[1] for image in images if image is not None and image.op_type == "Reshape"]
    known = [shape for shape in map(graphs.constant, targets) if shape is not None]
    if str(len(targets)) != node.metadata_props[schema.ATTENTION_MARK] or any(shape[2:].min() < 1 for shape in known):
        return None
    shapes = b.Reshape(b.Concat(*(b.Slice(target, [2], [4]) for target in targets), axis=0), [-1, 2])
    value, locations, weights = (entries[order] for order in schema.ATTENTION_ORDERS)
    return b.ours(schema.DEFORM_ATTENTION, value, shapes, locations, weights)[0]
