"""Removing `AnyRows` and `Count`, the nodes with which an exporter marks that the point count may change."""

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder


def free_row_counts(graph: ir.Graph) -> None:
    """Let the inputs behind each `AnyRows` have any number of rows, and write `Count` in standard nodes."""
    every_node = graphs.all_nodes(graph)
    freed = [value for node in every_node if graphs.is_ours(node, schema.ANY_ROWS) for value in _sources(node, graph)]
    for value, shape in [(value, graphs.dims(value) or ()) for value in freed]:
        value.shape = ir.Shape([f"{value.name}_rows", *shape[1:]])
    for value in graph.outputs if freed else ():
        value.shape = value.shape and ir.Shape([None] * len(value.shape))
    for node in every_node:
        if graphs.is_ours(node, schema.ANY_ROWS):
            graphs.replace(node, node.inputs)
        elif graphs.is_ours(node, schema.COUNT):
            b = Builder(graphs.owner(node), node)
            graphs.replace(node, [b.Gather(b.Shape(node.inputs[0]), 0)])


def _sources(node: ir.Node, graph: ir.Graph) -> list[ir.Value]:
    """The graph inputs behind a node whose first axis is fixed, at the length that its own input declares."""
    x = graphs.operands(node)["x"]
    behind = graphs.upstream([x])
    fixed = [value for value in graph.inputs if value in behind and graphs.size(value, 0) is not None]
    return [value for value in fixed if graphs.size(x, 0) in (None, graphs.size(value, 0))]
