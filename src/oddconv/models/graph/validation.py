"""Refusing a graph that cannot run, before any of it does."""

from collections import Counter

import onnx
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.nodes.record import records
from oddconv.models.onnx_tools import graphs, runtime

_TYPE_NAMES = {int: "an integer", float: "a float", str: "a string"}
_LIST_NAMES = {int: "a list of integers", float: "a list of floats"}


def check_wiring(model: ir.Model) -> None:
    """Check that the graph has outputs and typed inputs, and that every value that is read is written somewhere."""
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
        is_defined = node.op_type in schema.DEFINITIONS
        return is_defined and schema.first_version(node.op_type, graphs.attributes(node)) <= (opset or 0)
    if graphs.is_written_cast(node):
        return True
    if opset is None or not isinstance(node.op_type, str) or not isinstance(node.domain, str):
        return False
    if node.domain == "" and onnx.defs.has(node.op_type, opset, ""):
        return True
    return any(kernel.opsets.start <= opset for kernel in runtime.kernels().get((node.domain, node.op_type), []))


def check_node(node: ir.Node) -> None:
    """Check one of our nodes against its definition, and then by its record's own check."""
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
    for name, rule in definition.rules.items():
        if name not in attrs:
            raise ValueError(f"the attribute {name} is required")
        _check_attribute(name, attrs[name], rule)
    if unknown := [name for name in attrs if name not in definition.rules]:
        raise ValueError(f"it has no attribute {unknown[0]!r}, only {list(definition.rules)}")
    if record := records().get(node.op_type):
        record.check(*record.read(node))


def _check_attribute(name: str, value: object, rule: schema.AttributeRule) -> None:
    if not isinstance(value, rule.kind) or (isinstance(value, tuple) and any(type(n) is not rule.item for n in value)):
        wanted = _TYPE_NAMES[rule.kind] if rule.item is None else _LIST_NAMES[rule.item]
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    if rule.choices and value not in rule.choices:
        raise ValueError(f"{name} must be one of {rule.choices}, got {value!r}")
    if name.endswith("group") and isinstance(value, int) and value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
