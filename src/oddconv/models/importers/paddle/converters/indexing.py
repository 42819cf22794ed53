"""Slices, gathers and sorting."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.creation import listed_values
from oddconv.models.importers.paddle.converters.layout import along_an_axis
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import LAST, TypedBuilder, constant, dims_of, dtype_of, is_array, typed


def _sliced(op: OpCall, x: ir.Value, steps: ir.Value | None = None) -> ir.Value:
    """Slice `x` by the op's axes, starts and ends. Axes that were indexed by an integer are still there."""
    b = op.b
    axes = op.integers("axes")
    starts = op.vector("StartsTensor", "StartsTensorList", "starts")
    ends = op.vector("EndsTensor", "EndsTensorList", "ends")
    op.ignore("infer_flags")
    if not axes:
        return x
    indexed = np.isin(axes, op.integers("decrease_axis", "decrease_axes", default=[]))
    if indexed.any() and ((known := constant(ends)) is None or not known.all()):  # x[i] is x[i : i + 1], even for -1
        ends = b.Where(b.And(indexed, b.And(b.Equal(starts, -1), b.Equal(ends, 0))), b.const(LAST), ends)
    if steps is not None and ((known := constant(steps)) is None or (known < 0).any()):
        ends = b.Where(b.Less(steps, 0), _backward_ends(op, b.Gather(b.Shape(x), axes), starts, ends), ends)
    return b.Slice(x, starts, ends, axes, steps)


def _backward_ends(op: OpCall, sizes: ir.Value, starts: ir.Value, ends: ir.Value) -> ir.Value:
    """The ends that make ONNX's `Slice` with a negative step agree with the Paddle that wrote the file."""
    b = op.b
    if op.since(3, 0):  # as in Python, a start ahead of the first gives nothing; ONNX would take the first
        return b.Where(b.Less(starts, b.Neg(sizes)), b.const(0), ends)
    # Paddle 2 reads an end of -1 as "through the first". Reading a slice, it stops any other short of the first.
    others = b.Max(ends, b.Neg(sizes)) if op.op.type == "strided_slice" else ends
    return b.Where(b.Equal(ends, -1), b.const(-LAST), others)


def _decreased(op: OpCall, x: ir.Value) -> ir.Value:
    """Remove the axes that were indexed by an integer, which Paddle lists in `decrease_axis`."""
    axes = op.integers("decrease_axis", default=[])
    return op.keep_one_axis(op.b.Squeeze(x, axes)) if axes else x


@converts("slice", "Input starts ends")
def slice_(op: OpCall) -> ir.Value:
    if isinstance(array := op.item("Input"), ir.Value) and is_array(array):  # as Paddle 2 writes array[i]
        op.ignore("axes", "EndsTensor", "EndsTensorList", "ends", "infer_flags")
        if op.integers("decrease_axis") != [0]:
            raise ValueError("a range of a tensor array is not supported, only one element")
        index = op.b.reshape(op.vector("StartsTensor", "StartsTensorList", "starts"), [])
        return typed(op.b.SequenceAt(array, index), dtype_of(array))
    return _decreased(op, _sliced(op, op.tensor("Input")))


@converts("strided_slice", "Input starts ends strides")
def strided_slice(op: OpCall) -> ir.Value:
    return _decreased(op, _sliced(op, op.tensor("Input"), op.vector("StridesTensor", "StridesTensorList", "strides")))


def _set_slice(op: OpCall, value: ir.Value | None) -> ir.Value:
    """x[slices] = value. Slicing the elements' own positions says where each value goes."""
    b = op.b
    x = op.tensor("Input")
    op.ignore("dtype", "shape", "values")
    value = listed_values(op, dtype_of(x)) if value is None else b.cast(value, dtype_of(x))
    places = _sliced(op, b.Reshape(b.positions(b.Size(x)), b.Shape(x)), op.vector("StepsTensorList", "steps"))
    # The value broadcasts against the slice as Python sees it: indexed axes gone, and None's axes added.
    rank = len(dims_of(x))
    gone = op.integers("decrease_axes")
    added = op.integers("none_axes", default=[])
    picks = [pick for axis in range(rank + 1) for pick in [rank] * added.count(axis) + [axis] * (axis not in gone)]
    shape = b.Gather(b.vector([b.Shape(places), 1]), b.vector([picks[:-1]]))
    flat = (b.Reshape(tensor, [-1]) for tensor in (x, places, b.Expand(value, shape)))
    return b.Reshape(b.ScatterElements(*flat), b.Shape(x))


