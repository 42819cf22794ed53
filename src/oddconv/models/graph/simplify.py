"""One walk that infers shapes, folds constants, drops nodes that do nothing, and shares equal rulebooks."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.graph import constants, shapes
from oddconv.models.nodes.shared import geometry
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

_LITERALS = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}
_COMPARED = 64  # constants up to this size count as equal by content, larger ones by identity


def mark_constants(graph: ir.Graph) -> None:
    """Make every `Constant` node's output carry its tensor, as an initialiser does."""
    for node in graphs.all_nodes(graph):
        if graphs.is_standard(node, "Constant") and len(node.attributes) == len(node.outputs) == 1:
            ((name, content),) = graphs.attributes(node).items()
            tensor = ir.tensor(np.array(content, _LITERALS[name])) if name in _LITERALS else content
            if isinstance(tensor, ir.TensorProtocol):
                node.outputs[0].const_value = tensor
    for each in graphs.all_graphs(graph):
        for value in (*each.initializers.values(), *(value for node in each for value in node.outputs)):
            if value.const_value is not None:
                value.type = ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape.numpy())


def simplify(model: ir.Model) -> None:
    """Infer every node's shapes, fold constants, merge equal nodes, and drop what nothing reads."""
    graphs.name_uniquely(model.graph)
    _walk(model.graph, model)
    graphs.remove_dead(model.graph)
    graphs.name_uniquely(model.graph)


def _walk(graph: ir.Graph, model: ir.Model) -> None:
    seen: dict[Hashable, ir.Node] = {}
    for node in list(graph):
        if node.outputs and node.outputs[0].const_value is not None:
            continue
        for child in graphs.subgraphs(node):
            _walk(child, model)
        with graphs.blaming(graphs.label(node)):
            _settle_cast(node)
            shapes.infer(node, model)
            if not any(value.is_graph_output() for value in node.outputs):
                _shorten(node, seen)


def _settle_cast(node: ir.Node) -> None:
    """Turn a `CastLike` that a dialect's translation wrote into a `Cast`, since the model's opset may lack it."""
    if graphs.is_written_cast(node) and (like := node.inputs[1]) is not None and like.dtype is not None:
        node.op_type = "Cast"
        node.attributes["to"] = ir.AttrInt64("to", int(like.dtype))
        node.resize_inputs(1)


def _shorten(node: ir.Node, seen: dict[Hashable, ir.Node]) -> None:
    """Fold a node into a constant, drop it if it does nothing, or merge it with an equal node in `seen`."""
    if (result := constants.evaluate(node)) is not None:
        graphs.replace(node, [_constant_for(node.outputs[0], result)])
    elif _does_nothing(node):
        graphs.replace(node, node.inputs[:1])
    elif graphs.is_ours(node, schema.RULEBOOK, schema.COALESCE) or graphs.is_standard(
        node, "Shape", *constants.FUNCTIONS
    ):
        twin = seen.setdefault(_signature(node), node)
        if graphs.is_ours(node, schema.RULEBOOK):
            _bypass_known_sites(node)
        if twin is not node:
            graphs.replace(node, twin.outputs)


def _constant_for(value: ir.Value, content: Array) -> ir.Value:
    producer = value.producer()
    assert producer is not None
    result = Builder(graphs.owner(producer), producer).const(content)
    result.name = f"{value.name}_folded"
    return result


def _does_nothing(node: ir.Node) -> bool:
    if not graphs.is_standard(node, "Identity", "Cast", "Reshape") or not node.inputs or node.inputs[0] is None:
        return False
    source = node.inputs[0]
    result = node.outputs[0]
    if node.op_type == "Reshape":
        return graphs.fixed(graphs.dims(result)) is not None and graphs.dims(source) == graphs.dims(result)
    return node.op_type == "Identity" or (
        source.dtype is not None and graphs.attributes(node).get("to") == source.dtype
    )


def _signature(node: ir.Node) -> Hashable:
    """A key that is equal for nodes that compute the same thing."""
    attrs: Hashable = tuple(sorted((name, str(value)) for name, value in graphs.attributes(node).items()))
    if graphs.is_ours(node, schema.RULEBOOK):
        given = graphs.typed_attributes(node, schema.RULEBOOK)
        window = geometry.window(given, given.kernel_shape)
        window = window.centred() if given.kind == "submanifold" else window
        attrs = (window, given.kind, given.lenient, any(given.output_padding) and given.output_padding)
    return node.domain, node.op_type, attrs, _identities(node.inputs)


def _identities(values: Sequence[ir.Value | None]) -> Hashable:
    arrays = [graphs.constant(value) for value in values]
    return tuple(
        value if array is None or array.size > _COMPARED else (array.dtype, array.shape, array.tobytes())
        for value, array in zip(values, arrays, strict=True)
    )


def _bypass_known_sites(node: ir.Node) -> None:
    """Replace a rulebook's output sites and extent with its inputs or a constant, where they are equal.

    Later rulebooks on the same sites then have the same inputs, and can be merged.
    """
    given = graphs.operands(node)
    attrs = graphs.typed_attributes(node, schema.RULEBOOK)
    _, coords, extent = node.outputs
    if attrs.kind in ("submanifold", "inverse"):
        coords.replace_all_uses_with(given.get("targets", given["coords"]))
        extent.replace_all_uses_with(given.get("target_extent", given["extent"]))
    elif (known := graphs.constant(given["extent"])) is not None:
        extent.replace_all_uses_with(_constant_for(extent, geometry.out_extent(attrs, known)))
