"""Arithmetic, comparisons and logic between tensors, and casts."""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, constant, dims_of, dtype_of

Binary = Callable[[TypedBuilder, ir.Value, ir.Value], ir.Value]


def _operands(op: OpCall) -> tuple[ir.Value, ir.Value]:
    """X and Y in one dtype, broadcasting as in NumPy. A legacy `axis` says where the one with fewer axes starts."""
    pair = [op.tensor("X"), op.tensor("Y")]
    if (axis := op.integer("axis", default=-1, least=-1)) != -1:
        ranks = [len(dims_of(value)) for value in pair]
        if (missing := max(ranks) - min(ranks) - axis) > 0:
            short = ranks.index(min(ranks))
            dims = [*dims_of(pair[short]), *[1] * missing]
            known = constant(pair[short]) is not None and 0 not in dims
            trailing = list(range(-missing, 0))
            pair[short] = op.b.reshape(pair[short], dims) if known else op.b.Unsqueeze(pair[short], trailing)
    dtype = max(map(dtype_of, pair), key=lambda dtype: (dtype.is_floating_point(), dtype.itemsize, dtype.is_integer()))
    return op.b.cast(pair[0], dtype), op.b.cast(pair[1], dtype)


def _truncated_remainder(b: TypedBuilder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """C's `fmod` of floats, which has the dividend's sign, and whether that sign is opposite to the divisor's."""
    rest = b.Mod(x, y, fmod=1)
    return rest, b.Less(b.Mul(b.Sign(rest), y), b.like(0, x))


def _remainder(b: TypedBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The remainder with the divisor's sign, as in Python. ONNX has that for integers only."""
    if not dtype_of(x).is_floating_point():
        return b.Mod(x, y)
    rest, against = _truncated_remainder(b, x, y)
    return b.Where(against, b.Add(rest, y), rest)


def floor_divide(b: TypedBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Floor division as in Python, so 1 // 0.1 is 9. A float divided by zero gives an infinity."""
    if not dtype_of(x).is_floating_point():
        rest = b.Sub(x, b.Mul(quotient := b.Div(x, y), y))
        return b.Sub(quotient, b.cast(b.Not(b.Equal(rest, b.Mod(x, y))), dtype_of(x)))
    rest, against = _truncated_remainder(b, x, y)
    quotient = b.Sub(b.Round(b.Div(b.Sub(x, rest), y)), b.cast(against, dtype_of(x)))
    return b.Where(b.Equal(y, b.like(0, y)), b.Div(x, y), quotient)


def _power(b: TypedBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """x to the power y. An integer 0 to a negative power is 0."""
    if dtype_of(x).is_floating_point():
        return b.Pow(x, y)
    pole = b.And(b.Equal(x, b.like(0, x)), b.Less(y, b.like(0, y)))
    return b.Pow(x, b.Where(pole, b.like(1, y), y))


def _ignoring_nan(op_type: str) -> Binary:
    def extreme(b: TypedBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        if dtype_of(x).is_floating_point():
            x, y = b.Where(b.IsNaN(x), y, x), b.Where(b.IsNaN(y), x, y)
        return b.node(op_type, [x, y])[0]

    return extreme


def _node(op_type: str) -> Binary:
    return lambda b, x, y: b.node(op_type, [x, y])[0]


def _logical(op_type: str) -> Binary:
    return lambda b, x, y: b.node(op_type, [b.cast(x, DataType.BOOL), b.cast(y, DataType.BOOL)])[0]


def _bitwise(op_type: str) -> Binary:
    return lambda b, x, y: b.node(op_type if x.dtype == DataType.BOOL else f"Bitwise{op_type}", [x, y])[0]


_BINARY: dict[str, Binary] = {
    "elementwise_add/add": _node("Add"),
    "elementwise_sub/subtract": _node("Sub"),
    "elementwise_mul/multiply": _node("Mul"),
    "elementwise_max/maximum": _node("Max"),
    "elementwise_min/minimum": _node("Min"),
    "elementwise_fmax/fmax": _ignoring_nan("Max"),
    "elementwise_fmin/fmin": _ignoring_nan("Min"),
    "elementwise_pow": _power,
    "elementwise_mod/remainder": _remainder,
    "elementwise_floordiv/floor_divide": floor_divide,
    "less_than": _node("Less"),
    "less_equal": _node("LessOrEqual"),
    "greater_than": _node("Greater"),
    "greater_equal": _node("GreaterOrEqual"),
    **{f"logical_{name.lower()}": _logical(name) for name in ("And", "Or", "Xor")},
    **{f"bitwise_{name.lower()}": _bitwise(name) for name in ("And", "Or", "Xor")},
}


def _binary(formula: Binary, op: OpCall) -> ir.Value:
    return formula(op.b, *_operands(op))


for _types, _formula in _BINARY.items():
    converts(_types, "X Y")(functools.partial(_binary, _formula))


@converts("equal", "X Y")
def equal(op: OpCall) -> ir.Value:
    """`equal`. Paddle counts floats as equal within 1e-8 up to 3.0, and within 1e-15 since."""
    b = op.b
    x, y = _operands(op)
    if x.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return b.Equal(x, y)
    return b.Or(b.Equal(x, y), b.Less(b.Abs(b.Sub(x, y)), b.like(1e-15 if op.since(3, 1) else 1e-8, x)))


@converts("not_equal", "X Y")
def not_equal(op: OpCall) -> ir.Value:
    return op.b.Not(equal(op))


@converts("atan2", "X1 X2")
def atan2(op: OpCall) -> ir.Value:
    """`atan2`, which ONNX lacks. The sign of a zero counts, and integers give float64."""
    b = op.b
    dtype = dtype_of(op.tensor("X1"))
    rise, run = (b.cast(op.tensor(slot), DataType.FLOAT) for slot in ("X1", "X2"))
    if dtype == DataType.DOUBLE:
        raise ValueError("float64 is not supported")
    downwards, backwards = (b.Less(b.Add(value, b.Reciprocal(value)), 0.0) for value in (rise, run))
    slope = b.Div(b.Abs(rise), b.Abs(run))
    angle = b.Atan(b.Where(b.Equal(b.Abs(rise), b.Abs(run)), b.Sign(b.Abs(rise)), slope))  # 0/0 and inf/inf too
    angle = b.Where(backwards, b.Sub(math.pi, angle), angle)
    return b.cast(b.Where(downwards, b.Neg(angle), angle), dtype if dtype.is_floating_point() else DataType.DOUBLE)


@converts("elementwise_div/divide", "X Y")
def divide(op: OpCall) -> ir.Value:
    """`divide`. Integers are divided as floats if the file declares a float result."""
    x, y = _operands(op)
    declared = op.declared.dtype
    if declared is not None and declared.is_floating_point() and not dtype_of(x).is_floating_point():
        x = op.b.cast(x, declared)
        y = op.b.cast(y, declared)
    return op.b.Div(x, y)


@converts("logical_not")
def logical_not(op: OpCall) -> ir.Value:
    return op.b.Not(op.b.cast(op.tensor("X"), DataType.BOOL))


@converts("bitwise_not")
def bitwise_not(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return op.b.Not(x) if x.dtype == DataType.BOOL else op.b.BitwiseNot(x)


@converts("where", "Condition X Y")
def where(op: OpCall) -> ir.Value:
    return op.b.Where(op.b.cast(op.tensor("Condition"), DataType.BOOL), op.tensor("X"), op.tensor("Y"))


@converts("/masked_fill", "X Mask Value")
def masked_fill(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    return b.Where(b.cast(op.tensor("Mask"), DataType.BOOL), b.cast(op.tensor("Value"), dtype_of(x)), x)


@converts("sum/add_n")
def add_all(op: OpCall) -> ir.Value:
    return functools.reduce(op.b.Add, op.tensors("X"))


@converts("scale", "X scale")
def scale(op: OpCall) -> ir.Value:
    """`scale`: x * scale + bias, or (x + bias) * scale without `bias_after_scale`."""
    b = op.b
    x = op.tensor("X")
    steps = [("Mul", op.scalar(dtype_of(x), "ScaleTensor", "scale"), 1), ("Add", op.scalar(dtype_of(x), "bias"), 0)]
    for op_type, operand, neutral in steps if op.flag("bias_after_scale", default=True) else reversed(steps):
        if constant(operand) != neutral:
            (x,) = b.node(op_type, [x, operand])
    return x


@converts("increment /increment_")
def increment(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    return op.b.Add(x, op.scalar(dtype_of(x), "step", "value"))


@converts("pow")
def power(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    dtype = dtype_of(x) if dtype_of(x).is_floating_point() else DataType.DOUBLE
    return _power(op.b, x, op.scalar(dtype, "FactorTensor", "factor", "y"))


@converts("cast")
def cast(op: OpCall) -> ir.Value:
    op.ignore("in_dtype")
    return op.b.cast(op.tensor("X"), op.dtype("out_dtype", "dtype"))
