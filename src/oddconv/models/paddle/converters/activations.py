"""Functions of one tensor, element by element, and softmax."""

import math
from collections.abc import Callable

import onnx_ir as ir

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import TypedBuilder, dims_of, dtype_of

_SAME_IN_ONNX = {
    **{name.lower(): name for name in ("Abs", "Acos", "Asin", "Atan", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor")},
    **{name.lower(): name for name in ("Log", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin", "Sinh", "Softsign")},
    **{name.lower(): name for name in ("Sqrt", "Tan", "Tanh")},
    "isnan_v2/isnan": "IsNaN",
    "isinf_v2/isinf": "IsInf",
}
_FORMULAS: dict[str, Callable[[TypedBuilder, ir.Value], ir.Value]] = {
    "isfinite_v2/isfinite": lambda b, x: b.Not(b.Or(b.IsNaN(x), b.IsInf(x))),
    "log2": lambda b, x: b.Div(b.Log(x), b.like(math.log(2), x)),
    "log10": lambda b, x: b.Div(b.Log(x), b.like(math.log(10), x)),
    "rsqrt": lambda b, x: b.Reciprocal(b.Sqrt(x)),
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "square": lambda b, x: b.Mul(x, x),
}


def _register(types: str, formula: Callable[[TypedBuilder, ir.Value], ir.Value]) -> None:
    converts(types)(lambda op: formula(op.b, op.tensor("X")))


def _register_same(types: str, op_type: str) -> None:
    _register(types, lambda b, x: b.node(op_type, [x])[0])


for _types, _op_type in _SAME_IN_ONNX.items():
    _register_same(_types, _op_type)
for _types, _formula in _FORMULAS.items():
    _register(_types, _formula)


@converts("round")
def round_(op: Call) -> ir.Value:
    """Paddle 2 rounds halves away from zero, and Paddle 3.3 to even."""
    b, x = op.b, op.tensor("X")
    if (decimals := op.integer("decimals", default=0)) != 0:
        raise ValueError(f"decimals={decimals} is not supported")
    if not dtype_of(x).is_floating_point():
        return x
    even = b.Round(x)
    if not op.legacy:
        return even
    half = b.like(0.5, x)
    return b.Where(b.Equal(b.Abs(b.Sub(x, even)), half), b.Add(x, b.Mul(b.Sign(x), half)), even)


@converts("clip", "X min max")
def clip(op: Call) -> ir.Value:
    x = op.tensor("X")
    return op.b.Clip(x, op.scalar(dtype_of(x), "Min", "min"), op.scalar(dtype_of(x), "Max", "max"))


@converts("brelu/hardtanh")
def hardtanh(op: Call) -> ir.Value:
    x = op.tensor("X")
    return op.b.Clip(x, op.scalar(dtype_of(x), "t_min"), op.scalar(dtype_of(x), "t_max"))


@converts("relu6")
def relu6(op: Call) -> ir.Value:
    x = op.tensor("X")
    return op.b.Clip(x, op.b.like(0, x), op.scalar(dtype_of(x), "threshold", default=6))


@converts("leaky_relu")
def leaky_relu(op: Call) -> ir.Value:
    return op.b.LeakyRelu(op.tensor("X"), alpha=float(op.number("negative_slope", "alpha")))


@converts("prelu", "X Alpha")
def prelu(op: Call) -> ir.Value:
    x, slope = op.tensor("X"), op.tensor("Alpha")
    per_channel = op.choice(("all", "channel", "element"), "mode") == "channel"
    channels_first = op.choice(("NCHW", "NHWC"), "data_format") == "NCHW"
    if per_channel:
        slope = op.b.reshape(slope, [-1] + [1] * (len(dims_of(x)) - 2) * channels_first)
    return op.b.PRelu(x, slope)


@converts("elu")
def elu(op: Call) -> ir.Value:
    return op.b.Elu(op.tensor("X"), alpha=float(op.number("alpha")))


@converts("selu")
def selu(op: Call) -> ir.Value:
    return op.b.Selu(op.tensor("X"), alpha=float(op.number("alpha")), gamma=float(op.number("scale")))


@converts("gelu")
def gelu(op: Call) -> ir.Value:
    b, x = op.b, op.tensor("X")
    if op.flag("approximate"):
        cubic = b.Add(x, b.Mul(b.Mul(b.Mul(x, x), x), b.like(0.044715, x)))
        gate = b.Tanh(b.Mul(cubic, b.like(math.sqrt(2 / math.pi), x)))
    else:
        gate = b.Erf(b.Div(x, b.like(math.sqrt(2), x)))
    return b.Mul(b.Mul(x, b.Add(gate, b.like(1, x))), b.like(0.5, x))


@converts("swish")
def swish(op: Call) -> ir.Value:
    b, x, beta = op.b, op.tensor("X"), op.number("beta", default=1)
    return b.Mul(x, b.Sigmoid(x if beta == 1 else b.Mul(x, b.like(beta, x))))


@converts("hard_sigmoid/hardsigmoid")
def hard_sigmoid(op: Call) -> ir.Value:
    return op.b.HardSigmoid(op.tensor("X"), alpha=float(op.number("slope")), beta=float(op.number("offset")))


@converts("hard_swish/hardswish")
def hard_swish(op: Call) -> ir.Value:
    settings = op.number("offset", default=3), op.number("threshold", default=6), op.number("scale", default=6)
    if settings != (3, 6, 6):
        raise ValueError(f"offset, threshold and scale are {settings}; only (3, 6, 6) is supported")
    return op.b.HardSwish(op.tensor("X"))


def _softplus(b: TypedBuilder, x: ir.Value, threshold: float) -> ir.Value:
    """x itself above the threshold. From 20 up, the two differ by less than float32 resolves."""
    return b.Softplus(x) if threshold >= 20 else b.Where(b.Greater(x, b.like(threshold, x)), x, b.Softplus(x))


@converts("softplus")
def softplus(op: Call) -> ir.Value:
    b, x = op.b, op.tensor("X")
    beta = op.scalar(dtype_of(x), "beta", default=1)
    return b.Div(_softplus(b, b.Mul(x, beta), op.number("threshold", default=20)), beta)


@converts("mish")
def mish(op: Call) -> ir.Value:
    b, x = op.b, op.tensor("X")
    return b.Mul(x, b.Tanh(_softplus(b, x, op.number("lambda", "threshold"))))


@converts("softmax")
def softmax(op: Call) -> ir.Value:
    op.ignore("data_format")  # a hint for oneDNN
    return op.b.Softmax(op.tensor("X"), axis=op.integer("axis"))


@converts("log_softmax")
def log_softmax(op: Call) -> ir.Value:
    return op.b.LogSoftmax(op.tensor("X"), axis=op.integer("axis"))


@converts("dropout", "X Seed p")
def dropout(op: Call) -> ir.Value:
    b, x = op.b, op.tensor("X")
    op.ignore("Seed", "seed", "fix_seed")
    rate = op.number("dropout_prob", "p")
    if rate and not op.flag("is_test"):
        raise ValueError("it is in training mode; call eval() before exporting")
    mode = op.choice(("downgrade_in_infer", "upscale_in_train"), "dropout_implementation", "mode")
    return x if mode == "upscale_in_train" else b.Mul(x, b.like(1 - rate, x))
