"""The standard ONNX nodes that run on our kernels."""

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects.fields import inputs
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder


def deform_conv(b: Builder, node: ir.Node) -> ir.Value:
    """ONNX's `DeformConv`, whose inputs and attributes ours shares."""
    operands = inputs(node, "X", "W", "offset", "B?", "mask?")
    names = ("kernel_shape", "strides", "pads", "dilations", "group", "offset_group")
    return b.ours(schema.DEFORM_CONV, *operands, **_copied(node, names))[0]


def conv_transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    """ONNX's `ConvTranspose`, if it is depthwise and has one or two spatial axes. Any other is left alone."""
    x, weight, bias = inputs(node, "X", "W", "B?")
    group = graphs.attributes(node).get("group", 1)
    shape = graphs.dims(weight) or ()
    if len(shape) not in (3, 4) or group not in (shape[0], graphs.size(x, 1)):
        return None
    names = ("kernel_shape", "strides", "pads", "dilations", "output_padding", "output_shape", "auto_pad")
    return b.ours(schema.DEPTHWISE_CONV_TRANSPOSE, x, weight, bias, group=group, **_copied(node, names))[0]


def _copied(node: ir.Node, names: tuple[str, ...]) -> dict[str, object]:
    attrs = graphs.attributes(node)
    if unknown := sorted(set(attrs) - {"group", *names}):
        raise ValueError(f"{node.op_type} has no attributes {unknown}")
    return {name: attrs[name] for name in names if name in attrs}
