"""Arithmetic, comparisons and logic between tensors, casts, and matrix products."""

import functools
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import TypedBuilder, constant, dims_of, dtype_of

Binary = Callable[[TypedBuilder, ir.Value, ir.Value], ir.Value]


def _operands(op: Call) -> tuple[ir.Value, ir.Value]:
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


def _remainder(b: TypedBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """With the divisor's sign, which ONNX offers for integers only."""
    if not dtype_of(x).is_floating_point():
        return b.Mod(x, y)
    rest = b.Mod(x, y, fmod=1)
    return b.Where(b.Less(b.Mul(b.Sign(rest), y), b.like(0, x)), b.Add(rest, y), rest)


def _floor_divide(b: TypedBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    quotient = b.Div(b.Sub(x, _remainder(b, x, y)), y)
    return b.Round(quotient) if dtype_of(x).is_floating_point() else quotient


def _node(op_type: str) -> Binary:
    return lambda b, x, y: b.node(op_type, [x, y])[0]


def _logical(op_type: str) -> Binary:
    return lambda b, x, y: b.node(op_type, [b.cast(x, DataType.BOOL), b.cast(y, DataType.BOOL)])[0]


def _bitwise(op_type: str) -> Binary:
    return lambda b, x, y: b.node(op_type if x.dtype == DataType.BOOL else f"Bitwise{op_type}", [x, y])[0]


_BINARY: dict[str, Binary] = {
    "elementwise_add/add": _node("Add"),
    "elementwise_sub/subtract": _node("Sub"),
    "elementwise_mul/multiply": lambda b, x, y: b.And(x, y) if x.dtype == DataType.BOOL else b.Mul(x, y),
    "elementwise_max/maximum": _node("Max"),
    "elementwise_min/minimum": _node("Min"),
    "elementwise_pow": _node("Pow"),
    "elementwise_mod/remainder": _remainder,
    "/floor_divide": _floor_divide,
    "elementwise_floordiv/": _node("Div"),  # of integers only, and Paddle 2 rounds towards zero
    "equal": _node("Equal"),
    "not_equal": lambda b, x, y: b.Not(b.Equal(x, y)),
    "less_than": _node("Less"),
    "less_equal": _node("LessOrEqual"),
    "greater_than": _node("Greater"),
    "greater_equal": _node("GreaterOrEqual"),
    **{f"logical_{name.lower()}": _logical(name) for name in ("And", "Or", "Xor")},
    **{f"bitwise_{name.lower()}": _bitwise(name) for name in ("And", "Or", "Xor")},
}


def _binary(formula: Binary, op: Call) -> ir.Value:
    return formula(op.b, *_operands(op))


for _types, _formula in _BINARY.items():
    converts(_types, "X Y")(functools.partial(_binary, _formula))


@converts("elementwise_div/divide", "X Y")
def divide(op: Call) -> ir.Value:
    """Integers give a float where the file declares one."""
    x, y = _operands(op)
    declared = op.declared.dtype
    if declared is not None and declared.is_floating_point() and not dtype_of(x).is_floating_point():
        x, y = op.b.cast(x, declared), op.b.cast(y, declared)
    return op.b.Div(x, y)


@converts("logical_not")
def logical_not(op: Call) -> ir.Value:
    return op.b.Not(op.b.cast(op.tensor("X"), DataType.BOOL))


@converts("bitwise_not")
def bitwise_not(op: Call) -> ir.Value:
    x = op.tensor("X")
    return op.b.Not(x) if x.dtype == DataType.BOOL else op.b.BitwiseNot(x)


@converts("where", "Condition X Y")
def where(op: Call) -> ir.Value:
    return select(op.b, op.tensor("Condition"), op.tensor("X"), op.tensor("Y"))


@converts("/masked_fill", "X Mask Value")
def masked_fill(op: Call) -> ir.Value:
    x = op.tensor("X")
    return select(op.b, op.tensor("Mask"), op.b.cast(op.tensor("Value"), dtype_of(x)), x)


def select(b: TypedBuilder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    condition = b.cast(condition, DataType.BOOL)
    if x.dtype == DataType.BOOL:  # which onnxruntime's Where does not take
        return b.Or(b.And(condition, x), b.And(b.Not(condition), y))
    return b.Where(condition, x, y)


@converts("sum/add_n")
def add_all(op: Call) -> ir.Value:
    return functools.reduce(op.b.Add, op.tensors("X"))


@converts("scale", "X scale")
def scale(op: Call) -> ir.Value:
    b, x = op.b, op.tensor("X")
    steps = [("Mul", op.scalar(dtype_of(x), "ScaleTensor", "scale"), 1), ("Add", op.scalar(dtype_of(x), "bias"), 0)]
    for op_type, operand, neutral in steps if op.flag("bias_after_scale", default=True) else reversed(steps):
        if constant(operand) != neutral:
            (x,) = b.node(op_type, [x, operand])
    return x


@converts("increment /increment_")
def increment(op: Call) -> ir.Value:
    x = op.tensor("X")
    return op.b.Add(x, op.scalar(dtype_of(x), "step", "value"))


@converts("pow")
def power(op: Call) -> ir.Value:
    x = op.tensor("X")
    dtype = dtype_of(x) if dtype_of(x).is_floating_point() else DataType.DOUBLE
    return op.b.Pow(x, op.scalar(dtype, "FactorTensor", "factor", "y"))


@converts("cast")
def cast(op: Call) -> ir.Value:
    op.ignore("in_dtype")
    return op.b.cast(op.tensor("X"), op.dtype("out_dtype", "dtype"))


def _swap_last_axes(b: TypedBuilder, x: ir.Value, swap: bool) -> ir.Value:
    rank = len(dims_of(x)) if swap else 0
    return x if rank < 2 else b.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


@converts("matmul_v2/matmul matmul/ bmm", "X Y")
def matmul(op: Call) -> ir.Value:
    x = _swap_last_axes(op.b, op.tensor("X"), op.flag("trans_x", "transpose_X", "transpose_x"))
    y = _swap_last_axes(op.b, op.tensor("Y"), op.flag("trans_y", "transpose_Y", "transpose_y"))
    if (heads := op.integer("head_number", default=1)) != 1:
        raise ValueError(f"head_number={heads} is not supported")
    product, alpha = op.keep_one_axis(op.b.MatMul(x, y)), op.number("alpha", default=1)
    return product if alpha == 1 else op.b.Mul(product, op.b.like(alpha, x))


@converts("/linear_v2", "X Weight Bias")
def linear(op: Call) -> ir.Value:
    weight = _swap_last_axes(op.b, op.tensor("Weight"), op.flag("transpose_weight"))
    return op.b.Add(op.b.MatMul(op.tensor("X"), weight), op.tensor("Bias"))
