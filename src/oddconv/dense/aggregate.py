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
    """Sum the samples of `x` [N, C, H, W] at each window's moved points, weighted by `mask`.

    `mask` is [N, G * points, oH, oW] and `offset` [N, G * points * 2, oH, oW], in DCNv3's order: the points
    go column by column, each as (dx, dy). `offset_scale` stretches the window and the offsets about its centre.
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
    """The gradients of `deform_aggregate2d`'s inputs, given that of its result. `wrt` names those wanted."""
    attributes = window(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    attributes.update(offset_scale=float(offset_scale), remove_center=bool(remove_center))
    return AggregateGrads(**_aggregate.backward(grad, arrays(x=x, offset=offset, mask=mask), attributes, wrt))
