"""Converting any model that `load` opens into an ONNX file for other runtimes."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, LiftConstantsToInitializersPass

from oddconv.models import comparison, lowering, schema
from oddconv.models.importers import dialects
from oddconv.models.importers.importing import import_model
from oddconv.models.nodes.shared import native
from oddconv.models.onnx_tools import graphs

Declared: TypeAlias = list[tuple[str, ir.TypeProtocol | None, ir.Shape | None]]


def convert(
    path: str | os.PathLike[str],
    *,
    keep_ops: bool = False,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> bytes:
    """Convert a model to ONNX, and return the bytes of the file, weights included. It passes ONNX's checker.

    Args:
        path: Anything that `oddconv.load` opens.
        keep_ops: Write `oddconv` nodes, not standard ones.
        inputs: Arrays by name. If the result and the source differ on them, ValueError is raised.
        tolerance: The error allowed then, as a share of each tensor's largest value. By default 0.001, or 0.01 for a
            model that computes in float16.

    Example:
        >>> import numpy as np, onnx
        >>> text = '<ir_version: 9, opset_import: ["" : 19]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
        >>> onnx.save(onnx.parser.parse_model(text), "relu.onnx")
        >>> content = convert("relu.onnx", inputs={"x": np.array([-1, 2], np.float32)})
        >>> [node.op_type for node in onnx.load_from_string(content).graph.node]
        ['Relu']
    """
    comparison.check_tolerance(tolerance)
    if inputs is None and tolerance is not None:
        raise ValueError(f"tolerance={tolerance} needs inputs to compare the models on")
    model = import_model(path).model
    declared = declared_outputs(model.graph)
    with graphs.blaming(str(path)):
        if keep_ops:
            dialects.claim_transposed(model.graph)
        else:
            model = lowering.lower_all(model)
        content = finished(model, declared)
    if inputs is not None:
        comparison.verify(path, content, inputs, tolerance)
    return content


def declared_outputs(graph: ir.Graph) -> Declared:
    """The name, type and shape of each output of an imported graph."""
    return [(value.meta["name"], value.type, value.shape) for value in graph.outputs]


def finished(model: ir.Model, declared: Declared) -> bytes:
    """A rewritten model's file, with the source's outputs. It has passed ONNX's checker."""
    _restore_outputs(model.graph, declared)
    _tidy(model)
    content = graphs.serialize(model)
    try:
        onnx.checker.check_model(content)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"the result fails ONNX's checker: {' '.join(str(error).split())}") from error
    return content


def _restore_outputs(graph: ir.Graph, declared: Declared) -> None:
    """Undo the renaming of an output that shared its name, and keep the source's account of each shape."""
    named = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for index, (name, type_, shape) in enumerate(declared):
        value = graph.outputs[index] = named[name]
        if not value.is_graph_input():
            value.type = value.type or type_
            value.shape = value.shape if shape is None else shape


def _tidy(model: ir.Model) -> None:
    graphs.remove_dead(model.graph)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output() and node.domain not in (schema.DOMAIN, native.DOMAIN):
                value.type = value.shape = None
    LiftConstantsToInitializersPass(lift_all_constants=False, size_limit=16)(model)
    IdentityEliminationPass()(model)
    used = {"", *(node.domain for node in graphs.all_nodes(model.graph))}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    model.producer_name = schema.DOMAIN
    model.producer_version = None
