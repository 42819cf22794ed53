"""The built model: the source's graph, with a node of the library or standard nodes in the place of each of ours."""

import hashlib
import os
from typing import NamedTuple

import onnx_ir as ir

from oddconv.models import lowering, schema
from oddconv.models.conversion import declared_outputs, finished
from oddconv.models.importers.importing import import_model
from oddconv.models.lowering.opsets import upgraded
from oddconv.models.model import fuse
from oddconv.models.nodes.record import records
from oddconv.models.nodes.shared.native import DOMAIN, NativeNode
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import OPSET
from oddconv.version import __version__


class BuiltGraph(NamedTuple):
    content: bytes  # the ONNX file
    nodes: list[NativeNode]  # by their attribute `plan`
    identity: int  # their attribute `model`, by which the library knows its own file


def built_graph(path: str | os.PathLike[str]) -> BuiltGraph:
    """Record a plan for each of our nodes, with the tiles of the machine that is in force."""
    model = import_model(path).model
    declared = declared_outputs(model.graph)
    with graphs.blaming(str(path)):
        if any(map(graphs.is_ours, graphs.all_nodes(model.graph))):
            model = upgraded(model, OPSET)
        model, _ = fuse(model)
        digest = hashlib.sha256(__version__.encode() + graphs.serialize(model)).digest()
        identity = int.from_bytes(digest[:7], "little")
        nodes: list[NativeNode] = []
        for node in list(filter(graphs.is_ours, model.graph)):
            with graphs.blaming(graphs.label(node)):
                native = _replace(node)
            if native is not None and native.node is not None:
                native.node.attributes.add(ir.AttrInt64("plan", len(nodes)))
                native.node.attributes.add(ir.AttrInt64("model", identity))
                nodes.append(native)
        model.opset_imports[DOMAIN] = 1
        model = lowering.lower_all(model)
        model.opset_imports.pop(schema.DOMAIN, None)
        return BuiltGraph(finished(model, declared), nodes, identity)


def _replace(node: ir.Node) -> NativeNode | None:
    """Put a node's native form in its place. One that has none stays, to be lowered."""
    record = records()[node.op_type]
    if record.native is None:
        return None
    native = NativeNode(node)
    results = list(record.native(native, *record.read(node)))
    for index, (new, old) in enumerate(zip(results, node.outputs, strict=True)):
        if old.dtype and new.dtype and new.dtype != old.dtype:
            new = results[index] = native.b.Cast(new, to=int(old.dtype))
        if new.producer() in native.b.added:
            new.type = old.type or new.type
            new.shape = new.shape if old.shape is None else old.shape
    graphs.replace(node, results)
    if native.node is not None:
        native.node.name = node.name
    return native
