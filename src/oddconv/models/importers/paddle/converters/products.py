"""Products of matrices and vectors."""

import re

import onnx_ir as ir

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, dims_of, dtype_of

_TERM = r"[a-z]*(\.\.\.[a-z]*)?"


def _swap_last_axes(b: TypedBuilder, x: ir.Value, swap: bool) -> ir.Value:
    rank = len(dims_of(x)) if swap else 0
    return x if rank < 2 else b.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


@converts("matmul_v2/matmul matmul/ bmm", "X Y")
def matmul(op: OpCall) -> ir.Value:
    x = _swap_last_axes(op.b, op.tensor("X"), op.flag("trans_x", "transpose_X", "transpose_x"))
    y = _swap_last_axes(op.b, op.tensor("Y"), op.flag("trans_y", "transpose_Y", "transpose_y"))
    if (heads := op.integer("head_number", default=1)) != 1:
        raise ValueError(f"head_number={heads} is not supported")
    product = op.keep_one_axis(op.b.MatMul(x, y))
    alpha = op.number("alpha", default=1)
    return product if alpha == 1 else op.b.Mul(product, op.b.like(alpha, x))


@converts("/linear_v2", "X Weight Bias")
def linear(op: OpCall) -> ir.Value:
    weight = _swap_last_axes(op.b, op.tensor("Weight"), op.flag("transpose_weight"))
    return op.b.Add(op.b.MatMul(op.tensor("X"), weight), op.tensor("Bias"))


@converts("mv", "X Vec")
def matrix_by_vector(op: OpCall) -> ir.Value:
    return op.b.MatMul(op.tensor("X"), op.tensor("Vec"))


@converts("dot", "X Y")
def dot(op: OpCall) -> ir.Value:
    """`dot`: the inner product of two vectors, or of two matrices row by row."""
    return op.keep_one_axis(op.b.ReduceSum(op.b.Mul(op.tensor("X"), op.tensor("Y")), [-1], keepdims=0))


@converts("addmm", "Input X Y")
def addmm(op: OpCall) -> ir.Value:
    b = op.b
    addend = op.tensor("Input")
    alpha = op.scalar(dtype_of(addend), "Alpha", "alpha")
    beta = op.scalar(dtype_of(addend), "Beta", "beta")
    return b.Add(b.Mul(b.MatMul(op.tensor("X"), op.tensor("Y")), alpha), b.Mul(addend, beta))


@converts("einsum", "Operands")
def einsum(op: OpCall) -> ir.Value:
    equation = op.attribute("equation")
    if not isinstance(equation, str) or not re.fullmatch(rf"{_TERM}(,{_TERM})*->{_TERM}", equation):
        raise ValueError(f"equation={equation!r:.60} should be like 'ij,jk->ik'")
    return op.keep_one_axis(op.b.Einsum(*op.tensors("Operands"), equation=equation))
