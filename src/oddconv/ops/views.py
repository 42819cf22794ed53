"""Views: the same memory under another shape, dtype or set of strides. The operand is `x`, of any dtype."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from oddconv.base.checks import Array, Ints, Shape, integers
from oddconv.ops.tensor import dtype_name


class ViewProblem(NamedTuple):
    """The validated shapes and dtypes of one view.

    `strides` and `offset` count elements, and belong to `as_strided` alone.
    """

    shape: Shape
    dtype: str
    out_shape: Shape
    out_dtype: np.dtype
    strides: Shape = ()
    offset: int = 0

    @property
    def work(self) -> int:
        return math.prod(self.out_shape)

    @property
    def spec(self) -> str:
        return self.dtype


def shape_view(x: Array, shape: Ints) -> ViewProblem:
    """Validate a `view_shape`.

    One size may be -1, which stands for whatever is left.
    """
    sizes = integers("shape", shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ValueError(
            f"shape {shape!r} must hold the {x.size} elements of x {x.shape}; one size may be -1 to infer it"
        )
    return ViewProblem(x.shape, dtype_name(x.dtype), sizes, x.dtype)


def dtype_view(x: Array, dtype: DTypeLike) -> ViewProblem:
    """Validate a `view_dtype`.

    The last axis grows or shrinks by the ratio of the item sizes.
    """
    try:
        new = None if dtype is None else np.dtype(dtype)
    except TypeError:
        new = None
    if new is None or new.itemsize == 0 or new.shape or new.hasobject or x.dtype.hasobject:
        raise TypeError(f"dtype must be a NumPy scalar type that {x.dtype} can be read as, got {dtype!r}")
    shape = x.shape
    if new.itemsize != x.itemsize:
        if not shape or shape[-1] * x.itemsize % new.itemsize:
            raise ValueError(
                f"dtype {new} needs a last axis of a multiple of {new.itemsize} bytes, but x is {x.dtype} of "
                f"shape {shape}; change its shape first"
            )
        shape = (*shape[:-1], shape[-1] * x.itemsize // new.itemsize)
    return ViewProblem(x.shape, dtype_name(x.dtype), shape, new)


def strided_view(x: Array, shape: Ints, strides: Ints, offset: int) -> ViewProblem:
    """Validate an `as_strided`.

    Every element of the view must lie within `x`.
    """
    sizes = integers("shape", shape)
    steps = integers("strides", strides)
    starts = integers("offset", offset)
    if len(sizes) != len(steps) or min(sizes, default=0) < 0:
        raise ValueError(f"shape {sizes} must be non-negative, with one of strides {steps} for each axis")
    if len(starts) != 1 or not 0 <= starts[0] <= x.size:
        raise ValueError(f"offset must be one integer from 0 to x's size, {x.size}, got {offset!r}")
    steps = tuple(step if size > 1 and 0 not in sizes else 0 for size, step in zip(sizes, steps, strict=True))
    reach = [(size - 1) * step for size, step in zip(sizes, steps, strict=True)]
    low, high = starts[0] + sum(min(r, 0) for r in reach), starts[0] + sum(max(r, 0) for r in reach)
    if 0 not in sizes and (low < 0 or high >= x.size):
        raise ValueError(
            f"shape {sizes} with strides {strides!r} and offset {offset} reaches elements {low} to {high}, past "
            f"the storage of x, which has {x.size}; use a smaller shape, strides or offset"
        )
    return ViewProblem(x.shape, dtype_name(x.dtype), sizes, x.dtype, steps, starts[0])
