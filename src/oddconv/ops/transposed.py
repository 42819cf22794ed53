"""Depthwise transposed convolution in two spatial axes.

Operands: x [N, C, H, W]; weight [C, multiplier, kh, kw]; bias [C * multiplier]. `residual` has the output's shape.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from oddconv.ops.checks import Array, Ints, Shape, expect_shape, per_axis
from oddconv.ops.epilogue import finish
from oddconv.ops.window import Window


@dataclass(frozen=True)
class TransposedProblem:
    """`dtype` and `channels_last` describe the result. `relu` serves the forward pass only."""

    batch: int
    channels: int
    size: Shape
    multiplier: int
    window: Window
    output_padding: Shape
    dtype: str
    channels_last: bool = False
    relu: bool = False

    @classmethod
    def of(
        cls,
        x: Shape,
        weight: Shape,
        bias: Shape | None = None,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        dtype: str,
        channels_last: bool = False,
        relu: bool = False,
    ) -> Self:
        """Validate the operands' shapes."""
        if len(x) != 4 or 0 in x[1:]:
            raise ValueError(f"x must have a non-empty shape (N, C, H, W), got {x}")
        if len(weight) != 4 or weight[0] != x[1] or 0 in weight:
            raise ValueError(f"weight must have shape ({x[1]}, outputs per channel, kh, kw), got {weight}")
        expect_shape("bias", bias, (weight[0] * weight[1],), "one value per output channel")
        window = Window.of(2, weight[2:], stride, padding, dilation)
        extra = per_axis("output_padding", output_padding, 2, 0)
        window.transposed_size(x[2:], extra)
        return cls(x[0], x[1], x[2:], weight[1], window, extra, dtype, channels_last, relu)

    @cached_property
    def out_size(self) -> Shape:
        return self.window.transposed_size(self.size, self.output_padding)

    @cached_property
    def out_shape(self) -> Shape:
        return (self.batch, self.channels * self.multiplier, *self.out_size)

    @cached_property
    def work(self) -> int:
        """Multiply-adds of the forward pass."""
        return self.batch * self.channels * self.multiplier * math.prod(self.size) * self.window.taps


def _uncropped(p: TransposedProblem) -> tuple[Array, Array]:
    """Zeros [N, C, multiplier, *size before padding is cropped], and the view of them that is the output."""
    (top, left), (bottom, right), (height, width) = p.window.pad_begin, p.window.pad_end, p.out_size
    full = np.zeros((p.batch, p.channels, p.multiplier, top + height + bottom, left + width + right))
    return full, full[..., top : top + height, left : left + width]


def _taps(p: TransposedProblem, full: Array) -> Iterator[tuple[int, int, Array]]:
    """For each tap (i, j), the view of the uncropped output on which it lays the input."""
    (sy, sx), (dy, dx), (height, width) = p.window.stride, p.window.dilation, p.size
    for i, j in np.ndindex(p.window.kernel):
        yield i, j, full[..., i * dy :: sy, j * dx :: sx][..., :height, :width]


def forward(
    p: TransposedProblem, x: Array, weight: Array, bias: Array | None = None, residual: Array | None = None
) -> Array:
    """out[i * stride - padding + tap * dilation] += x[i] * weight[tap], channel by channel."""
    full, out = _uncropped(p)
    for i, j, cells in _taps(p, full):
        cells += x[:, :, None] * weight[:, :, i, j, None, None]
    return finish(out.reshape(p.out_shape), bias, residual, p.relu)


def backward(p: TransposedProblem, grad: Array, x: Array, weight: Array) -> dict[str, Array]:
    """The gradients of x, weight and bias."""
    full, out = _uncropped(p)
    out[...] = grad.reshape(out.shape)
    x_grad, weight_grad = np.zeros(x.shape), np.zeros(weight.shape)
    for i, j, cells in _taps(p, full):
        x_grad += (cells * weight[:, :, i, j, None, None]).sum(2)
        weight_grad[:, :, i, j] = (cells * x[:, :, None]).sum((0, 3, 4))
    return {"x": x_grad, "weight": weight_grad, "bias": grad.sum((0, 2, 3))}
