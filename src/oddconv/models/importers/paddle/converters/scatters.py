"""Scatter ops. Where an index repeats and values are assigned, the last one wins."""

import functools
import math

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.arithmetic import floor_divide
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import LAST, axis_of, declared_dims, dims_of, dtype_of

# Paddle's name -> ONNX's reduction, and the value that leaves others unchanged under it.
_REDUCTIONS = {
    "assign": ("none", 0),
    "add": ("add", 0),
    "mean": ("add", 0),
    "mul": ("mul", 1),
    "multiply": ("mul", 1),
    "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}


@converts("scatter", "X Ids Updates")
def scatter(op: OpCall) -> ir.Value:
    """`scatter`: replace rows of x. Without `overwrite`, a row becomes the sum of its updates."""
    b = op.b
    x = op.tensor("X")
    updates = op.tensor("Updates")
    index = op.index("Ids")
    if declared_dims(index) == ():
        rows = b.Reshape(index, [1])
    else:  # there may be more updates than rows
        rows = b.Reshape(index, [-1, 1])
        updates = b.Slice(updates, [0], b.Shape(rows, end=1))
    if op.flag("overwrite", default=True):
        return b.ScatterND(x, rows, updates)
    return b.ScatterND(b.ScatterND(x, rows, b.Expand(b.like(0, x), b.Shape(updates))), rows, updates, reduction="add")


@converts("scatter_nd_add", "X Index Updates")
def scatter_nd_add(op: OpCall) -> ir.Value:
    return op.b.ScatterND(op.tensor("X"), op.index("Index"), op.tensor("Updates"), reduction="add")


@converts("put_along_axis", "Input Index Value", "Result")
def put_along_axis(op: OpCall) -> ir.Value:
    """`put_along_axis`. Without `include_self`, the old value of a written element takes no part in the reduction."""
    b = op.b
    x = op.tensor("Input")
    index = op.index("Index")
    axis = op.integer("Axis", "axis")
    how = op.choice(list(_REDUCTIONS), "Reduce", "reduce")
    include_self = op.flag("Include_self", "include_self", default=True)
    reduction, neutral = _REDUCTIONS[how]
    shape = b.Shape(index)
    values = b.Slice(b.cast(op.tensor("Value"), dtype_of(x)), b.Mul(shape, 0), shape)

    def put(target: ir.Value, number: float, reduction: str) -> ir.Value:
        return b.ScatterElements(target, index, b.Expand(b.like(number, x), shape), axis=axis, reduction=reduction)

    y = b.ScatterElements(x if include_self else put(x, neutral, "none"), index, values, axis=axis, reduction=reduction)
    if how != "mean":
        return y
    ones = b.Expand(b.like(1, x), b.Shape(x))
    counts = put(ones if include_self else put(ones, 0, "none"), 1, "add")
    return b.Div(y, counts) if dtype_of(x).is_floating_point() else floor_divide(b, y, counts)


@converts("index_add", "X Index AddValue")
def index_add(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    values = op.tensor("AddValue")
    axis = axis_of(x, op.integer("axis"))
    index = b.Reshape(op.index("Index"), [-1] + [1] * (len(dims_of(x)) - 1 - axis))
    return b.ScatterElements(x, b.Expand(index, b.Shape(values)), values, axis=axis, reduction="add")


@converts("index_put /index_put_", "x indices value", "out")
def index_put(op: OpCall) -> ir.Value:
    """x[indices] = value. A mask stands for the positions at which it is true, on each of its axes."""
    b = op.b
    x = op.tensor("x")
    columns: list[ir.Value] = []
    for index in op.tensors("indices"):
        if index.dtype == DataType.BOOL:
            columns += [b.Gather(b.NonZero(index), axis) for axis in range(len(dims_of(index)))]
        else:
            columns.append(b.cast(index, DataType.INT64))
    shape = b.Shape(functools.reduce(b.Add, columns))
    places = b.Concat(*(b.Unsqueeze(b.Expand(column, shape), [-1]) for column in columns), axis=-1)
    rest = b.Slice(b.Shape(x), [len(columns)], [LAST])
    values = b.Expand(b.cast(op.tensor("value"), dtype_of(x)), b.Concat(shape, rest, axis=0))
    return b.ScatterND(x, places, values, reduction="add" if op.flag("accumulate") else "none")
