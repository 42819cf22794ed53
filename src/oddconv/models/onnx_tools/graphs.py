"""Queries on an ONNX graph, and small edits to it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import onnx_ir as ir
from google.protobuf.message import EncodeError

from oddconv.base.checks import Array
from oddconv.models import schema

Dim: TypeAlias = int | str | None  # a name or None is a free axis
Dims: TypeAlias = tuple[Dim, ...]

EXTENSIONS = "com.microsoft"  # the domain of ONNX Runtime's own nodes
_NUMERIC = ("FLOAT", "DOUBLE", "FLOAT16", "BOOL", *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)))
NUMERIC = frozenset(ir.DataType[name] for name in _NUMERIC)  # those that NumPy has itself


def constant(value: ir.Value | None) -> Array | None:
    """The content of a numeric value that is known before any run."""
    tensor = None if value is None else value.const_value
    return tensor.numpy() if tensor is not None and tensor.dtype in NUMERIC else None


def dims(value: ir.Value | None) -> Dims | None:
    """A value's shape, or None if not even its rank is known."""
    if value is None or value.shape is None:
        return None
    return tuple((n if n >= 0 else None) if isinstance(n, int) else n.value or None for n in value.shape)


def size(value: ir.Value | None, axis: int) -> int | None:
    """The length of one axis, if it is fixed."""
    shape = dims(value) or ()
    length = shape[axis] if -len(shape) <= axis < len(shape) else None
    return length if isinstance(length, int) else None


def fixed(shape: Dims | None) -> tuple[int, ...] | None:
    """A shape, if every axis of it is fixed."""
    known = tuple(n for n in shape or () if isinstance(n, int))
    return known if shape is not None and len(known) == len(shape) else None


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    """Whether a node is in ONNX's own domain, with one of these op types."""
    return node is not None and node.domain == "" and node.op_type in op_types


def is_extension(node: ir.Node, op_type: str) -> bool:
    """Whether a node is ONNX Runtime's extension of this op type."""
    return node.domain == EXTENSIONS and node.op_type == op_type


def is_written_cast(node: ir.Node) -> bool:
    """Whether it is a `CastLike` that a translation wrote. That fits any opset, as `simplify` makes it a `Cast`."""
    return is_standard(node, "CastLike") and "source" in node.meta


def is_ours(node: ir.Node | None, *definitions: schema.Definition[schema.Attributes]) -> bool:
    """Whether a node is in our domain and, if any `definitions` are given, one of those."""
    if node is None or node.domain != schema.DOMAIN:
        return False
    return not definitions or any(node.op_type == definition.op_type for definition in definitions)


def attributes(node: ir.Node) -> dict[str, Any]:
    """A node's attributes as Python values, with lists as tuples. Our own nodes get their defaults too."""
    found = {name: tuple(a.value) if isinstance(a.value, list) else a.value for name, a in node.attributes.items()}
    return {**schema.DEFINITIONS[node.op_type].defaults, **found} if is_ours(node) else found


def typed_attributes(node: ir.Node, definition: schema.Definition[schema.A]) -> schema.A:
    """The attributes of a validated node of ours, as the record that its definition names."""
    return definition.attributes(**attributes(node))


def padded_inputs(node: ir.Node, count: int) -> list[ir.Value | None]:
    """A node's first `count` inputs, with None for those that it lacks."""
    return [*node.inputs, *[None] * count][:count]


def operands(node: ir.Node) -> dict[str, ir.Value]:
    """The inputs that a node of ours was given, by name."""
    names = schema.DEFINITIONS[node.op_type].inputs
    return {name: value for name, value in zip(names, node.inputs, strict=False) if value is not None}


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """The graphs in a node's attributes, such as the branches of an `If`."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """A graph and every graph nested in it, outermost first."""
    return [graph, *(inner for node in graph for child in subgraphs(node) for inner in all_graphs(child))]


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes of a graph and of every graph nested in it."""
    return [node for each in all_graphs(graph) for node in each]


def reads(node: ir.Node) -> list[ir.Value]:
    """The values that a node needs: its inputs, and those that its subgraphs take from outside."""
    inner = [graph for child in subgraphs(node) for graph in all_graphs(child)]
    used = [*node.inputs, *(value for graph in inner for each in graph for value in each.inputs)]
    return list(dict.fromkeys(value for value in used if value is not None and value.graph not in inner))


def upstream(values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values themselves, and all that they are computed from."""
    found = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            if (producer := value.producer()) is not None:
                pending += reads(producer)
    return found


def owner(node: ir.Node) -> ir.Graph:
    """The graph that a node is in."""
    assert node.graph is not None
    return node.graph


def replace(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    """Remove a node, and let its readers take `values` instead. Needs `insulate_outputs` to have run."""
    for index, (old, new) in enumerate(itertools.zip_longest(node.outputs, values[: len(node.outputs)])):
        if new is not None:
            old.replace_all_uses_with(new)
        elif old.uses():
            raise ValueError(f"its output {index} ({old.name!r}) is used, but is not supported")
    owner(node).remove(node, safe=True)


def insulate_outputs(graph: ir.Graph) -> None:
    """Give every output an `Identity` of its own that holds its name, so that passes may replace any other node."""
    for each in all_graphs(graph):
        for index, value in enumerate(list(each.outputs)):
            shape = None if value.shape is None else value.shape.copy()
            outer = ir.Value(name=value.name, type=value.type, shape=shape)
            each.append(ir.Node("", "Identity", [value], outputs=[outer]))
            each.outputs[index] = outer


def remove_dead(graph: ir.Graph) -> None:
    """Drop the nodes and initialisers that nothing reads."""
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for child in subgraphs(node):
                remove_dead(child)
        else:
            for inner in [each for child in subgraphs(node) for each in all_nodes(child)]:
                inner.resize_inputs(0)
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
            del graph.initializers[name]


def name_uniquely(graph: ir.Graph) -> None:
    """Give every value and node a name of its own. The graph's inputs and then its outputs keep theirs."""
    every_node = all_nodes(graph)
    values = [*graph.inputs, *graph.outputs]
    values += [value for each in all_graphs(graph) for value in (*each.inputs, *each.initializers.values())]
    values += [value for node in every_node for value in node.outputs if value.name != "" or value.uses()]
    _rename(list(dict.fromkeys(values)))
    _rename(every_node)


def _rename(items: Sequence[ir.Value | ir.Node]) -> None:
    taken = {item.name for item in items}
    seen = set()
    numbers = itertools.count(1)
    for item in items:
        if not item.name or item.name in seen:
            item.name = next(name for n in numbers if (name := f"{item.name or 'unnamed'}_{n}") not in taken)
            taken.add(item.name)
        seen.add(item.name)


def label(node: ir.Node) -> str:
    """How messages refer to a node."""
    return f"node {node.name!r} ({node.meta.get('source', node.op_type)})"


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Start the message of any ValueError or TypeError with `what`. onnx-ir's own errors count as ValueError."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{what}: {error}") from error
    except ir.serde.SerdeError as error:
        raise ValueError(f"{what}: it is malformed: {root_cause(error)}") from error


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


def set_operand(node: ir.Node, name: str, value: ir.Value | None) -> None:
    """Give a node of ours another input, by name."""
    index = schema.DEFINITIONS[node.op_type].inputs.index(name)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def serialize(model: ir.Model) -> bytes:
    try:
        return bytes(ir.serde.serialize_model(model).SerializeToString())
    except EncodeError as error:
        raise ValueError("the graph and its weights pass 2 GiB, which is the limit") from error
