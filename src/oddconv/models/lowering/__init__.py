"""Writing our nodes as standard ONNX, for `convert` and for nodes inside an `If`, `Loop` or `Scan`."""

from collections.abc import Callable

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.graph.simplify import simplify
from oddconv.models.importers import dialects
from oddconv.models.lowering import inverse, repeats, sampling
from oddconv.models.lowering.opsets import upgraded
from oddconv.models.nodes.record import records
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import OPSET, Builder


def lower_all(model: ir.Model) -> ir.Model:
    """Rewrite a model in standard nodes that ONNX Runtime runs. The model given may change."""
    model = _lower(model, graphs.all_nodes)
    model.opset_imports.pop(schema.DOMAIN, None)
    return model


def lower_subgraphs(model: ir.Model) -> ir.Model:
    """Rewrite in standard nodes only what a loaded model cannot run as it is, chiefly our nodes inside subgraphs."""
    return _lower(model, lambda graph: [node for node in graphs.all_nodes(graph) if not _runs_as_it_is(node, graph)])


def _runs_as_it_is(node: ir.Node, main: ir.Graph) -> bool:
    if graphs.is_extension(node, "GridSample"):
        return sampling.runs_as_it_is(node)
    return node.graph is main or graphs.is_extension(node, "Inverse")


def _pending(candidates: list[ir.Node]) -> list[ir.Node]:
    return [
        node
        for node in candidates
        if graphs.is_ours(node) or graphs.is_extension(node, "GridSample") or inverse.can_be_lowered(node)
    ]


def _opset_for(node: ir.Node) -> int:
    if graphs.is_ours(node):
        return records()[node.op_type].opset(node)
    return sampling.opset_for(node) if graphs.is_extension(node, "GridSample") else OPSET


def _lower(model: ir.Model, select: Callable[[ir.Graph], list[ir.Node]]) -> ir.Model:
    doubles = [node for node in select(model.graph) if node.outputs and node.outputs[0].dtype == ir.DataType.DOUBLE]
    dialects.claim_transposed(doubles)  # ONNX Runtime has none for float64
    pending = _pending(select(model.graph))
    if not pending:
        return model
    model = upgraded(model, max(OPSET, *map(_opset_for, pending)))
    simplify(model)
    if repeats.merge_rows(_pending(select(model.graph))):
        simplify(model)
    for node in _pending(select(model.graph)):
        with graphs.blaming(graphs.label(node)):
            b = Builder(graphs.owner(node), node)
            if graphs.is_ours(node):
                record = records()[node.op_type]
                results = record.lower(b, *record.read(node))
            elif graphs.is_extension(node, "Inverse"):
                results = inverse.inverse(b, node)
            else:
                results = sampling.grid_sample(b, node, model.opset_imports[""])
            for new, old in zip(results, node.outputs, strict=True):
                if new.producer() in b.added:
                    new.name = old.name or new.name  # by which `comparison` finds it
                    new.type = old.type
                    new.shape = old.shape
            graphs.replace(node, results)
    simplify(model)
    return model
