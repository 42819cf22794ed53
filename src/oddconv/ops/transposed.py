"""Depthwise transposed convolution in two spatial axes.

Operands: x [N, C, H, W]; weight [C, multiplier, kh, kw]; bias [C * multiplier].
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, expect_shape, per_axis
from oddconv.base.drawing import Draw, Sample
from oddconv.base.window import Window
from oddconv.ops.epilogue import BIAS, finish, fused, sample_epilogue
from oddconv.ops.images import ImageProblem
from oddconv.ops.operator import Operand, Operator


@dataclass(frozen=True)
class TransposedProblem(ImageProblem):
    """The validated shapes and attributes of one depthwise transposed convolution.

    `dtype` and `channels_last` describe the result. `relu` and `eps` belong to the epilogue.
    """

    batch: int
    channels: int
    size: Shape
    multiplier: int
    window: Window
    output_padding: Shape
    dtype: str
    channels_last: bool = False
    relu: bool = False
    eps: float = 0.0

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
        eps: float = 0.0,
    ) -> "TransposedProblem":
        """Validate the operands' shapes."""
        if len(x) != 4 or 0 in x[1:]:
            raise ValueError(f"x must have a non-empty shape (N, C, H, W), got {x}")
        if len(weight) != 4 or weight[0] != x[1] or 0 in weight:
            raise ValueError(f"weight must have shape ({x[1]}, outputs per channel, kh, kw), got {weight}")
        expect_shape("bias", bias, (weight[0] * weight[1],), "one value per output channel")
        window = Window.of(2, weight[2:], stride, padding, dilation)
        extra = per_axis("output_padding", output_padding, 2, 0)
        window.transposed_size(x[2:], extra)
        return cls(x[0], x[1], x[2:], weight[1], window, extra, dtype, channels_last, relu, eps)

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
    top, left = p.window.pad_begin
    bottom, right = p.window.pad_end
    height, width = p.out_size
    full = np.zeros((p.batch, p.channels, p.multiplier, top + height + bottom, left + width + right))
    return full, full[..., top : top + height, left : left + width]


def _taps(p: TransposedProblem, full: Array) -> Iterator[tuple[int, int, Array]]:
    """For each tap (i, j), the view of the uncropped output on which it lays the input."""
    sy, sx = p.window.stride
    dy, dx = p.window.dilation
    height, width = p.size
    for i, j in np.ndindex(p.window.kernel):
        yield i, j, full[..., i * dy :: sy, j * dx :: sx][..., :height, :width]


def forward(p: TransposedProblem, x: Array, weight: Array, **epilogue: Array | None) -> Array:
    """out[i * stride - padding + tap * dilation] += x[i] * weight[tap], channel by channel."""
    full, out = _uncropped(p)
    for i, j, cells in _taps(p, full):
        cells += x[:, :, None] * weight[:, :, i, j, None, None]
    return np.asarray(finish(out.reshape(p.out_shape), p.relu, p.eps, **epilogue))


def backward(p: TransposedProblem, grad: Array, x: Array, weight: Array) -> dict[str, Array]:
    """The gradients of x, weight and bias."""
    full, out = _uncropped(p)
    out[...] = grad.reshape(out.shape)
    x_grad = np.zeros(x.shape)
    weight_grad = np.zeros(weight.shape)
    for i, j, cells in _taps(p, full):
        x_grad += (cells * weight[:, :, i, j, None, None]).sum(2)
        weight_grad[:, :, i, j] = (cells * x[:, :, None]).sum((0, 3, 4))
    return {"x": x_grad, "weight": weight_grad, "bias": grad.sum((0, 2, 3))}


def _sample(draw: Draw) -> Sample:
    kernel = draw.ints(1, 6, 2)
    dilation = draw.pick((1, 1), (1, 1), (2, 3), (5, 2))
    stride = draw.pick((1, 1), (2, 2), (2, 2), (4, 4), (2, 3), (16, 1), (1, 8), (3, 9))
    size = draw.pick(draw.ints(7, 40, 2), (300, 7))
    padding = draw.ints(0, 3, 4)
    if draw.pick(False, False, False, True):
        size = draw.ints(1, 2, 2)
        padding = (0,)
    extra = tuple(int(draw.rng.integers(max(s, d))) for s, d in zip(stride, dilation, strict=True))
    channels, multiplier = draw.pick((1, 1), (3, 2), (7, 1), (16, 1), (83, 1), (9, 3))
    batch = draw.pick(0, 1, 1, 2, 2)
    out = Window.of(2, kernel, stride, padding, dilation).transposed_size(size, extra)
    operands = {"x": draw.floats(batch, channels, *size), "weight": draw.floats(channels, multiplier, *kernel)}
    epilogue, settings = sample_epilogue(draw, (batch, channels * multiplier, *out))
    settings |= {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
    return Sample(operands | epilogue, settings | {"channels_last": draw.pick(False, False, True)})


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    for (stride, side), channels_last in itertools.product(((2, 4), (1, 3)), (False, True)):
        x = draw.floats(1, width, 5, 6)
        weight = draw.floats(width, 1, side, side)
        yield Sample({"x": x, "weight": weight}, {"stride": stride, "padding": 1, "channels_last": channels_last})


TRANSPOSED = Operator(
    name="depthwise_conv2d_transpose",
    kernels="transposed",
    operands=(Operand("x"), Operand("weight"), BIAS, *fused()),
    attributes={"stride": "int[]", "padding": "int[]", "output_padding": "int[]", "dilation": "int[]"},
    describe=TransposedProblem.of,
    reference=forward,
    gradients=backward,
    sample=_sample,
    usual=_usual,
)
