"""Ops that make a tensor from numbers and shapes."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.base.memory import check_fits
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import SMALL, TypedBuilder, as_dtype, constant, dtype_of


def _filled(b: TypedBuilder, shape: ir.Value, value: ir.Value) -> ir.Value:
    """A tensor of `shape` filled with `value`. It is a constant if it is small and both are known."""
    sizes = constant(shape)
    number = constant(value)
    if sizes is not None:
        if (sizes < 0).any():
            raise ValueError(f"shape={sizes.tolist()} has a negative size")
        check_fits("a constant", sizes.tolist(), int(dtype_of(value).itemsize))
        if number is not None and math.prod(sizes.tolist()) <= SMALL:
            return b.const(np.full(sizes, number))
    return b.Expand(value, shape)


def fill_value(op: OpCall, dtype: DataType) -> ir.Value:
    """The op's fill value. A legacy file's `value` is only a float32, so its exact `str_value` is preferred."""
    op.ignore("value")
    text = op.attribute("str_value", default="")
    if op.optional("ValueTensor") is not None or not text:
        return op.scalar(dtype, "ValueTensor", "value")
    text = {"True": "1", "False": "0"}.get(str(text), str(text))
    exact = text.lstrip("-").isdecimal() and abs(int(text)) < 2**63
    return op.b.const(as_dtype(int(text) if exact else float(text), dtype))


@converts("fill_constant/full /full_with_tensor", "value shape")
def full(op: OpCall) -> ir.Value:
    return _filled(op.b, op.vector("ShapeTensor", "ShapeTensorList", "shape"), fill_value(op, op.dtype("dtype")))


@converts("fill_any_like/full_like", "X value")
def full_like(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return op.b.Expand(op.scalar(op.dtype("dtype", default=dtype_of(x)), "value"), op.b.Shape(x))


@converts("fill_constant_batch_size_like/full_batch_size_like", "Input")
def full_batch_size_like(op: OpCall) -> ir.Value:
    b = op.b
    shape = op.integers("shape")
    axis = op.integer("output_dim_idx", default=0, least=0)
    batch = b.size(op.tensor("Input"), op.integer("input_dim_idx", default=0))
    return _filled(b, b.vector([shape[:axis], batch, shape[axis + 1 :]]), fill_value(op, op.dtype("dtype")))


@converts("/full_int_array")
def full_int_array(op: OpCall) -> ir.Value:
    return op.b.const(as_dtype(op.integers("value"), op.dtype("dtype")))


def listed_values(op: OpCall, dtype: DataType) -> ir.Value:
    """The tensor that the attributes spell out. Legacy files have a list for each dtype, and fill one."""
    names = [f"{kind}_values" for kind in ("bool", "int32", "int64", "fp16", "fp32", "fp64")]
    values = [number for name in ("values", *names) for number in op.numbers(name, default=[])]
    return op.b.const(as_dtype(values, dtype).reshape(op.integers("shape", least=0)))


@converts("assign_value /assign_value_")
def assign_value(op: OpCall) -> ir.Value:
    op.ignore("X")
    return listed_values(op, op.dtype("dtype"))


@converts("range/arange", "Start End Step")
def arange(op: OpCall) -> ir.Value:
    dtype = op.dtype("dtype", default=dtype_of(op.tensor("Start")))
    return op.b.Range(*(op.scalar(dtype, name) for name in ("Start", "End", "Step")))


@converts("linspace", "Start Stop Num")
def linspace(op: OpCall) -> ir.Value:
    """`linspace`. As in Paddle, each half is counted from its own end, so both ends are exact."""
    b = op.b
    dtype = op.dtype("dtype")
    start, stop = (b.cast(op.scalar(dtype, name), DataType.DOUBLE) for name in ("Start", "Stop"))
    count = op.scalar(DataType.DOUBLE, "Num")
    zero = b.like(0, count)
    one = b.like(1, count)
    steps = b.Range(zero, count, one)
    last = b.Sub(count, one)
    step = b.Div(b.Sub(stop, start), b.Max(last, one))
    upper = b.Greater(b.Add(steps, steps), b.Max(b.Sub(last, one), zero))
    return b.cast(b.Where(upper, b.Sub(stop, b.Mul(step, b.Sub(last, steps))), b.Add(start, b.Mul(step, steps))), dtype)


@converts("eye", "num_rows num_columns")
def eye(op: OpCall) -> ir.Value:
    b = op.b
    rows = op.scalar(DataType.INT64, "num_rows")
    columns = op.scalar(DataType.INT64, "num_columns")
    columns = b.Where(b.Equal(columns, -1), rows, columns)
    return b.cast(b.Equal(b.Unsqueeze(b.positions(rows), [1]), b.positions(columns)), op.dtype("dtype"))


@converts("one_hot_v2/one_hot", "X depth")
def one_hot(op: OpCall) -> ir.Value:
    """`one_hot`. An index outside the classes is an error or, with `allow_out_of_range`, gives zeros."""
    b = op.b
    index = op.index("X")
    classes = b.positions(op.scalar(DataType.INT64, "depth_tensor", "depth"))
    if not op.flag("allow_out_of_range"):
        b.label += " (each index must be at least 0, and less than the depth)"
        index = b.Gather(classes, b.Where(b.Less(index, 0), b.Size(classes), index))
    hot = b.Equal(b.Unsqueeze(index, [-1]), classes)
    return b.cast(hot, op.dtype("dtype", default=DataType.FLOAT))
