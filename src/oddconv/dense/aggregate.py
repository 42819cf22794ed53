"""Weightless deformable aggregation, as in DCNv3 and DCNv4."""

from collections.abc import Iterable
from typing import NamedTuple

from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints
from oddconv.kernels.arrays import Differentiable, arrays, window
from oddconv.ops.aggregate import AGGREGATE

_aggregate = Differentiable(AGGREGATE)


class AggregateGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: Array | None = None
    offset: Array | None = None
    mask: Array | None = None


def deform_aggregate2d(
    x: ArrayLike,
    offset: ArrayLike,
    mask: ArrayLike,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Array:
    """The core of DCNv3 and DCNv4: a mask-weighted sum of bilinear samples at each window's moved points.

    Args:
        x: Images, [N, C, H, W]. The channels form G groups.
        offset: How far each point moves, in pixels, [N, G * points * 2, oH, oW]. In DCNv3's order, the points go column
            by column, each as (dx, dy).
        mask: Each sample's weight, [N, G * points, oH, oW].
        kernel_size: The window, which has kh * kw points.
        stride: The window's step: one integer, or one for each axis.
        padding: Zeros around the input: one integer, or one for each axis.
        dilation: The spacing of the kernel's taps.
        offset_scale: Stretches the window and the offsets about its centre.
        remove_center: Whether to leave out the window's central point.

    Returns:
        [N, C, oH, oW].

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3), "float32")
    >>> offset = np.zeros((1, 18, 1, 1), "float32")
    >>> mask = np.full((1, 9, 1, 1), 0.5, "float32")
    >>> oddconv.deform_aggregate2d(x, offset, mask, 3).ravel().tolist()
    [4.5, 4.5, 4.5, 4.5]
    """
    attributes = window(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    attributes.update(offset_scale=float(offset_scale), remove_center=bool(remove_center))
    return _aggregate(arrays(x=x, offset=offset, mask=mask), attributes)


def deform_aggregate2d_grad(
    grad: ArrayLike,
    x: ArrayLike,
    offset: ArrayLike,
    mask: ArrayLike,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    wrt: str | Iterable[str] | None = None,
) -> AggregateGrads:
    """The gradients of `deform_aggregate2d`'s inputs, given `grad` [N, C, oH, oW], that of its result.

    The other arguments are the forward call's, and each gradient has its input's shape. `wrt` names the inputs whose
    gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3), "float32")
    >>> offset = np.zeros((1, 18, 1, 1), "float32")
    >>> mask = np.full((1, 9, 1, 1), 0.5, "float32")
    >>> oddconv.deform_aggregate2d_grad(np.ones((1, 4, 1, 1), "float32"), x, offset, mask, 3).x[0, 0, 0].tolist()
    [0.5, 0.5, 0.5]
    """
    attributes = window(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    attributes.update(offset_scale=float(offset_scale), remove_center=bool(remove_center))
    return AggregateGrads(**_aggregate.backward(grad, arrays(x=x, offset=offset, mask=mask), attributes, wrt))
