"""Raising a model's opset, so that it may hold the nodes that lowering writes."""

import onnx
import onnx_ir as ir

from oddconv.models.graph.simplify import mark_constants
from oddconv.models.onnx_tools import graphs


def upgraded(model: ir.Model, opset: int) -> ir.Model:
    """The model with its standard nodes raised to at least `opset`.

    Vendor nodes must be gone by now: ONNX's converter rejects any unknown op in the empty domain.
    """
    before = model.opset_imports[""]
    if before >= opset:
        return model
    graphs.name_uniquely(model.graph)
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"its standard nodes cannot be raised from opset {before} to {opset}: {reason}") from error
    result = ir.serde.deserialize_model(proto)
    result.metadata_props.update(model.metadata_props)
    result.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    )
    mark_constants(result.graph)
    return result
