"""Slices, gathers, scatters and sorting."""

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.converters.creation import listed_values
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import LAST, TypedBuilder, axis_of, declared_dims, dims_of, dtype_of


def _sliced(op: Call, x: ir.Value, steps: ir.Value | None = None) -> ir.Value:
    b, axes = op.b, op.integers("axes")
    starts = op.vector("StartsTensor", "StartsTensorList", "starts")
    ends = op.vector("EndsTensor", "EndsTensorList", "ends")
    op.ignore("infer_flags")
    if steps is not None and op.legacy:  # Paddle 2 reads an end of -1, going backwards, as "through the first"
        ends = b.Where(b.And(b.Less(steps, 0), b.Equal(ends, -1)), b.const(-LAST), ends)
    return b.Slice(x, starts, ends, axes, steps) if axes else x


def _decreased(op: Call, x: ir.Value) -> ir.Value:
    axes = op.integers("decrease_axis", default=[])
    return op.keep_one_axis(op.b.Squeeze(x, axes)) if axes else x


@converts("slice", "Input starts ends")
def slice_(op: Call) -> ir.Value:
    return _decreased(op, _sliced(op, op.tensor("Input")))


@converts("strided_slice", "Input starts ends strides")
def strided_slice(op: Call) -> ir.Value:
    return _decreased(op, _sliced(op, op.tensor("Input"), op.vector("StridesTensor", "StridesTensorList", "strides")))


def _set_slice(op: Call, value: ir.Value | None) -> ir.Value:
    """x[slices] = value. Slicing the elements' own positions says where each value goes."""
    b, x = op.b, op.tensor("Input")
    op.ignore("dtype", "shape", "values")
    value = listed_values(op, dtype_of(x)) if value is None else b.cast(value, dtype_of(x))
    places = _sliced(op, b.Reshape(b.positions(b.Size(x)), b.Shape(x)), op.vector("StepsTensorList", "steps"))
    # The value broadcasts against the slice as Python sees it: indexed axes gone, and None's axes added.
    rank, gone, added = len(dims_of(x)), op.integers("decrease_axes"), op.integers("none_axes", default=[])
    picks = [pick for axis in range(rank + 1) for pick in [rank] * added.count(axis) + [axis] * (axis not in gone)]
    shape = b.Gather(b.vector([b.Shape(places), 1]), b.vector([picks[:-1]]))
    flat = (b.Reshape(tensor, [-1]) for tensor in (x, places, b.Expand(value, shape)))
    return b.Reshape(b.ScatterElements(*flat), b.Shape(x))


@converts("set_value /set_value_", "Input starts ends steps")
def set_value(op: Call) -> ir.Value:
    return _set_slice(op, op.optional("ValueTensor"))


@converts("/set_value_with_tensor /set_value_with_tensor_", "Input Value starts ends steps")
def set_value_with_tensor(op: Call) -> ir.Value:
    return _set_slice(op, op.tensor("Value"))


def _index(op: Call, *slots: str) -> ir.Value:
    return op.b.cast(op.tensor(*slots), DataType.INT64)


@converts("gather index_select", "X Index axis")
def gather(op: Call) -> ir.Value:
    """An index of shape [n, 1] counts as [n]."""
    index = _index(op, "Index")
    op.ignore("overwrite")  # concerns the gradient
    if len(dims_of(index, 0, 1, 2)) == 2:
        index = op.b.Reshape(index, [-1])
    return op.b.Gather(op.tensor("X"), index, axis=op.integer("Axis", "dim", "axis", default=0))


@converts("gather_nd", "X Index")
def gather_nd(op: Call) -> ir.Value:
    return op.keep_one_axis(op.b.GatherND(op.tensor("X"), _index(op, "Index")))


@converts("index_sample", "X Index")
def index_sample(op: Call) -> ir.Value:
    return op.b.GatherElements(op.tensor("X"), op.tensor("Index"), axis=1)


@converts("take_along_axis", "Input Index", "Result")
def take_along_axis(op: Call) -> ir.Value:
    return op.b.GatherElements(op.tensor("Input"), op.tensor("Index"), axis=op.integer("Axis", "axis"))


@converts("where_index/nonzero", "Condition")
def nonzero(op: Call) -> ir.Value:
    return op.b.Transpose(op.b.NonZero(op.b.cast(op.tensor("Condition"), DataType.BOOL)), perm=[1, 0])


def _flat_broadcast(b: TypedBuilder, x: ir.Value, other: ir.Value) -> ir.Value:
    return b.Reshape(b.Expand(x, b.Shape(other)), [-1])


@converts("masked_select", "X Mask", "Y")
def masked_select(op: Call) -> ir.Value:
    b, x, mask = op.b, op.tensor("X"), op.tensor("Mask")
    return b.Compress(_flat_broadcast(b, x, mask), _flat_broadcast(b, mask, x), axis=0)


@converts("scatter", "X Ids Updates")
def scatter(op: Call) -> ir.Value:
    """Without `overwrite`, a row becomes the sum of its updates."""
    b, x, updates, index = op.b, op.tensor("X"), op.tensor("Updates"), _index(op, "Ids")
    rows = b.Reshape(index, [1] if declared_dims(index) == () else [-1, 1])
    if op.flag("overwrite", default=True):
        return b.ScatterND(x, rows, updates)
    return b.ScatterND(b.ScatterND(x, rows, b.Expand(b.like(0, x), b.Shape(updates))), rows, updates, reduction="add")


@converts("scatter_nd_add", "X Index Updates")
def scatter_nd_add(op: Call) -> ir.Value:
    return op.b.ScatterND(op.tensor("X"), _index(op, "Index"), op.tensor("Updates"), reduction="add")


@converts("top_k_v2/topk top_k/", "X k", "Out Indices")
def top_k(op: Call) -> tuple[ir.Value, ...]:
    op.ignore("sorted")  # without it any order will do
    count = op.scalar(DataType.INT64, "K", "k")
    return tuple(op.b.top(op.tensor("X"), count, op.integer("axis", default=-1), op.flag("largest", default=True)))


@converts("argsort", outputs="Out Indices")
def argsort(op: Call) -> tuple[ir.Value, ...]:
    x = op.tensor("X")
    axis = axis_of(x, op.integer("axis"))
    op.ignore("stable")  # it always is
    return tuple(op.b.top(x, op.b.size(x, axis), axis, op.flag("descending")))
