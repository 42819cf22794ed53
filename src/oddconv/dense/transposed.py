"""Depthwise transposed convolution."""

from collections.abc import Iterable
from typing import NamedTuple

from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints
from oddconv.kernels.arrays import Differentiable, arrays, window
from oddconv.ops.transposed import TRANSPOSED

_transposed = Differentiable(TRANSPOSED)


class TransposedGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: Array | None = None
    weight: Array | None = None
    bias: Array | None = None


def depthwise_conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
) -> Array:
    """Transposed convolution of each channel of `x` [N, C, H, W] with `weight` [C, multiplier, kh, kw].

    `output_padding` extends the far edges, and then `padding` crops.
    """
    attributes = window(stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    return _transposed(arrays(x=x, weight=weight, bias=bias), attributes)


def depthwise_conv_transpose2d_grad(
    grad: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    wrt: str | Iterable[str] | None = None,
) -> TransposedGrads:
    """The gradients of `depthwise_conv_transpose2d`'s inputs. `wrt` names those wanted."""
    attributes = window(stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    return TransposedGrads(**_transposed.backward(grad, arrays(x=x, weight=weight, bias=bias), attributes, wrt))
