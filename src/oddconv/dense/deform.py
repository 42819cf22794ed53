"""Deformable convolution in one, two and three spatial axes."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.dense.common import backward, forward, hashable, optional
from oddconv.kernels import keys
from oddconv.ops.checks import Array, Ints, float_dtype, shape_of
from oddconv.ops.deform import DeformProblem
from oddconv.ops.memory import is_channels_last

_problem = functools.lru_cache(256)(DeformProblem.of)


class DeformGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: Array | None = None
    offset: Array | None = None
    weight: Array | None = None
    mask: Array | None = None
    bias: Array | None = None


def describe(
    rank: int,
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
) -> tuple[DeformProblem, dict[str, Any]]:
    """The validated problem and the operands of a call."""
    x, offset, weight = np.asarray(x), np.asarray(offset), np.asarray(weight)
    operands = {"x": x, "offset": offset, "weight": weight, "mask": optional(mask), "bias": optional(bias)}
    if x.ndim != rank + 2:
        raise ValueError(f"x must have shape (N, C, {', '.join('DHW'[-rank:])}), got {x.shape}")
    problem = _problem(
        x.shape,
        offset.shape,
        weight.shape,
        shape_of(operands["bias"]),
        shape_of(operands["mask"]),
        stride=hashable("stride", stride),
        padding=hashable("padding", padding),
        dilation=hashable("dilation", dilation),
        dtype=float_dtype(**operands),
        channels_last=is_channels_last(x),
    )
    return problem, operands


def deform_conv2d(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
) -> Array:
    """Convolve `x` [N, C, H, W] with `weight` [M, C / groups, kh, kw], each tap moved by its offset.

    `offset` is [N, G * kh * kw * 2, oH, oW], its channels running (offset group, tap, [dy, dx]). `mask` is
    [N, G * kh * kw, oH, oW] and multiplies the samples. Samples are bilinear, and zero outside the image.
    """
    return forward(keys.DEFORM, *describe(2, x, offset, weight, bias, mask, stride, padding, dilation))


def deform_conv2d_grad(
    grad: ArrayLike,
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    wrt: str | Iterable[str] | None = None,
) -> DeformGrads:
    """The gradients of `deform_conv2d`'s inputs, given that of its result. `wrt` names those wanted."""
    problem, operands = describe(2, x, offset, weight, bias, mask, stride, padding, dilation)
    return DeformGrads(**backward(keys.DEFORM_GRAD, problem, grad, operands, wrt))


def deform_conv1d(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
) -> Array:
    """`deform_conv2d` for `x` [N, C, W], with one offset per tap."""
    return forward(keys.DEFORM, *describe(1, x, offset, weight, bias, mask, stride, padding, dilation))


def deform_conv1d_grad(
    grad: ArrayLike,
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    wrt: str | Iterable[str] | None = None,
) -> DeformGrads:
    """The gradients of `deform_conv1d`'s inputs, given that of its result. `wrt` names those wanted."""
    problem, operands = describe(1, x, offset, weight, bias, mask, stride, padding, dilation)
    return DeformGrads(**backward(keys.DEFORM_GRAD, problem, grad, operands, wrt))


def deform_conv3d(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
) -> Array:
    """`deform_conv2d` for `x` [N, C, D, H, W], with offsets (dz, dy, dx) for each tap."""
    return forward(keys.DEFORM, *describe(3, x, offset, weight, bias, mask, stride, padding, dilation))


def deform_conv3d_grad(
    grad: ArrayLike,
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    wrt: str | Iterable[str] | None = None,
) -> DeformGrads:
    """The gradients of `deform_conv3d`'s inputs, given that of its result. `wrt` names those wanted."""
    problem, operands = describe(3, x, offset, weight, bias, mask, stride, padding, dilation)
    return DeformGrads(**backward(keys.DEFORM_GRAD, problem, grad, operands, wrt))
