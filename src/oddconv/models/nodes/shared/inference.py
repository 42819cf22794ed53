"""Helpers for inferring the shapes of a node's outputs."""

import onnx_ir as ir

from oddconv.models.nodes.record import Given, Inferred
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.graphs import Dim, Dims
from oddconv.models.schema import Attributes


def axis_of(value: ir.Value, axis: int) -> Dim:
    """One axis of a value: its length, its name, or None if nothing is known."""
    shape = graphs.dims(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def with_residual(shape: Dims | None, given: Given) -> Dims | None:
    """The shape of a result after the node's residual, if it has one, is broadcast against it."""
    if shape is None or "residual" not in given:
        return shape
    other = graphs.dims(given["residual"])
    if other is None or len(other) > len(shape):
        return None
    pairs = zip(shape, (1,) * (len(shape) - len(other)) + other, strict=True)
    return tuple(n if m in (1, n) or (isinstance(n, int) and n != 1) else None for n, m in pairs)


def infer_merged(given: Given, attrs: Attributes) -> Inferred:
    """The outputs of a node that merges rows: coords and features as wide as before, of unknown length."""
    return [(given[name].dtype, (None, axis_of(given[name], 1))) for name in ("coords", "features")]
