"""Functions of one tensor, element by element, and softmax."""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import along_an_axis
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, dims_of, dtype_of

Formula = Callable[[TypedBuilder, ir.Value], ir.Value]


def _nodes(op_types: str) -> dict[str, Formula]:
    """The ops that ONNX has under the same name."""
    return {op_type.lower(): functools.partial(_node, op_type) for op_type in op_types.split()}


def _node(op_type: str, b: TypedBuilder, x: ir.Value) -> ir.Value:
    return b.node(op_type, [x])[0]


def _in_float64(formula: Formula) -> Formula:
    """Evaluate a formula in float64, since in float32 it would cancel the digits of a small input."""
    return lambda b, x: b.cast(formula(b, b.cast(x, DataType.DOUBLE)), dtype_of(x))


def _is_infinite(b: TypedBuilder, x: ir.Value) -> ir.Value:
    return b.Equal(b.Abs(x), b.like(math.inf, x))


_OF_ANY_NUMBER: dict[str, Formula] = {**_nodes("Abs Relu Sign"), "square": lambda b, x: b.Mul(x, x)}
_OF_FLOATS: dict[str, Formula] = {
    **_nodes("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Reciprocal Sigmoid Sin Sinh Sqrt Tan Tanh"),
    "isnan_v2/isnan": lambda b, x: b.IsNaN(x),
    "isinf_v2/isinf": _is_infinite,
    "isfinite_v2/isfinite": lambda b, x: b.Less(b.Abs(x), b.like(math.inf, x)),
    "expm1": _in_float64(lambda b, x: b.Sub(b.Exp(x), b.like(1, x))),
    "log1p": _in_float64(lambda b, x: b.Log(b.Add(x, b.like(1, x)))),
    "log2": lambda b, x: b.Div(b.Log(x), b.like(math.log(2), x)),
    "log10": lambda b, x: b.Div(b.Log(x), b.like(math.log(10), x)),
    "logsigmoid": lambda b, x: b.Neg(b.Softplus(b.Neg(x))),
    "rsqrt": lambda b, x: b.Reciprocal(b.Sqrt(x)),
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "softsign": lambda b, x: b.Div(x, b.Add(b.Abs(x), b.like(1, x))),
    "tanh_shrink": lambda b, x: b.Sub(x, b.Tanh(x)),
}
_ROUNDINGS: dict[str, Formula] = {
    **_nodes("Ceil Floor"),
    "trunc": lambda b, x: b.Where(b.Less(x, b.like(0, x)), b.Ceil(x), b.Floor(x)),
}


def _of_any_number(formula: Formula, op: OpCall) -> ir.Value:
    return formula(op.b, op.tensor("X"))


def _of_floats(formula: Formula, op: OpCall) -> ir.Value:
    """Apply a float function. An integer input gives float32, although the file declares an integer result."""
    return formula(op.b, op.b.floating(op.tensor("X")))


