"""Small subgraphs of standard ONNX that the lowerings share. Sizes are read at run time, so any shape works."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models.onnx_tools.builder import Builder

INT32 = int(ir.DataType.INT32)
INT64 = int(ir.DataType.INT64)
FLOAT = int(ir.DataType.FLOAT)


def lengths(b: Builder, value: ir.Value, rank: int) -> list[ir.Value]:
    """Each axis's length, as a tensor of one element."""
    return entries(b, b.Shape(value), rank)


def entries(b: Builder, vector: ir.Value, count: int) -> list[ir.Value]:
    """The first `count` entries of a vector, each as a tensor of one element."""
    return [b.Gather(vector, [index]) for index in range(count)]


def vector(b: Builder, parts: Sequence[ir.Value | int]) -> ir.Value:
    """Join numbers and tensors of one element into a vector."""
    return b.Concat(*(part if isinstance(part, ir.Value) else [part] for part in parts), axis=0)


def reshape(b: Builder, value: ir.Value, *shape: ir.Value | int) -> ir.Value:
    """Reshape to these lengths. No axis is left to be inferred, since that fails on an empty tensor."""
    return b.Reshape(value, vector(b, shape), allowzero=1)


def product(b: Builder, factors: Sequence[ir.Value]) -> ir.Value:
    return factors[0] if len(factors) == 1 else b.Mul(product(b, factors[:-1]), factors[-1])


def every(b: Builder, conditions: Sequence[ir.Value]) -> ir.Value:
    """The logical AND of the conditions."""
    return conditions[0] if len(conditions) == 1 else b.And(every(b, conditions[:-1]), conditions[-1])


def within(b: Builder, value: ir.Value, low: ir.Value | int, end: ir.Value) -> ir.Value:
    """low <= value < end, which is false for NaN."""
    return b.And(b.GreaterOrEqual(value, low), b.Less(value, end))


def arange(b: Builder, length: ir.Value) -> ir.Value:
    return b.Range(0, b.Squeeze(length), 1)


def row_major(b: Builder, indices: Sequence[ir.Value], sizes: Sequence[ir.Value]) -> ir.Value:
    """The row-major flat index of a cell, from its index on each axis. `sizes` leaves out the first axis."""
    number = indices[0]
    for index, size in zip(indices[1:], sizes, strict=True):
        number = b.Add(b.Mul(number, size), index)
    return number


def number_or_missing(b: Builder, number: ir.Value, conditions: Sequence[ir.Value]) -> ir.Value:
    """A cell's flat index where all `conditions` hold, and -1 elsewhere. `guards` says why this avoids `Where`."""
    return b.Sub(b.Mul(b.Add(number, 1), b.Cast(every(b, conditions), to=INT64)), 1)


def take_rows(b: Builder, rows: ir.Value, indices: ir.Value, missing: ir.Value | None = None) -> ir.Value:
    """rows[indices], where -1 takes a row of `missing`, or of zeros."""
    return b.Gather(b.Pad(rows, [0, 0, 1, 0], missing), indices)


def widened(b: Builder, given: dict[str, ir.Value], main: str, *names: str) -> dict[str, ir.Value]:
    """The inputs, with `main` and `names` cast to the accumulation dtype: float64 if `main` is, else float32."""
    dtype = given[main].dtype
    to = int(ir.DataType.DOUBLE) if dtype == ir.DataType.DOUBLE else FLOAT
    result = {name: b.Cast(value, to=to) if name in (main, *names) else value for name, value in given.items()}
    for name in result.keys() & {main, *names}:
        result[name].dtype = ir.DataType(to)
    return result


def finish(b: Builder, y: ir.Value, wide: dict[str, ir.Value], like: ir.Value, relu: int = 0) -> ir.Value:
    """Apply the epilogue: add the residual if `wide` has one, ReLU if asked, and cast to the dtype of `like`."""
    if "residual" in wide:
        y = b.Add(y, wide["residual"])
    if relu:
        y = b.Relu(y)
    return b.CastLike(y, like) if like.dtype is None else b.Cast(y, to=int(like.dtype))


def as_computed(values: Array) -> Array:
    """For a step: float16 as float32, which is how the native library gets it too."""
    return values.astype(np.float32) if values.dtype == np.float16 else values


def rounded(values: Array, dtype: np.dtype) -> Array:
    """For a step: a result in the dtype of its input. What overflows becomes infinite."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def along(values: Array, axis: int, rank: int) -> Array:
    """Reshape a vector to `rank` axes, all of length 1 except `axis`, for broadcasting."""
    return np.reshape(values, [-1 if each == axis else 1 for each in range(rank)])
