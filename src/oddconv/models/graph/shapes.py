"""Inferring the dtype and shape of one node's outputs from those of its inputs."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from oddconv.models import geometry, schema
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.graphs import Dim, Dims

_SMALL = 64  # constants up to this size may be shapes or axes, which inference reads
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_FLOAT_OPERANDS = ("x", "weight", "offset", "bias", "mask", "residual", "features", "other_features", "value")

Given: TypeAlias = dict[str, ir.Value]
Inferred: TypeAlias = list[tuple[ir.DataType | None, Dims | None]]


def infer(node: ir.Node, model: ir.Model) -> None:
    """Declared shapes are dropped, since an exporter may have written its example's sizes."""
    for value in node.outputs:
        value.shape = None
    if graphs.is_extension(node, "GridSample"):
        _infer_grid_sample(node)
        return
    if graphs.is_extension(node, "Inverse") and node.inputs and (matrices := node.inputs[0]) is not None:
        node.outputs[0].type = matrices.type or node.outputs[0].type
        node.outputs[0].shape = matrices.shape
        return
    if not graphs.is_ours(node):
        _infer_standard(node, model)
        return
    given = graphs.operands(node)
    if node.op_type != schema.VIEW_DTYPE.op_type:
        _check_floats(given)
    for value, (dtype, shape) in zip(node.outputs, _RULES[node.op_type](given, graphs.attributes(node)), strict=True):
        value.type = value.type if dtype is None else ir.TensorType(dtype)
        value.shape = None if shape is None else ir.Shape(shape)


def _check_floats(given: Given) -> None:
    for name, value in given.items():
        if name in _FLOAT_OPERANDS and value.dtype not in (None, *_FLOATS):
            raise TypeError(f"{name} must be float16, float32 or float64, got {str(value.dtype).lower()}")


def _infer_standard(node: ir.Node, model: ir.Model) -> None:
    """What ONNX cannot infer stays unknown here; a node that is wrong is reported by ONNX Runtime."""
    reads = graphs.reads(node)
    if any(value.type is None for value in reads):
        return
    proto = ir.serde.serialize_node(node)
    types = {str(value.name): ir.serde.serialize_value(value).type for value in reads}
    small = {str(v.name): v.const_value for v in reads if v.const_value is not None and v.const_value.size <= _SMALL}
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    try:
        standard = onnx.defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain)
        data = {name: ir.serde.serialize_tensor(tensor) for name, tensor in small.items()}
        inferred = onnx.shape_inference.infer_node_outputs(standard, _known(proto), types, data, opset_imports=opsets)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        inferred = {}
    for value in node.outputs:
        if (found := inferred.get(str(value.name))) is not None:
            value.type = ir.serde.deserialize_type_proto_for_type(found) or value.type
            value.shape = ir.serde.deserialize_type_proto_for_shape(found)
    if untyped := [value for value in node.outputs if value.type is None and value.uses()]:
        dtypes = runtime.output_dtypes(proto, types, opsets)
        for value in untyped:
            if value.name in dtypes:
                value.dtype = dtypes[value.name]


def _known(node: onnx.NodeProto) -> onnx.NodeProto:
    """A copy without the inner nodes that have no schema, on which onnx 1.17 crashes. Their outputs stay declared."""
    result = copy.deepcopy(node)
    for graph in (attribute.g for attribute in result.attribute if attribute.HasField("g")):
        kept = [_known(inner) for inner in graph.node if onnx.defs.has(inner.op_type, inner.domain)]
        del graph.node[:]
        graph.node.extend(kept)
    return result


def _infer_grid_sample(node: ir.Node) -> None:
    x, grid = graphs.padded_inputs(node, 2)
    if x is None or grid is None or len(node.outputs) != 1:
        raise ValueError("it takes an input and a grid, and has one output")
    node.outputs[0].type = x.type or node.outputs[0].type
    if (sizes := graphs.dims(grid)) is not None:
        node.outputs[0].shape = ir.Shape([_axis(x, 0), _axis(x, 1), *sizes[1:-1]])