def _rounding(formula: Formula, op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return formula(op.b, x) if dtype_of(x).is_floating_point() else x


for _function, _table in ((_of_any_number, _OF_ANY_NUMBER), (_of_floats, _OF_FLOATS), (_rounding, _ROUNDINGS)):
    for _types, _formula in _table.items():
        converts(_types)(functools.partial(_function, _formula))


@converts("round")
def round_(op: OpCall) -> ir.Value:
    """`round`. Halves go away from zero up to Paddle 3.0, and to the even neighbour since."""
    b = op.b
    x = op.tensor("X")
    decimals = op.integer("decimals", default=0)
    to_even = op.since(3, 1)
    if not dtype_of(x).is_floating_point():
        return x
    if decimals == 0:
        return b.round(x, to_even)
    power = b.like(10.0 ** min(abs(decimals), 308), x)
    there, back = (b.Mul, b.Div) if decimals > 0 else (b.Div, b.Mul)
    return back(b.round(there(x, power), to_even), power)


@converts("clip", "X min max")
def clip(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return op.b.Clip(x, op.scalar(dtype_of(x), "Min", "min"), op.scalar(dtype_of(x), "Max", "max"))


@converts("brelu/hardtanh")
def hardtanh(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return op.b.Clip(x, op.scalar(dtype_of(x), "t_min"), op.scalar(dtype_of(x), "t_max"))


@converts("relu6")
def relu6(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return op.b.Clip(x, op.b.like(0, x), op.scalar(dtype_of(x), "threshold", default=6))


@converts("leaky_relu")
def leaky_relu(op: OpCall) -> ir.Value:
    return op.b.LeakyRelu(op.tensor("X"), alpha=float(op.number("negative_slope", "alpha")))


@converts("prelu", "X Alpha")
def prelu(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    slope = op.tensor("Alpha")
    per_channel = op.choice(("all", "channel", "element"), "mode") == "channel"
    channels_first = op.choice(("NCHW", "NHWC"), "data_format") == "NCHW"
    if per_channel:
        slope = op.b.reshape(slope, [-1] + [1] * (len(dims_of(x)) - 2) * channels_first)
    return op.b.PRelu(x, slope)


@converts("elu")
def elu(op: OpCall) -> ir.Value:
    return op.b.Elu(op.tensor("X"), alpha=float(op.number("alpha")))


@converts("celu")
def celu(op: OpCall) -> ir.Value:
    return op.b.Celu(op.tensor("X"), alpha=float(op.number("alpha")))


@converts("hard_shrink/hardshrink")
def hard_shrink(op: OpCall) -> ir.Value:
    """`hardshrink`: zero where |x| is under the threshold. A value exactly at it is kept since Paddle 3.1."""
    b = op.b
    x = op.tensor("X")
    kept = (b.GreaterOrEqual if op.since(3, 1) else b.Greater)(b.Abs(x), op.scalar(dtype_of(x), "threshold"))
    return b.Mul(x, b.cast(kept, dtype_of(x)))


@converts("softshrink")
def soft_shrink(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    threshold = op.scalar(dtype_of(x), "lambda", "threshold")
    return b.Sub(x, b.Clip(x, b.Neg(threshold), threshold))


@converts("thresholded_relu")
def thresholded_relu(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    return b.Where(b.Greater(x, op.scalar(dtype_of(x), "threshold")), x, op.scalar(dtype_of(x), "value", default=0))


@converts("selu")
def selu(op: OpCall) -> ir.Value:
    return op.b.Selu(op.tensor("X"), alpha=float(op.number("alpha")), gamma=float(op.number("scale")))


@converts("gelu")
def gelu(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    if op.flag("approximate"):
        cubic = b.Add(x, b.Mul(b.Mul(b.Mul(x, x), x), b.like(0.044715, x)))
        gate = b.Tanh(b.Mul(cubic, b.like(math.sqrt(2 / math.pi), x)))
    else:
        gate = b.Erf(b.Div(x, b.like(math.sqrt(2), x)))
    return b.Mul(b.Mul(x, b.Add(gate, b.like(1, x))), b.like(0.5, x))


@converts("swish")
def swish(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    beta = op.number("beta", default=1)
    return b.Mul(x, b.Sigmoid(x if beta == 1 else b.Mul(x, b.like(beta, x))))


@converts("hard_sigmoid/hardsigmoid")
def hard_sigmoid(op: OpCall) -> ir.Value:
    return op.b.HardSigmoid(op.tensor("X"), alpha=float(op.number("slope")), beta=float(op.number("offset")))


@converts("hard_swish/hardswish")
def hard_swish(op: OpCall) -> ir.Value:
    settings = op.number("offset", default=3), op.number("threshold", default=6), op.number("scale", default=6)
    if settings != (3, 6, 6):
        raise ValueError(f"offset, threshold and scale are {settings}; only (3, 6, 6) is supported")
    return op.b.HardSwish(op.tensor("X"))


def _softplus(b: TypedBuilder, x: ir.Value, threshold: float) -> ir.Value:
    """Softplus, or x itself above `threshold`. From 20 up, the two differ by less than float32 resolves."""
    return b.Softplus(x) if threshold >= 20 else b.Where(b.Greater(x, b.like(threshold, x)), x, b.Softplus(x))


@converts("softplus")
def softplus(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    beta = op.scalar(dtype_of(x), "beta", default=1)
    return b.Div(_softplus(b, b.Mul(x, beta), op.number("threshold", default=20)), beta)


@converts("mish")
def mish(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    return b.Mul(x, b.Tanh(_softplus(b, x, op.number("lambda", "threshold"))))


@converts("softmax")
def softmax(op: OpCall) -> ir.Value:
    op.ignore("data_format")  # a hint for oneDNN
    x, restore = along_an_axis(op.b, op.tensor("X"))
    return restore(op.b.Softmax(x, axis=op.integer("axis")))


@converts("log_softmax")
def log_softmax(op: OpCall) -> ir.Value:
    """`log_softmax`. As in Paddle's CPU kernel, inputs are clamped to at most 64 below the largest."""
    b = op.b
    axis = op.integer("axis")
    x, restore = along_an_axis(b, op.tensor("X"))
    shifted = b.Max(b.Sub(x, b.ReduceMax(x, [axis])), b.like(-64, x))
    return restore(b.Sub(shifted, b.Log(b.ReduceSum(b.Exp(shifted), [axis]))))


@converts("dropout", "X Seed p")
def dropout(op: OpCall) -> ir.Value:
    """`dropout` at inference: x unchanged, or times 1 - p in the mode "downgrade_in_infer"."""
    b = op.b
    x = op.tensor("X")
    op.ignore("Seed", "seed", "fix_seed")
    rate = op.number("dropout_prob", "p")
    if rate and not op.flag("is_test"):
        raise ValueError("it is in training mode; call eval() before exporting")
    mode = op.choice(("downgrade_in_infer", "upscale_in_train"), "dropout_implementation", "mode")
    return x if mode == "upscale_in_train" else b.Mul(x, b.like(1 - rate, x))
