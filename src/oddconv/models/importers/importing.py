"""From a file to a checked, simplified graph of standard nodes and ours."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.graph import validation
from oddconv.models.graph.simplify import mark_constants, simplify
from oddconv.models.graph.sizes import free_row_counts
from oddconv.models.graph.widening import widen_integers
from oddconv.models.importers import dialects, reading
from oddconv.models.onnx_tools import builder, graphs

_IR_VERSION = 4  # the first in which an initialiser need not be an input too


class Imported(NamedTuple):
    """A model in standard nodes and ours, and the dialects that its file was in."""

    model: ir.Model
    dialects: Counter[tuple[str, str]]  # (dialect, op type) -> nodes


def import_model(path: str | os.PathLike[str]) -> Imported:
    """Read a model file, translate its dialects, validate it and infer its shapes.

    `ConvTranspose` stays standard here. Each output has an `Identity` of its own (`graphs.insulate_outputs`).
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a model file or a folder, got a {type(path).__name__}")
    model = reading.read(Path(path))
    graph = model.graph
    with graphs.blaming(str(path)):
        _tidy(model)
        found = dialects.translate(model)
        model.opset_imports.setdefault(schema.DOMAIN, schema.FIRST_VERSION)
        validation.check_supported(model)
        _check_our_nodes(graph)
        free_row_counts(graph)
        declared = [value.shape for value in graph.outputs]
        simplify(model)
        widen_integers(model)
        graphs.name_uniquely(graph)
    for value, shape in zip(graph.outputs, declared, strict=True):
        value.shape = _merged(value.shape, shape)
    return Imported(model, found)


def _tidy(model: ir.Model) -> None:
    """Normalise a freshly read graph: its inputs, domains, node order, constants and names."""
    graph = model.graph
    for value in [value for value in graph.inputs if value.is_initializer()]:
        graph.inputs.remove(value)
    validation.check_wiring(model)
    for node in graphs.all_nodes(graph):
        node.domain = "" if node.domain == "ai.onnx" else node.domain
        if "auto_pad" in node.attributes and node.attributes["auto_pad"].value == "":  # as some exporters spell NOTSET
            del node.attributes["auto_pad"]
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.opset_imports.setdefault("", builder.OPSET)
    graph.sort()
    mark_constants(graph)
    names = [value.name for value in graph.outputs]
    graphs.insulate_outputs(graph)
    graphs.name_uniquely(graph)
    for value, name in zip(graph.outputs, names, strict=True):
        value.meta["name"] = name  # an output may share its name with an input or another output


def _check_our_nodes(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if graphs.is_ours(node):
            with graphs.blaming(graphs.label(node)):
                validation.check_node(node)


def _merged(inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
    """The inferred sizes, with the file's names for the axes that stay free."""
    if inferred is None or declared is None or len(inferred) != len(declared):
        return declared if inferred is None else inferred
    return ir.Shape(
        [n if isinstance(n, int) or isinstance(m, int) else m for n, m in zip(inferred, declared, strict=True)]
    )
