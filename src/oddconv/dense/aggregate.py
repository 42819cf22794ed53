"""Weightless deformable aggregation, as in DCNv3 and DCNv4."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.dense.common import backward, forward
from oddconv.kernels import keys
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.checks import Array, Ints, float_dtype
from oddconv.ops.memory import is_channels_last


class AggregateGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: Array | None = None
    offset: Array | None = None
    mask: Array | None = None


def _describe(
    x: ArrayLike, offset: ArrayLike, mask: ArrayLike, kernel_size: Ints, **attrs: Any
) -> tuple[AggregateProblem, dict[str, Any]]:
    x, offset, mask = np.asarray(x), np.asarray(offset), np.asarray(mask)
    operands = {"x": x, "offset": offset, "mask": mask}
    attrs.update(dtype=float_dtype(**operands), channels_last=is_channels_last(x))
    return AggregateProblem.of(x.shape, offset.shape, mask.shape, kernel_size=kernel_size, **attrs), operands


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
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    problem, operands = _describe(
        x, offset, mask, kernel_size, offset_scale=offset_scale, remove_center=remove_center, **window
    )
    return forward(keys.AGGREGATE, problem, operands)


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
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    problem, operands = _describe(
        x, offset, mask, kernel_size, offset_scale=offset_scale, remove_center=remove_center, **window
    )
    return AggregateGrads(**backward(keys.AGGREGATE_GRAD, problem, grad, operands, wrt))
