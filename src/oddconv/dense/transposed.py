"""Depthwise transposed convolution."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.dense.common import backward, forward, hashable, optional
from oddconv.kernels import keys
from oddconv.ops.checks import Array, Ints, float_dtype, shape_of
from oddconv.ops.memory import is_channels_last
from oddconv.ops.transposed import TransposedProblem

_problem = functools.lru_cache(256)(TransposedProblem.of)


class TransposedGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: Array | None = None
    weight: Array | None = None
    bias: Array | None = None


def describe(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    dilation: Ints,
) -> tuple[TransposedProblem, dict[str, Any]]:
    """The validated problem and the operands of a call."""
    x, weight = np.asarray(x), np.asarray(weight)
    operands = {"x": x, "weight": weight, "bias": optional(bias)}
    problem = _problem(
        x.shape,
        weight.shape,
        shape_of(operands["bias"]),
        stride=hashable("stride", stride),
        padding=hashable("padding", padding),
        output_padding=hashable("output_padding", output_padding),
        dilation=hashable("dilation", dilation),
        dtype=float_dtype(**operands),
        channels_last=is_channels_last(x),
    )
    return problem, operands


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
    return forward(keys.TRANSPOSED, *describe(x, weight, bias, stride, padding, output_padding, dilation))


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
    problem, operands = describe(x, weight, bias, stride, padding, output_padding, dilation)
    return TransposedGrads(**backward(keys.TRANSPOSED_GRAD, problem, grad, operands, wrt))
