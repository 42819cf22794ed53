"""The built model: the source's graph, with a node of the library or standard nodes in the place of each of ours."""

import hashlib
import os
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from oddconv.models import lowering, schema
from oddconv.models.conversion import declared_outputs, finished
from oddconv.models.graph.simplify import simplify
from oddconv.models.importers.importing import import_model
from oddconv.models.lowering.opsets import upgraded
from oddconv.models.model import fuse
from oddconv.models.nodes.record import records
from oddconv.models.nodes.shared.native import DOMAIN, NativeNode, NoNativeForm
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import OPSET
from oddconv.version import __version__

_IN_ANY_OPSET = ("Cast", "Constant", "Identity")


class Lowered(NamedTuple):
    """A node that the built model has in standard ONNX, which is slower."""

    label: str
    reason: str


class BuiltGraph(NamedTuple):
    content: bytes  # the ONNX file
    nodes: list[NativeNode]  # by their attribute `plan`
    identity: int  # their attribute `model`, by which the library knows its own file
    lowered: list[Lowered]


def built_graph(path: str | os.PathLike[str]) -> BuiltGraph:
    """Record a plan for each of our nodes, with the tiles of the machine that is in force."""
    draft = _Draft(path, opset=0, table_refusal=None)
    if draft.model.opset_imports[""] < draft.opset or draft.table_refusal:
        draft = _Draft(path, draft.opset, draft.table_refusal)
    with graphs.blaming(str(path)):
        content = finished(lowering.lower_all(draft.model), draft.declared)
    return BuiltGraph(content, draft.nodes, draft.identity, draft.lowered)


class _Draft:
    """A model with native forms in the place of our nodes. It may find that it has to be made again, with these:

    Attributes:
        opset: What the new standard nodes need. An opset is raised only for them, since ONNX cannot raise every node.
        table_refusal: Why some node that makes or reads a table has no native form. Then all such nodes are lowered,
            since a layer is lowered together with its rulebook.
    """

    def __init__(self, path: str | os.PathLike[str], opset: int, table_refusal: str | None) -> None:
        self.opset = opset
        self.table_refusal = table_refusal
        self.nodes: list[NativeNode] = []
        self.lowered: list[Lowered] = []
        self.model = import_model(path).model
        self.declared = declared_outputs(self.model.graph)
        with graphs.blaming(str(path)):
            digest = hashlib.sha256(__version__.encode() + graphs.serialize(self.model)).digest()
            self.identity = int.from_bytes(digest[:7], "little")
            self._upgrade(max([opset, *map(_opset_of, self._inner_nodes())]))
            self.model.opset_imports[DOMAIN] = 1
            self._replace_all(self._inner_nodes())
            self.model, _ = fuse(self.model)
            self._replace_all(filter(graphs.is_ours, self.model.graph))

    def _inner_nodes(self) -> list[ir.Node]:
        """Ours inside an `If`, `Loop` or `Scan`. `fuse` lowers those that are left."""
        main = self.model.graph
        return [node for node in graphs.all_nodes(main) if graphs.is_ours(node) and node.graph is not main]

    def _upgrade(self, opset: int) -> None:
        if self.model.opset_imports[""] < opset:
            self.model = upgraded(self.model, opset)
            simplify(self.model)

    def _replace_all(self, nodes: Iterable[ir.Node]) -> None:
        for node in list(nodes):
            if _has_table(node) and node.graph is not self.model.graph:
                reason: str | None = "it is a sparse node inside an If, Loop or Scan"
            elif _has_table(node) and self.table_refusal:
                reason = self.table_refusal
            else:
                with graphs.blaming(graphs.label(node)):
                    reason = self._replace(node)
            if reason is not None and not graphs.is_ours(node, schema.VIEW_DTYPE):  # which costs next to nothing
                self.lowered.append(Lowered(graphs.label(node), reason))

    def _replace(self, node: ir.Node) -> str | None:
        """Put a node's native form in its place. Returns the reason if it will not run in the library."""
        record = records()[node.op_type]
        native = NativeNode(node)
        try:
            if record.native is None:
                raise NoNativeForm("the library has no kernel for it")
            results = list(record.native(native, *record.read(node)))
        except NoNativeForm as refusal:
            graphs.owner(node).remove(native.b.added, safe=True)
            if _has_table(node):
                self.table_refusal = f"of {native.label}, {refusal}"
            return str(refusal)
        for index, (new, old) in enumerate(zip(results, node.outputs, strict=True)):
            if old.dtype and new.dtype and new.dtype != old.dtype:
                new = results[index] = native.b.Cast(new, to=int(old.dtype))
            if new.producer() in native.b.added:
                new.name = old.name or new.name  # by which `comparison` finds it
                new.type = old.type or new.type
                new.shape = new.shape if old.shape is None else old.shape
        if any(each.domain == "" and each.op_type not in _IN_ANY_OPSET for each in native.b.added):
            self.opset = max(self.opset, OPSET if native.node is not None else _opset_of(node))
        graphs.replace(node, results)
        if native.node is None:
            return "the library has no kernel for its settings"
        native.node.name = node.name
        native.node.attributes.add(ir.AttrInt64("plan", len(self.nodes)))
        native.node.attributes.add(ir.AttrInt64("model", self.identity))
        self.nodes.append(native)
        return None


def _has_table(node: ir.Node) -> bool:
    definition = schema.DEFINITIONS[node.op_type]
    return "table" in (*definition.inputs, *definition.outputs)


def _opset_of(node: ir.Node) -> int:
    return max(OPSET, records()[node.op_type].opset(node))
