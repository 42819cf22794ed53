"""ONNX Runtime's own `Inverse` in standard ONNX: Gauss-Jordan elimination with pivoting, a step for each row."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.models.nodes.shared import common
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder


def can_be_lowered(node: ir.Node) -> bool:
    """Whether a node is an `Inverse` of matrices whose size is fixed. Any other stays an extension."""
    return graphs.is_extension(node, "Inverse") and bool(graphs.size(node.inputs[0], -1))


def inverse(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    (given,) = node.inputs
    size = graphs.size(given, -1)
    assert given is not None and size is not None
    x = common.widened(b, {"x": given}, "x")["x"]
    rows = np.arange(size)[:, None]
    both = b.Concat(x, b.Expand(b.like(np.eye(size), x), b.Shape(x)), axis=-1)  # [..., size, 2 * size]
    row_shape = b.Concat(b.Shape(x, end=-2), [1, 2 * size], axis=0)
    for step in range(size):
        candidates = b.Slice(both, [step, step], [size, step + 1], [-2, -1])
        pivot = b.Add(b.ArgMax(b.Abs(candidates), axis=-2), step)
        row = b.GatherElements(both, b.Expand(pivot, row_shape), axis=-2)
        row = b.Div(row, b.Gather(row, [step], axis=-1))
        both = b.Where(b.Equal(rows, pivot), b.Gather(both, [step], axis=-2), both)
        both = b.Where(rows == step, row, b.Sub(both, b.Mul(b.Gather(both, [step], axis=-1), row)))
    return [b.CastLike(b.Slice(both, [size], [2 * size], [-1]), given)]
