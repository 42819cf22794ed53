"""The steps that ONNX Runtime runs, all in one session so that they share its thread pool and memory arena.

(Its process-wide pool will not do: once that exists, the user's own sessions fail unless they opt into it.)
The session's graph is a binary tree of `If` nodes with a segment at each leaf, and a step feeds the bits of
its own number. Every segment has inputs of its own, which the other steps fill with placeholders. They all
write to the same outputs, some for each dtype.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.nodes.shared.step import Step
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.onnx_tools.runtime import Session

_UNEQUAL_BRANCHES = 11  # the opset from which an If's branches may differ in shape


class Segment(Step):
    """A run of standard nodes. `members` includes the nodes that compute its constants."""

    op = "onnxruntime"

    def __init__(self, members: list[ir.Node], reads: list[ir.Value], writes: list[ir.Value]) -> None:
        self.members = members
        self.reads = reads
        self.writes = writes
        counts = Counter(node.op_type for node in members if node.op_type != "Constant")
        self.name = ", ".join(f"{n} {op}" if n > 1 else op for op, n in counts.most_common())
        self.label = "the standard nodes"

    def connect(self, session: Session, feeds: dict[str, Array], inputs: list[str], outputs: list[str]) -> None:
        """Attach the session. `feeds` selects this segment's branch, and `inputs` and `outputs` name its values."""
        self._session = session
        self._feeds = feeds
        self._inputs = inputs
        self._outputs = outputs

    def run(self, *arrays: Any) -> Sequence[Any]:
        return self._session.run(self._outputs, {**self._feeds, **dict(zip(self._inputs, arrays, strict=True))})

    def copy_graph(self) -> ir.Graph:
        """A standalone graph of this segment's nodes and initializers."""
        if untyped := [value.name for value in self.reads if value.type is None]:
            raise ValueError(f"the dtype of {untyped} cannot be inferred; declare it in the graph's value_info")
        stored = {value: None for node in self.members for value in graphs.reads(node) if value.is_initializer()}
        graph = ir.GraphView(
            self.reads, self.writes, nodes=self.members, initializers=list(stored), name="part"
        ).clone()
        for value in (value for node in graph for value in node.outputs):
            value.shape = None  # ONNX Runtime infers its own
        return graph


def connect(segments: Sequence[Segment], model: ir.Model) -> None:
    """Give the segments their session. Where `If` cannot join them, each gets its own."""
    edges = [value for segment in segments for value in (*segment.reads, *segment.writes)]
    plain = all(isinstance(value.type, ir.TensorType) and value.dtype in graphs.NUMERIC for value in edges)
    joined = segments and plain and model.opset_imports[""] >= _UNEQUAL_BRANCHES
    for group in [segments] if joined else [[segment] for segment in segments]:
        _connect_group(group, model)


def _connect_group(segments: Sequence[Segment], model: ir.Model) -> None:
    """Open one session for these segments, and attach each to its branch."""
    parts = [segment.copy_graph() for segment in segments]
    inputs = [list(part.inputs) for part in parts]
    bits = [ir.val(f"bit_{i}", ir.DataType.BOOL, []) for i in range((len(parts) - 1).bit_length())]
    graph, outputs = _join(parts, bits) if bits else (parts[0], [list(parts[0].outputs)])
    graphs.name_uniquely(graph)
    graph.opset_imports.update({domain: n for domain, n in model.opset_imports.items() if domain != schema.DOMAIN})
    session = Session(graphs.serialize(ir.Model(graph, ir_version=model.ir_version)))
    session.open()
    placeholders = {str(value.name): _placeholder(value) for value in graph.inputs} if bits else {}
    for number, segment in enumerate(segments):
        feeds = {**placeholders, **{str(bit.name): np.array(bool(number >> i & 1)) for i, bit in enumerate(bits)}}
        segment.connect(session, feeds, [str(v.name) for v in inputs[number]], [str(v.name) for v in outputs[number]])
        segment.members = []


def _placeholder(value: ir.Value) -> Array:
    """An uninitialised array for an input of a branch that is not taken. It is never read, so it costs no memory."""
    assert value.dtype is not None
    return np.empty([n if isinstance(n, int) else 0 for n in graphs.dims(value) or ()], value.dtype.numpy())


def _join(parts: list[ir.Graph], bits: list[ir.Value]) -> tuple[ir.Graph, list[list[ir.Value]]]:
    """Join the parts in a tree of `If` nodes. Returns the tree, and which of its outputs each part fills."""
    wanted = [_slots(part.outputs) for part in parts]
    slots = list(dict.fromkeys(slot for each in wanted for slot in each))
    inputs = [value for part in parts for value in part.inputs]
    for part, own in zip(parts, wanted, strict=True):
        filled = dict(zip(own, part.outputs, strict=True))
        b = Builder(part)
        part.inputs.clear()
        part.outputs.clear()
        part.outputs.extend(filled.get(slot) or b.const(np.empty(0, slot[0].numpy())) for slot in slots)
    tree = _choose(parts, bits)
    tree.inputs.extend([*bits, *inputs])
    return tree, [[tree.outputs[slots.index(slot)] for slot in own] for own in wanted]


def _slots(values: Sequence[ir.Value]) -> list[tuple[Any, int]]:
    """(dtype, how many of that dtype came before) for each value."""
    dtypes = [value.dtype for value in values]
    return [(dtype, dtypes[:index].count(dtype)) for index, dtype in enumerate(dtypes)]


def _choose(parts: list[ir.Graph], bits: list[ir.Value]) -> ir.Graph:
    """A graph that runs the part whose index is spelt by `bits`, least significant first."""
    if len(parts) == 1:
        return parts[0]
    graph = ir.Graph([], [], nodes=[], name="choice")
    branches = {"else_branch": _choose(parts[0::2], bits[1:]), "then_branch": _choose(parts[1::2], bits[1:])}
    graph.outputs.extend(Builder(graph).node("If", bits[:1], branches, outputs=len(parts[0].outputs)))
    graph[0].name = "choose"
    for value, example in zip(graph.outputs, parts[0].outputs, strict=True):
        value.type = example.type
    return graph
