"""ONNX Runtime's own `GridSample` as the standard one."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import Builder


def runs_as_it_is(node: ir.Node) -> bool:
    """Whether ONNX Runtime's extension can run this node. It takes only images, and not in float64."""
    is_volume = any(len(graphs.dims(value) or ()) == 5 for value in node.inputs)
    return not is_volume and node.outputs[0].dtype != ir.DataType.DOUBLE


def opset_for(node: ir.Node) -> int:
    """The lowest opset whose standard `GridSample` can replace this node."""
    return 16 if runs_as_it_is(node) else runtime.GENERAL_GRID_SAMPLE


def grid_sample(b: Builder, node: ir.Node, opset: int) -> Sequence[ir.Value]:
    attributes = graphs.attributes(node)
    if opset >= runtime.GENERAL_GRID_SAMPLE:
        attributes["mode"] = attributes.get("mode", "bilinear").removeprefix("bi")
    return b.node("GridSample", node.inputs, attributes)