@converts("set_value /set_value_", "Input starts ends steps")
def set_value(op: OpCall) -> ir.Value:
    return _set_slice(op, op.optional("ValueTensor"))


@converts("/set_value_with_tensor /set_value_with_tensor_", "Input Value starts ends steps")
def set_value_with_tensor(op: OpCall) -> ir.Value:
    return _set_slice(op, op.tensor("Value"))


@converts("gather index_select", "X Index axis")
def gather(op: OpCall) -> ir.Value:
    """`gather` and `index_select`. An index of shape [n, 1] counts as [n]."""
    index = op.index("Index")
    op.ignore("overwrite")  # concerns the gradient
    if len(dims_of(index, 0, 1, 2)) == 2:
        index = op.b.Reshape(index, [-1])
    return op.b.Gather(op.tensor("X"), index, axis=op.integer("Axis", "dim", "axis", default=0))


@converts("gather_nd", "X Index")
def gather_nd(op: OpCall) -> ir.Value:
    return op.keep_one_axis(op.b.GatherND(op.tensor("X"), op.index("Index")))


@converts("lookup_table_v2/embedding", "Ids W")
def embedding(op: OpCall) -> ir.Value:
    """`embedding`. The row `padding_idx` reads as zeros."""
    b = op.b
    table = op.tensor("W")
    ids = op.index("Ids")
    padding = op.integer("padding_idx", default=-1)
    op.ignore("sparse", "is_sparse", "is_distributed", "remote_prefetch", "trainer_id", "slot")  # for training
    op.ignore("grad_inplace", "epmap", "table_names", "height_sections")
    rows = b.Gather(table, ids)
    return rows if padding == -1 else b.Where(b.Unsqueeze(b.Equal(ids, padding), [-1]), b.like(0, table), rows)


@converts("index_sample", "X Index")
def index_sample(op: OpCall) -> ir.Value:
    return op.b.GatherElements(op.tensor("X"), op.tensor("Index"), axis=1)


@converts("take_along_axis", "Input Index", "Result")
def take_along_axis(op: OpCall) -> ir.Value:
    return op.b.GatherElements(op.tensor("Input"), op.tensor("Index"), axis=op.integer("Axis", "axis"))


@converts("where_index/nonzero", "Condition")
def nonzero(op: OpCall) -> ir.Value:
    return op.b.Transpose(op.b.NonZero(op.b.cast(op.tensor("Condition"), DataType.BOOL)), perm=[1, 0])


def _flat_broadcast(b: TypedBuilder, x: ir.Value, other: ir.Value) -> ir.Value:
    return b.Reshape(b.Expand(x, b.Shape(other)), [-1])


@converts("masked_select", "X Mask", "Y")
def masked_select(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    mask = op.tensor("Mask")
    return b.Compress(_flat_broadcast(b, x, mask), _flat_broadcast(b, mask, x), axis=0)


@converts("top_k_v2/topk top_k/", "X k", "Out Indices")
def top_k(op: OpCall) -> tuple[ir.Value, ...]:
    op.ignore("sorted")  # without it any order will do
    count = op.scalar(DataType.INT64, "K", "k")
    x, restore = along_an_axis(op.b, op.tensor("X"))
    return tuple(map(restore, op.b.top(x, count, op.integer("axis", default=-1), op.flag("largest", default=True))))


@converts("argsort", outputs="Out Indices")
def argsort(op: OpCall) -> tuple[ir.Value, ...]:
    x, restore = along_an_axis(op.b, op.tensor("X"))
    axis = op.integer("axis")
    op.ignore("stable")  # it always is
    return tuple(map(restore, op.b.top(x, op.b.size(x, axis), axis, op.flag("descending"))))


@converts("unique", outputs="Out Indices Index Counts")
def unique(op: OpCall) -> tuple[ir.Value, ...]:
    """`unique`: the sorted distinct values, the index of each one's first occurrence, the inverse, and the counts."""
    op.ignore("return_index", "return_inverse", "return_counts")
    if not op.flag("is_sorted", default=True):
        raise ValueError("is_sorted=False is not supported")
    axis = next(iter(op.integers("axis", lengths=[0, 1])), None)
    values, *positions = op.b.node("Unique", [op.tensor("X")], {"axis": axis}, outputs=4)
    return values, *(op.b.cast(each, op.dtype("dtype")) for each in positions)
