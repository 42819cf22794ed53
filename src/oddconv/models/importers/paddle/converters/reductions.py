"""Sums, extremes and norms along axes."""

import functools
import math

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import along_an_axis
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, axis_of, declared_dims, dims_of, dtype_of


def _reduce(op: OpCall, op_type: str, x: ir.Value) -> ir.Value:
    """Apply an ONNX reduction along the op's axes. An empty list of axes means all of them."""
    axes = op.vector("AxisTensor", "AxisTensorList", "dim", "axis", default=[])
    keep = op.flag("keep_dim", "keepdim")
    everything = op.flag("reduce_all", "asvector")
    everything |= declared_dims(op.tensor("X")) == ()
    (result,) = op.b.node(op_type, [x, None if everything else axes], {"keepdims": keep})
    return result if keep else op.keep_one_axis(result)


def _arithmetic(op_type: str, op: OpCall) -> ir.Value:
    """A numeric reduction, in Paddle's result dtype: bool and int32 are summed in int64."""
    b = op.b
    x = op.tensor("X")
    op.ignore("in_dtype")
    counts = op_type == "ReduceSum" and x.dtype in (DataType.BOOL, DataType.INT32)
    dtype = op.dtype("out_dtype", "dtype", default=DataType.INT64 if counts else dtype_of(x))
    if dtype == DataType.BOOL:
        return _logical(op_type in ("ReduceMin", "ReduceProd"), op)
    if op_type == "ReduceSum" and x.dtype == dtype == DataType.INT64:  # ONNX Runtime's sum keeps only 53 bits
        high = b.Div(x, 2**32)
        low = b.Sub(x, b.Mul(high, 2**32))
        return b.Add(b.Mul(_reduce(op, op_type, high), 2**32), _reduce(op, op_type, low))
    if op_type == "ReduceProd" and x.dtype == dtype == DataType.INT64:  # and so does its product
        return _exact_product(op, x)
    return _reduce(op, op_type, b.cast(x, dtype))


def _exact_product(op: OpCall, x: ir.Value) -> ir.Value:
    """An exact int64 product, by a loop along each reduced axis."""
    listed = op.integers("AxisTensor", "AxisTensorList", "dim", "axis", default=[])
    keep = op.flag("keep_dim", "keepdim")
    everything = op.flag("reduce_all")
    rank = len(dims_of(x))
    axes = sorted({axis_of(x, axis) for axis in listed}) if listed and rank and not everything else list(range(rank))
    for axis in axes:
        x = _multiplied(op.b, x, axis)
    return x if keep else op.keep_one_axis(op.b.Squeeze(x, axes) if axes else x)


def _multiplied(b: TypedBuilder, x: ir.Value, axis: int) -> ir.Value:
    def times(b: TypedBuilder, step: ir.Value, state: list[ir.Value]) -> tuple[None, list[ir.Value]]:
        return None, [b.Mul(state[0], b.Gather(x, b.vector([step]), axis=axis))]

    ones = b.Expand(1, b.vector([b.Shape(x, end=axis), 1, b.Shape(x, start=axis + 1)]))
    return b.loop(b.size(x, axis), None, [ones], times)[0]


def _logical(every: bool, op: OpCall) -> ir.Value:
    """`all` if `every`, else `any`. It counts elements, which also works on an empty tensor."""
    b = op.b
    op.ignore("in_dtype", "out_dtype")
    truths = b.cast(op.tensor("X"), DataType.BOOL)
    count = _reduce(op, "ReduceSum", b.cast(b.Not(truths) if every else truths, DataType.FLOAT))
    return b.Equal(count, 0.0) if every else b.Greater(count, 0.0)


def _position(op_type: str, op: OpCall) -> ir.Value:
    """`argmax` or `argmin`, along an axis or over the flattened tensor."""
    b = op.b
    x = op.tensor("X")
    axis = op.integer("axis")
    keep = op.flag("keepdims")
    if op.flag("flatten") or declared_dims(x) == ():
        (found,) = b.node(op_type, [b.Reshape(x, [-1])])
        found = b.Reshape(found, [1] * len(op.declared.dims))
    else:
        found = op.keep_one_axis(b.node(op_type, [x], {"axis": axis, "keepdims": keep})[0])
    return b.cast(found, op.dtype("dtype", default=DataType.INT64))


for _name in ("sum", "mean", "max", "min", "prod"):
    converts(f"reduce_{_name}/{_name}", "X axis")(functools.partial(_arithmetic, f"Reduce{_name.title()}"))
for _name in ("max", "min"):
    converts(f"reduce_a{_name}/a{_name}")(functools.partial(_arithmetic, f"Reduce{_name.title()}"))
converts("frobenius_norm", "X axis")(functools.partial(_arithmetic, "ReduceL2"))
converts("logsumexp")(functools.partial(_arithmetic, "ReduceLogSumExp"))
converts("reduce_all/all")(functools.partial(_logical, True))
converts("reduce_any/any")(functools.partial(_logical, False))
converts("arg_max/argmax", "X axis")(functools.partial(_position, "ArgMax"))
converts("arg_min/argmin", "X axis")(functools.partial(_position, "ArgMin"))


@converts("mean/mean_all")
def mean_of_all(op: OpCall) -> ir.Value:
    return _reduce(op, "ReduceMean", op.tensor("X"))


@converts("p_norm")
def p_norm(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    order = op.number("porder")
    op.ignore("epsilon")  # concerns the gradient
    named = {1: "ReduceSum", 2: "ReduceL2", math.inf: "ReduceMax", -math.inf: "ReduceMin"}
    if order in named:
        return _reduce(op, named[order], b.Abs(x))
    if order == 0:
        return _reduce(op, "ReduceSum", b.Abs(b.Sign(x)))
    return b.Pow(_reduce(op, "ReduceSum", b.Pow(b.Abs(x), b.like(order, x))), b.like(1 / order, x))


@converts("cumsum", "X axis")
def cumsum(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    axis = op.scalar(DataType.INT64, "axis", default=-1)
    x, restore = along_an_axis(b, b.Reshape(x, [-1]) if op.flag("flatten") else x)
    return restore(b.CumSum(x, axis, exclusive=op.flag("exclusive"), reverse=op.flag("reverse")))
