"""Checking a converted or built model against its source.

Two sound runs round differently, and a node that chooses turns that into another result: `TopK` swaps two rows, a
suppression keeps another box, a quantiser takes the next step. So where the outputs differ, both graphs are cut ahead
of every such node. The values that reach a cut are compared like outputs, and both graphs go on from the source's.
They then make the same choices, so whatever still differs is a fault.
"""

import math
import numbers
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.importers.importing import import_model
from oddconv.models.model import Model
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.runtime import Session

_HALF_TOLERANCE = 1e-2
_TOLERANCE = 1e-3
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_OURS_THAT_CHOOSE = (schema.ROTATED_NMS, schema.FARTHEST_POINTS, schema.NEAREST_POINTS, schema.POINTS_WITHIN)
_CHOOSING = (
    *("TopK", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "Unique", "NonZero", "RoiAlign", "MaxRoiPool"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "ThresholdedRelu", "Shrink"),
    *("Floor", "Ceil", "Round", "Mod", "QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"),
    *(ours.op_type for ours in _OURS_THAT_CHOOSE),
)

Run: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]


class Differences(NamedTuple):
    """The largest error as a share of its tensor's largest value, and a line for each tensor that is off."""

    error: float
    faults: list[str]
    settled_ties: bool = False


def check_tolerance(tolerance: float | None) -> None:
    """Raise unless `tolerance` is None or a usable share of a tensor's largest value."""
    if tolerance is None:
        return
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number such as 0.01, got {tolerance!r}")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and at least 0, such as 0.01, got {tolerance!r}")


def verify(
    path: str | os.PathLike[str],
    content: bytes,
    inputs: Mapping[str, Any],
    tolerance: float | None = None,
    library: Path | None = None,
) -> Differences:
    """Raise ValueError unless `content`, the model at `path` converted, gives the same results on `inputs`.

    A built model comes with its `library`.
    """
    check_tolerance(tolerance)
    source = import_model(path).model
    if tolerance is None:
        tolerance = _HALF_TOLERANCE if _computes_in_halves(source.graph) else _TOLERANCE
    expected = Model(path).run(inputs)
    feeds = {name: x if isinstance(x, list | dict) else np.asarray(x) for name, x in inputs.items()}
    found = dict(zip(_output_names(content), open_converted(content, library)(feeds), strict=True))
    result = _compare(list(expected), list(expected.values()), [found[name] for name in expected], tolerance)
    if result.faults:
        converted = ir.from_proto(onnx.load_from_string(content))
        result = _compare_with_cuts(source, converted, feeds, tolerance, library) or result
    if result.faults:
        listed = "; ".join(result.faults[:3]) + f"; and {len(result.faults) - 3} more" * (len(result.faults) > 3)
        kind = "converted" if library is None else "built"
        raise ValueError(f"the {kind} model gives other results, with a tolerance of {tolerance:g}: {listed}")
    return result


def _output_names(content: bytes) -> list[str]:
    return [value.name for value in onnx.load_from_string(content).graph.output]


def open_converted(content: bytes, library: Path | None = None) -> Run:
    """Open a converted model as its users will: in plain ONNX Runtime, unless it has our nodes."""
    if any(entry.domain == schema.DOMAIN for entry in onnx.load_from_string(content).opset_import):
        return _open_with_our_kernels(content)
    session = Session(content, plain=True, library=None if library is None else str(library))
    session.open()
    return lambda feeds: session.run(None, feeds)


def _open_with_our_kernels(content: bytes) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(content)
        model = Model(path)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        outputs = model.run(feeds)
        return [outputs[info.name] for info in model.outputs]

    return run


def _computes_in_halves(graph: ir.Graph) -> bool:
    computed = (value for node in graphs.all_nodes(graph) for value in node.outputs if value.const_value is None)
    return any(value.dtype in _HALVES for value in computed)


def _compare_with_cuts(
    source: ir.Model, converted: ir.Model, feeds: Mapping[str, Any], tolerance: float, library: Path | None
) -> Differences | None:
    """Compare the models with both cut ahead of every choosing node, or return None if there is none. Edits both."""
    count = len(source.graph.outputs)
    cuts = _cuts(source.graph, converted.graph)
    if not cuts or count != len(converted.graph.outputs):
        return None
    labels = [str(value.meta["name"]) for value in source.graph.outputs] + [cut.label for cut in cuts]
    for index, cut in enumerate(cuts):
        _expose(source.graph, cut.source, cut.source, index)
        _expose(converted.graph, cut.converted, cut.source, index)
    reached = _open_with_our_kernels(graphs.serialize(source))(feeds)[count:]
    for model in (source, converted):
        _cut_at(model.graph, list(model.graph.outputs)[count:])
    names = [str(value.name) for value in source.graph.inputs[-len(cuts) :]]
    fed = {**feeds, **dict(zip(names, reached, strict=True))}
    expected = _open_with_our_kernels(graphs.serialize(source))(fed)
    found = open_converted(graphs.serialize(converted), library)(fed)
    return _compare(labels, expected, found, tolerance)._replace(settled_ties=True)