def _axis(value: ir.Value, axis: int) -> Dim:
    shape = graphs.dims(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _with_residual(shape: Dims | None, given: Given) -> Dims | None:
    if shape is None or "residual" not in given:
        return shape
    other = graphs.dims(given["residual"])
    if other is None or len(other) > len(shape):
        return None
    pairs = zip(shape, (1,) * (len(shape) - len(other)) + other, strict=True)
    return tuple(n if m in (1, n) or (isinstance(n, int) and n != 1) else None for n, m in pairs)


def _deform(given: Given, attrs: dict[str, Any]) -> Inferred:
    x, offset, weight = given["x"], graphs.dims(given["offset"]), graphs.dims(given["weight"])
    if weight is None:
        return [(x.dtype, None)]
    size = offset[2:] if offset is not None and len(offset) == len(weight) else (None,) * (len(weight) - 2)
    return [(x.dtype, _with_residual((_axis(x, 0), _axis(given["weight"], 0), *size), given))]


def _aggregate(given: Given, attrs: dict[str, Any]) -> Inferred:
    x, from_x = given["x"], (0, 3 if attrs["channels_last"] else 1)
    return [(x.dtype, tuple(_axis(x if axis in from_x else given["offset"], axis) for axis in range(4)))]


def _attention(given: Given, attrs: dict[str, Any]) -> Inferred:
    value, (heads, channels) = given["value"], (graphs.size(given["value"], axis) for axis in (2, 3))
    return [(value.dtype, (_axis(value, 0), _axis(given["locations"], 1), heads and channels and heads * channels))]


def _transposed(given: Given, attrs: dict[str, Any]) -> Inferred:
    x, weight = given["x"], graphs.dims(given["weight"])
    if weight is None:
        return [(x.dtype, None)]
    kernel, size = graphs.fixed(weight[2:]), graphs.fixed((graphs.dims(x) or ())[2:])
    out: Dims = (None,) * (len(weight) - 2)
    if kernel and size and len(kernel) == len(size):
        window, extra = geometry.transposed_window(attrs, kernel, size)
        out = window.transposed_size(size, extra)
    multiplier = graphs.size(given["weight"], 1)
    return [(x.dtype, _with_residual((_axis(x, 0), multiplier and multiplier * attrs["group"], *out), given))]


def _rulebook(given: Given, attrs: dict[str, Any]) -> Inferred:
    coords, window = given["coords"], geometry.window(attrs, attrs["kernel_shape"])
    rows = {"submanifold": _axis(coords, 0), "inverse": _axis(given.get("targets", coords), 0)}.get(attrs["kind"])
    table = (ir.DataType.INT32, (window.taps, rows))
    return [table, (coords.dtype, (rows, 1 + window.rank)), (ir.DataType.INT64, (1 + window.rank,))]


def _neighbours(given: Given, attrs: dict[str, Any]) -> Inferred:
    rows = _axis(given.get("targets", given["coords"]), 0)
    return [(ir.DataType.INT32, (len(attrs["offsets"]) // attrs["rank"], rows))]


def _cells(given: Given, attrs: dict[str, Any]) -> Inferred:
    return [(given["coords"].dtype, (None, 1 + len(attrs["cell"])))]


def _sparse_conv(given: Given, attrs: dict[str, Any]) -> Inferred:
    return [(given["features"].dtype, _with_residual((_axis(given["table"], 1), _axis(given["weight"], 2)), given))]


def _sparse_pool(given: Given, attrs: dict[str, Any]) -> Inferred:
    return [(given["features"].dtype, (_axis(given["table"], 1), _axis(given["features"], 1)))]


def _new_sites(given: Given, attrs: dict[str, Any]) -> Inferred:
    return [(given[name].dtype, (None, _axis(given[name], 1))) for name in ("coords", "features")]


def _to_dense(given: Given, attrs: dict[str, Any]) -> Inferred:
    features, known = given["features"], graphs.constant(given["extent"])
    length = graphs.size(given["extent"], 0) or graphs.size(given["coords"], 1)
    if not length:
        return [(features.dtype, None)]
    batch, *grid = [None] * length if known is None else [n if n >= 0 else None for n in known.ravel().tolist()]
    channels = _axis(features, 1)
    return [(features.dtype, (batch, *grid, channels) if attrs["channels_last"] else (batch, channels, *grid))]


def _view_dtype(given: Given, attrs: dict[str, Any]) -> Inferred:
    source, to, shape = ir.DataType(attrs["source"]), ir.DataType(attrs["to"]), graphs.dims(given["x"])
    if given["x"].dtype not in (None, source):
        raise TypeError(f"x is {given['x'].dtype}, but the attribute source says {source}")
    if not shape:
        return [(to, shape)]
    last = graphs.size(given["x"], -1)
    return [(to, (*shape[:-1], last and last * source.bitwidth // to.bitwidth))]


_RULES: dict[str, Callable[[Given, dict[str, Any]], Inferred]] = {
    "DeformConv": _deform,
    "DeformAggregate": _aggregate,
    "DeformAttention": _attention,
    "DepthwiseConvTranspose": _transposed,
    "Rulebook": _rulebook,
    "Neighbours": _neighbours,
    "Cells": _cells,
    "SparseConv": _sparse_conv,
    "SparsePool": _sparse_pool,
    "Coalesce": _new_sites,
    "SparseAdd": _new_sites,
    "ToDense": _to_dense,
    "ViewDtype": _view_dtype,
}
