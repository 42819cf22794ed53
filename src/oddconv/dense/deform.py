"""Deformable convolution in one, two and three spatial axes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints
from oddconv.kernels.arrays import Arrays, Differentiable, arrays, window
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
) -> Arrays:
    x = np.asarray(x)
    if x.ndim != rank + 2:
        raise ValueError(f"x must have shape (N, C, {', '.join('DHW'[-rank:])}), got {x.shape}")
    return arrays(x=x, offset=offset, weight=weight, bias=bias, mask=mask)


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
    """Deformable convolution (DCNv1 and DCNv2): each tap samples the image at a position moved by its offset.

    Samples are bilinear, and zero outside the image.

    Args:
        x: Images, [N, C, H, W].
        offset: How far each tap moves, in pixels, [N, G * kh * kw * 2, oH, oW]. Its channels run (offset group, tap,
            [dy, dx]).
        weight: [M, C / groups, kh, kw]. The groups, and the G offset groups, follow from the shapes.
        bias: [M].
        mask: A factor for each sample, as in DCNv2, [N, G * kh * kw, oH, oW].
        stride: The window's step: one integer, or one for each axis.
        padding: Zeros around the input: one integer, or one for each axis.
        dilation: The spacing of the kernel's taps.

    Returns:
        [N, M, oH, oW], sized as by an ordinary convolution.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 5, 5), "float32")
    >>> offset = np.zeros((1, 18, 3, 3), "float32")
    >>> weight = np.ones((8, 4, 3, 3), "float32")
    >>> out = oddconv.deform_conv2d(x, offset, weight)
    >>> out.shape, float(out[0, 0, 0, 0])
    ((1, 8, 3, 3), 36.0)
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
    """The gradients of `deform_conv2d`'s inputs, given `grad` [N, M, oH, oW], that of its result.

    The other arguments are the forward call's, and each gradient has its input's shape. `wrt` names the inputs whose
    gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 5, 5), "float32")
    >>> offset = np.zeros((1, 18, 3, 3), "float32")
    >>> weight = np.ones((8, 4, 3, 3), "float32")
    >>> grads = oddconv.deform_conv2d_grad(np.ones((1, 8, 3, 3), "float32"), x, offset, weight, wrt="offset")
    >>> grads.offset.shape, grads.weight
    ((1, 18, 3, 3), None)
    """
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
    """Deformable convolution along one axis. See `deform_conv2d` for the arguments' meanings.

    The input is [N, C, W], `offset` [N, G * k, oW], `weight` [M, C / groups, k] and `mask` [N, G * k, oW]. Returns [N,
    M, oW].

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 5), "float32")
    >>> offset = np.zeros((1, 3, 3), "float32")
    >>> weight = np.ones((8, 4, 3), "float32")
    >>> oddconv.deform_conv1d(x, offset, weight)[0, 0].tolist()
    [12.0, 12.0, 12.0]
    """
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
    """The gradients of `deform_conv1d`'s inputs, given `grad` [N, M, oW], that of its result.

    The other arguments are the forward call's, and each gradient has its input's shape. `wrt` names the inputs whose
    gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 5), "float32")
    >>> offset = np.zeros((1, 3, 3), "float32")
    >>> weight = np.ones((8, 4, 3), "float32")
    >>> oddconv.deform_conv1d_grad(np.ones((1, 8, 3), "float32"), x, offset, weight).weight[0, 0].tolist()
    [3.0, 3.0, 3.0]
    """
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
    """Deformable convolution of volumes. See `deform_conv2d` for the arguments' meanings.

    The input is [N, C, D, H, W], `weight` [M, C / groups, kd, kh, kw] and `mask` [N, G * taps, oD, oH, oW]. `offset` is
    [N, G * taps * 3, oD, oH, oW], with (dz, dy, dx) for each tap. Returns [N, M, oD, oH, oW].

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3, 3), "float32")
    >>> offset = np.zeros((1, 24, 2, 2, 2), "float32")
    >>> weight = np.ones((8, 4, 2, 2, 2), "float32")
    >>> oddconv.deform_conv3d(x, offset, weight).shape
    (1, 8, 2, 2, 2)
    """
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
    """The gradients of `deform_conv3d`'s inputs, given `grad` [N, M, oD, oH, oW], that of its result.

    The other arguments are the forward call's, and each gradient has its input's shape. `wrt` names the inputs whose
    gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3, 3), "float32")
    >>> offset = np.zeros((1, 24, 2, 2, 2), "float32")
    >>> weight = np.ones((8, 4, 2, 2, 2), "float32")
    >>> oddconv.deform_conv3d_grad(np.ones((1, 8, 2, 2, 2), "float32"), x, offset, weight).offset.shape
    (1, 24, 2, 2, 2)
    """
    operands = operands_of(3, x, offset, weight, bias, mask)
    return DeformGrads(
        **deformable.backward(grad, operands, window(stride=stride, padding=padding, dilation=dilation), wrt)
    )