class _Cut(NamedTuple):
    """One value, as each graph has it."""

    label: str
    source: ir.Value
    converted: ir.Value


def _chooses(node: ir.Node) -> bool:
    """Whether the least change in its inputs can make a large one in its outputs."""
    if node.op_type in ("Cast", "CastLike"):
        return not (node.outputs[0].dtype or ir.DataType.FLOAT).is_floating_point()
    if node.op_type == "MaxPool":
        return len(node.outputs) > 1
    if node.op_type == "GridSample":
        return graphs.attributes(node).get("mode") == "nearest"
    return node.op_type in _CHOOSING or any(_chooses(each) for inner in graphs.subgraphs(node) for each in inner)


def _cuts(source: ir.Graph, converted: ir.Graph) -> list[_Cut]:
    """The computed floats that choosing nodes read.

    Conversion keeps a standard node's name, which finds its twin. Ours may become many nodes, so their inputs are
    found by their own names.
    """
    twins = {node.name: node for node in converted}
    computed = {value.name: value for node in converted if node.op_type != "Constant" for value in node.outputs}
    cuts = []
    taken: set[ir.Value] = set()
    for node in filter(_chooses, source):
        twin = twins.get(node.name)
        if graphs.is_ours(node):
            pairs = [(value, computed[value.name]) for value in graphs.reads(node) if value.name in computed]
        elif twin is not None and twin.op_type == node.op_type:
            pairs = _paired_reads(node, twin)
        else:
            continue
        for ours, theirs in pairs:
            if ours.dtype in _FLOATS and isinstance(ours.type, ir.TensorType) and taken.isdisjoint((ours, theirs)):
                taken |= {ours, theirs}
                cuts.append(_Cut(f"an input of {graphs.label(node)}", ours, theirs))
    return cuts


def _paired_reads(node: ir.Node, twin: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """A newer opset may have added constant inputs, so only computed ones are counted."""
    ours, theirs = (
        [value for value in graphs.reads(each) if (maker := value.producer()) and maker.op_type != "Constant"]
        for each in (node, twin)
    )
    return list(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else []


def _expose(graph: ir.Graph, value: ir.Value, like: ir.Value, index: int) -> None:
    """Add `value` to the graph's outputs, with the type and shape of `like`."""
    output = ir.Value(name=f"oddconv.reached.{index}", type=like.type, shape=like.shape)
    graph.append(ir.Node("", "Identity", [value], outputs=[output], name=output.name))
    graph.outputs.append(output)


def _cut_at(graph: ir.Graph, exposed: Sequence[ir.Value]) -> None:
    """Let every other reader of each exposed value take a new input in its place."""
    for index, output in enumerate(exposed):
        identity = output.producer()
        assert identity is not None and identity.inputs[0] is not None
        given = ir.Value(name=f"oddconv.given.{index}", type=output.type, shape=output.shape)
        graph.inputs.append(given)
        for reader, slot in tuple(identity.inputs[0].uses()):
            if reader is not identity:
                reader.replace_input_with(slot, given)


def _compare(labels: Sequence[str], expected: Sequence[Any], found: Sequence[Any], tolerance: float) -> Differences:
    worst = 0.0
    faults = []
    for label, wanted, got in zip(labels, expected, found, strict=True):
        if isinstance(wanted, list) and isinstance(got, list) and len(wanted) == len(got):
            inner = _compare([f"{label}[{index}]" for index in range(len(got))], wanted, got, tolerance)
            worst = max(worst, inner.error)
            faults += inner.faults
        elif isinstance(wanted, list):
            faults.append(f"{label} is not a sequence of {len(wanted)}")
        elif not isinstance(wanted, np.ndarray):
            continue
        elif (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            faults.append(f"{label} is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}")
        elif wanted.dtype.kind != "f":
            faults += [f"{label} differs"] * (not np.array_equal(got, wanted))
        else:
            error = _relative_error(wanted.astype(np.float64), got.astype(np.float64))
            worst = max(worst, error)
            faults += [f"{label} is off by {error:.1e} of its largest value"] * (error > tolerance)
    return Differences(worst, faults)


def _relative_error(wanted: Array, got: Array) -> float:
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    return float(np.abs(wanted[finite] - got[finite]).max(initial=0) / (np.abs(wanted[finite]).max(initial=0) or 1))
