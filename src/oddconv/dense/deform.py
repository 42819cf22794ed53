"""Deformable convolution in one, two and three spatial axes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints
from oddconv.kernels.arrays import Differentiable, arrays, window
from oddconv.ops.deform import DEFORM

deformable = Differentiable(DEFORM)


class DeformGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: Array | None = None
    offset: Array | None = None
    weight: Array | None = None
    mask: Array | None = None
    bias: Array | None = None


def operands_of(
    rank: int, x: ArrayLike, offset: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None
) -> dict[str, Any]:
    operands = arrays(x=x, offset=offset, weight=weight, bias=bias, mask=mask)
    if np.ndim(operands["x"]) != rank + 2:
        raise ValueError(f"x must have shape (N, C, {', '.join('DHW'[-rank:])}), got {np.shape(operands['x'])}")
    return operands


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
    operands = operands_of(2, x, offset, weight, bias, mask)
    return deformable(operands, window(stride=stride, padding=padding, dilation=dilation))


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
    operands = operands_of(2, x, offset, weight, bias, mask)
    return DeformGrads(
        **deformable.backward(grad, operands, window(stride=stride, padding=padding, dilation=dilation), wrt)
    )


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
    operands = operands_of(1, x, offset, weight, bias, mask)
    return deformable(operands, window(stride=stride, padding=padding, dilation=dilation))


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
    operands = operands_of(1, x, offset, weight, bias, mask)
    return DeformGrads(
        **deformable.backward(grad, operands, window(stride=stride, padding=padding, dilation=dilation), wrt)
    )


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
    operands = operands_of(3, x, offset, weight, bias, mask)
    return deformable(operands, window(stride=stride, padding=padding, dilation=dilation))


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
    operands = operands_of(3, x, offset, weight, bias, mask)
    return DeformGrads(
        **deformable.backward(grad, operands, window(stride=stride, padding=padding, dilation=dilation), wrt)
    )
