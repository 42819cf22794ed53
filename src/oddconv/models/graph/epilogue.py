"""Folding what follows one of our convolutions into it: batch norm, scales and biases, a residual, ReLU."""

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

_CONVOLUTIONS = (schema.DEFORM_CONV, schema.DEPTHWISE_CONV_TRANSPOSE, schema.SPARSE_CONV)


def fold_epilogues(graph: ir.Graph) -> None:
    """Fold into each of our convolutions the nodes that follow it, while its result has only one reader."""
    for node in [node for node in graph if graphs.is_ours(node, *_CONVOLUTIONS)]:
        while (reader := _only_reader(node)) and _absorb(node, reader):
            graph.remove(node)
            graph.insert_before(reader, node)  # a residual may be computed as late as this
            node.outputs[0].shape = reader.outputs[0].shape
            graphs.replace(reader, node.outputs)


def _only_reader(node: ir.Node) -> ir.Node | None:
    readers = [use.node for use in node.outputs[0].uses()]
    if len(readers) != 1 or readers[0].graph is not node.graph or graphs.attributes(node)["relu"]:
        return None
    return readers[0]


def _absorb(node: ir.Node, reader: ir.Node) -> bool:
    """Fold `reader` into the convolution's attributes or operands, and say whether that was possible."""
    if graphs.is_standard(reader, "Relu"):
        node.attributes["relu"] = ir.AttrInt64("relu", 1)
        return True
    if "residual" in graphs.operands(node):
        return False
    affine = _as_affine(node.outputs[0], reader)
    if affine is not None and _fold_affine(node, *affine):
        return True
    if graphs.is_standard(reader, "Add") and len(reader.inputs) == 2 and not reader.attributes:
        graphs.set_operand(node, "residual", reader.inputs[reader.inputs[0] is node.outputs[0]])
        return True
    return False


def _as_affine(y: ir.Value, reader: ir.Node) -> tuple[Array, Array] | None:
    """The scale and shift for each channel, if that is all that `reader` does to `y`."""
    channels = graphs.size(y, 1)
    first = reader.inputs[0] is y
    others = [graphs.constant(value) for value in reader.inputs if value is not y]
    given = [array.astype(np.float64) for array in others if array is not None]
    if not channels or len(given) != len(others):
        return None
    if graphs.is_standard(reader, "BatchNormalization") and first:
        return _batch_norm(reader, given, channels)
    if not graphs.is_standard(reader, "Add", "Sub", "Mul", "Div") or len(given) != 1 or reader.attributes:
        return None
    rank = len(graphs.dims(y) or ())
    shape = (1,) * (rank - given[0].ndim) + given[0].shape
    if shape not in ((1,) * rank, (1, channels, *(1,) * (rank - 2))) or (reader.op_type == "Div" and not first):
        return None
    value = np.broadcast_to(given[0].ravel(), channels)
    one = np.ones(channels)
    zero = np.zeros(channels)
    with np.errstate(all="ignore"):
        subtracted = (one, -value) if first else (-one, value)
        return {"Add": (one, value), "Sub": subtracted, "Mul": (value, zero), "Div": (1 / value, zero)}[reader.op_type]


def _batch_norm(reader: ir.Node, given: list[Array], channels: int) -> tuple[Array, Array] | None:
    attrs = graphs.attributes(reader)
    training = attrs.get("training_mode") or any(value.name for value in reader.outputs[1:])
    if training or [array.shape for array in given] != [(channels,)] * 4:
        return None
    gain, shift, mean, variance = given
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attrs.get("epsilon", 1e-5))
        return scale, shift - mean * scale


def _fold_affine(node: ir.Node, scale: Array, shift: Array) -> bool:
    """Fold a per-channel scale and shift into a constant weight and bias, and say whether that was possible.

    The new ones are at least float32, so that folding adds no rounding to a float16 model.
    """
    given = graphs.operands(node)
    b = Builder(graphs.owner(node), node)
    weight = graphs.constant(given["weight"])
    bias = graphs.constant(given["bias"]) if "bias" in given else np.zeros(len(scale))
    if weight is None or bias is None or bias.shape != scale.shape or not np.isfinite([scale, shift]).all():
        return False
    dtype = np.promote_types(weight.dtype, np.float32)
    if (scale != 1).any():
        if graphs.is_ours(node, schema.SPARSE_CONV):
            by_channel = scale
        else:
            leading = weight.shape[: 1 if graphs.is_ours(node, schema.DEFORM_CONV) else 2]
            by_channel = scale.reshape(leading + (1,) * (weight.ndim - len(leading)))
        graphs.set_operand(node, "weight", b.const(weight * by_channel, dtype))
    graphs.set_operand(node, "bias", b.const(bias * scale + shift, dtype))
    return True
