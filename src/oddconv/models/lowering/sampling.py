"""ONNX Runtime's own `GridSample` as the standard one."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.models import graphs
from oddconv.models.builder import Builder

_VOLUMES = 20  # the opset that added them, and renamed the modes


def opset_for(node: ir.Node) -> int:
    is_volume = any(len(graphs.dims(value) or ()) == 5 for value in node.inputs)
    return _VOLUMES if is_volume else 16


def runs_as_it_is(node: ir.Node) -> bool:
    """The extension takes only images, and not in float64."""
    return opset_for(node) < _VOLUMES and node.outputs[0].dtype != ir.DataType.DOUBLE


def grid_sample(b: Builder, node: ir.Node, opset: int) -> Sequence[ir.Value]:
    attributes = graphs.attributes(node)
    if opset >= _VOLUMES:
        attributes["mode"] = attributes.get("mode", "bilinear").removeprefix("bi")
    return b.node("GridSample", node.inputs, attributes)
