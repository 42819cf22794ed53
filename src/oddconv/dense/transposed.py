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
    """Transposed convolution of each channel on its own: `conv_transpose2d` with `groups` equal to C.

    Args:
        x: Images, [N, C, H, W].
        weight: [C, multiplier, kh, kw].
        bias: [C * multiplier].
        stride: The upsampling factor: one integer, or one for each axis.
        padding: How much is cropped from the output's edges.
        output_padding: How much the far edges are extended before that.
        dilation: The spacing of the kernel's taps.

    Returns:
        [N, C * multiplier, oH, oW], where oH = (H - 1) * stride - 2 * padding + dilation * (kh - 1) + output_padding +
            1.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3), "float32")
    >>> weight = np.ones((4, 1, 2, 2), "float32")
    >>> oddconv.depthwise_conv_transpose2d(x, weight, stride=2).shape
    (1, 4, 6, 6)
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
    """The gradients of `depthwise_conv_transpose2d`'s inputs, given `grad` [N, C * multiplier, oH, oW].

    The other arguments are the forward call's, and each gradient has its input's shape. `wrt` names the inputs whose
    gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3), "float32")
    >>> weight = np.ones((4, 1, 2, 2), "float32")
    >>> grad = np.ones((1, 4, 6, 6), "float32")
    >>> oddconv.depthwise_conv_transpose2d_grad(grad, x, weight, stride=2).weight[0, 0].tolist()
    [[9.0, 9.0], [9.0, 9.0]]
    """
    attributes = window(stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    return TransposedGrads(**_transposed.backward(grad, arrays(x=x, weight=weight, bias=bias), attributes, wrt))
