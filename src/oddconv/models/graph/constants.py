"""NumPy versions of the standard nodes that compute shapes or rearrange weights, for use at load time."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models.onnx_tools import graphs

Integers: TypeAlias = Array | tuple[int, ...]  # an input, or in an older opset an attribute

_SMALL = 1024  # a folded result may be this large, or as large as its inputs together


def _reshape(data: Array, shape: Array, allowzero: int = 0) -> Array:
    return data.reshape([data.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape.tolist())])


def _slice(
    data: Array, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Array:
    index = [slice(None)] * data.ndim
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = i if axes is None else axes[i]
        first = max(int(start), -data.shape[axis])  # ONNX clamps where NumPy would find nothing
        index[axis] = slice(first, int(end), 1 if steps is None else int(steps[i]))
    return data[tuple(index)]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards zero


def _axes(axes: Integers) -> tuple[int, ...]:
    return tuple(np.ravel(axes).tolist())


# Inputs go by position and attributes by name, which also serves the opsets in which axes were attributes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Cast": lambda data, to, **_: data.astype(ir.DataType(to).numpy()),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": _divide,
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "Mul": lambda a, b: a * b,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda data, axes=None: np.squeeze(data, None if axes is None else _axes(axes)),
    "Sub": lambda a, b: a - b,
    "Transpose": lambda data, perm=None: np.transpose(data, perm),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, _axes(axes)),
}


def call(node: ir.Node, *leading: Array) -> Array | None:
    """A node's result, if its first inputs were `leading`. None unless all the others are constant."""
    rest = node.inputs[len(leading) :]
    arrays = [graphs.constant(value) for value in rest]
    if any(array is None and value is not None for array, value in zip(arrays, rest, strict=True)):
        return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(FUNCTIONS[node.op_type](*leading, *arrays, **graphs.attributes(node)))
    except (ValueError, TypeError, IndexError, AttributeError):  # a wrong node is ONNX Runtime's to report
        return None


def evaluate(node: ir.Node) -> Array | None:
    """The result of an inferred standard node, if it is the same in every run and cheap to keep."""
    if graphs.is_standard(node, "Shape"):
        return _if_known(_lengths(node))
    if not graphs.is_standard(node, *FUNCTIONS) or node.outputs[0].dtype not in graphs.NUMERIC:
        return None
    shape = graphs.fixed(graphs.dims(node.outputs[0]))
    held = sum(value.const_value.size for value in node.inputs if value and value.const_value is not None)
    if shape is None or math.prod(shape) > max(held, _SMALL):
        return None
    source = node.inputs[0] and node.inputs[0].producer()
    if source and graphs.is_standard(source, "Shape") and node.op_type in ("Gather", "Slice"):
        lengths = _lengths(source)
        return None if lengths is None else _if_known(call(node, lengths))
    return call(node)


def _lengths(node: ir.Node) -> Array | None:
    """What a `Shape` node gives, with -1 for each free axis."""
    shape = graphs.dims(node.inputs[0] if node.inputs else None)
    attrs = graphs.attributes(node)
    if shape is None:
        return None
    return np.array([n if isinstance(n, int) else -1 for n in shape[attrs.get("start") : attrs.get("end")]], np.int64)


def _if_known(lengths: Array | None) -> Array | None:
    return lengths if lengths is not None and (lengths >= 0).all() else None
