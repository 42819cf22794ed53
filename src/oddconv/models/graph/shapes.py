"""Inferring the dtype and shape of one node's outputs from those of its inputs."""

import copy

import onnx
import onnx_ir as ir

from oddconv.models.nodes.record import Given, records
from oddconv.models.nodes.shared import native
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.onnx_tools import graphs, runtime

_SMALL = 64  # constants up to this size may be shapes or axes, which inference reads
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def infer(node: ir.Node, model: ir.Model) -> None:
    """Set the dtype and shape of a node's outputs.

    Declared shapes are dropped, since an exporter may have written its example's sizes.
    """
    if node.domain == native.DOMAIN:  # it has the shapes of the node that it replaced
        return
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
    record = records()[node.op_type]
    given, attrs = record.read(node)
    _check_floats(given, record.floats)
    for value, (dtype, shape) in zip(node.outputs, record.infer(given, attrs), strict=True):
        value.type = value.type if dtype is None else ir.TensorType(dtype)
        value.shape = None if shape is None else ir.Shape(shape)


def _check_floats(given: Given, names: tuple[str, ...]) -> None:
    for name, value in given.items():
        if name in names and value.dtype not in (None, *_FLOATS):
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
        node.outputs[0].shape = ir.Shape([axis_of(x, 0), axis_of(x, 1), *sizes[1:-1]])
