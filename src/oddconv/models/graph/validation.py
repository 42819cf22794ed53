"""Refusing a graph that cannot run, before any of it does."""

from collections import Counter
from typing import Any

import onnx
import onnx_ir as ir

from oddconv.models import geometry, schema
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.ops.cells import CellsProblem
from oddconv.ops.neighbours import NeighboursProblem

_TYPE_NAMES = {int: "an integer", float: "a float", str: "a string", tuple: "a list of integers"}
_FLAGS = ("relu", "mask_sigmoid", "remove_center", "channels_last", "lenient")
_RANKS = {"DeformConv": (1, 2, 3), "DeformAggregate": (2,), "DepthwiseConvTranspose": (1, 2), "Rulebook": (1, 2, 3, 4)}


def check_wiring(model: ir.Model) -> None:
    """Every value that is read must be written somewhere."""
    if not model.graph.outputs:
        raise ValueError("the graph has no outputs")
    for graph in graphs.all_graphs(model.graph):
        for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
            if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ValueError(f"the value {value.name!r} is read, but no node, input or initialiser gives it")
    for value in model.graph.inputs:
        if value.type is None or not isinstance(value.name, str):
            raise ValueError(f"the input {value.name!r} needs a type and a readable name")


def check_supported(model: ir.Model) -> None:
    """List, in one error, every kind of node that neither we nor ONNX Runtime can run."""
    opsets = model.opset_imports
    if opsets.get(schema.DOMAIN, schema.VERSION) > schema.VERSION:
        raise ValueError(
            f"the model uses version {opsets[schema.DOMAIN]} of the oddconv nodes, but this release reads up to "
            f"version {schema.VERSION}; upgrade oddconv"
        )
    unknown = [node for node in graphs.all_nodes(model.graph) if not _is_known(node, opsets.get(node.domain))]
    counts = Counter((node.domain, node.op_type) for node in unknown)
    first = {(node.domain, node.op_type): node.name for node in reversed(unknown)}
    lines = [
        f"{op_type} (domain {domain or 'ai.onnx'!r}, opset {opsets.get(domain, 'not declared')}, "
        f"node {first[domain, op_type]!r}{f' and {count - 1} more' if count > 1 else ''})"
        for (domain, op_type), count in counts.items()
    ]
    if lines:
        raise ValueError(f"unsupported ops: {'; '.join(lines)}. oddconv.register_dialect can add a translation")


def _is_known(node: ir.Node, opset: int | None) -> bool:
    if graphs.is_ours(node):
        return node.op_type in schema.DEFINITIONS and _first_version(node) <= (opset or 0)
    if graphs.is_written_cast(node):
        return True
    if opset is None or not isinstance(node.op_type, str) or not isinstance(node.domain, str):
        return False
    if node.domain == "" and onnx.defs.has(node.op_type, opset, ""):
        return True
    return any(kernel.opsets.start <= opset for kernel in runtime.kernels().get((node.domain, node.op_type), []))


def _first_version(node: ir.Node) -> int:
    choices = [(name, value) for name, value in graphs.attributes(node).items() if isinstance(value, str | int)]
    return max([schema.DEFINITIONS[node.op_type].since, *(schema.CHOICES_SINCE.get(choice, 0) for choice in choices)])


def check_node(node: ir.Node) -> None:
    """Check one of our nodes against its definition."""
    definition = schema.DEFINITIONS[node.op_type]
    given = graphs.operands(node)
    missing = [name for name in definition.inputs[: definition.required] if name not in given]
    if missing or len(node.inputs) > len(definition.inputs):
        problem = f"lacks {missing}" if missing else f"has {len(node.inputs)}"
        raise ValueError(f"it takes the inputs {list(definition.inputs)}, but {problem}")
    if len(node.outputs) > len(definition.outputs):
        raise ValueError(f"it has the outputs {list(definition.outputs)}, not {len(node.outputs)}")
    node.resize_outputs(len(definition.outputs))
    attrs = graphs.attributes(node)
    for name, value in attrs.items():
        _check_attribute(definition, name, value)
    if node.op_type in _RANKS:
        _check_window(attrs, _RANKS[node.op_type], spatial_rank(node))
    if attrs.get("offset_layout", "pairs") != "pairs" and "mask" in given:
        raise ValueError(f"offset_layout {attrs['offset_layout']!r} holds the mask, so it takes no mask input")
    if definition is schema.RULEBOOK and len(given) != (4 if attrs["kind"] == "inverse" else 2):
        raise ValueError(f"targets and target_extent are for the inverse kind, which needs both; got {list(given)}")
    if definition is schema.NEIGHBOURS:
        NeighboursProblem.of((0, 1 + attrs["rank"]), offsets=attrs["offsets"], dtype="int64")
    if definition is schema.CELLS:
        CellsProblem.of((0, 1 + len(attrs["cell"])), cell=attrs["cell"], offsets=attrs["offsets"], dtype="int64")
    if definition is schema.VIEW_DTYPE and not graphs.NUMERIC.issuperset((attrs["source"], attrs["to"])):
        raise ValueError(f"source and to must be ONNX dtypes that NumPy has, got {attrs['source']} and {attrs['to']}")


def _check_attribute(definition: schema.Definition, name: str, value: Any) -> None:
    if name not in definition.attributes:
        raise ValueError(f"it has no attribute {name!r}, only {list(definition.attributes)}")
    if isinstance(value, type):
        raise ValueError(f"the attribute {name} is required")
    default = definition.attributes[name]
    expected = default if isinstance(default, type) else type(default)
    if not isinstance(value, expected) or (isinstance(value, tuple) and not all(type(n) is int for n in value)):
        raise ValueError(f"{name} must be {_TYPE_NAMES[expected]}, got {value!r}")
    choices: tuple[int | str, ...] | None = (0, 1) if name in _FLAGS else schema.CHOICES.get(name)
    if definition is schema.RULEBOOK and name == "lenient":
        choices = (0, 1, schema.EVERY_ROW)
    if choices is not None and value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    if name.endswith("group") and value < 1:  # type: ignore[operator]
        raise ValueError(f"{name} must be at least 1, got {value}")


def spatial_rank(node: ir.Node) -> int | None:
    """The number of axes of a node's window, if anything in the graph tells."""
    attrs, given = graphs.attributes(node), graphs.operands(node)
    if attrs.get("kernel_shape"):
        return len(attrs["kernel_shape"])
    shapes = [graphs.dims(given.get(name)) for name in ("weight", "x")]
    return next((len(shape) - 2 for shape in shapes if shape is not None), None)


def _check_window(attrs: dict[str, Any], ranks: tuple[int, ...], rank: int | None) -> None:
    if rank is None:
        return  # each run checks
    if rank not in ranks:
        raise ValueError(f"it takes {' or '.join(map(str, ranks))} spatial axes, not {rank}")
    geometry.window(attrs, attrs.get("kernel_shape") or (1,) * rank)
    geometry.output_padding(attrs, rank)
