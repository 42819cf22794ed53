"""Deformable convolution, v1 and v2, in one to three spatial axes.

Operands: x [N, C, *size]; weight [M, C / groups, *kernel]; bias [M]; mask [N, G * taps, *out];
offset [N, G * taps * rank, *out], its channels running (offset group, tap, axis). With `split_offset`, the
offset is a view of shape [N, G * taps, rank, *out], which lets an importer describe another channel order
by strides alone.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, expect_shape
from oddconv.base.drawing import Draw, Sample
from oddconv.base.window import Window
from oddconv.ops.epilogue import BIAS, finish, fused, sample_epilogue
from oddconv.ops.images import ImageProblem
from oddconv.ops.operator import Operand, Operator
from oddconv.ops.sampling import Border, origins, sample, sample_grad


@dataclass(frozen=True)
class DeformProblem(ImageProblem):
    """The validated shapes and attributes of one deformable convolution.

    `dtype` and `channels_last` describe the result. `relu` and `eps` belong to the epilogue.
    """

    batch: int
    channels: int
    size: Shape
    out_channels: int
    groups: int
    offset_groups: int
    window: Window
    dtype: str
    channels_last: bool = False
    border: Border = "zeros"
    relu: bool = False
    eps: float = 0.0

    @classmethod
    def of(
        cls,
        x: Shape,
        offset: Shape,
        weight: Shape,
        bias: Shape | None = None,
        mask: Shape | None = None,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        dtype: str,
        channels_last: bool = False,
        border: Border = "zeros",
        relu: bool = False,
        eps: float = 0.0,
        split_offset: bool = False,
    ) -> "DeformProblem":
        """Validate the operands' shapes, and infer both group counts from them."""
        rank = len(x) - 2
        if split_offset:
            offset = (offset[0], offset[1] * offset[2], *offset[3:])
        if not 1 <= rank <= 3 or 0 in x[1:]:
            raise ValueError(f"x must have shape (N, C, *size) with 1 to 3 non-empty spatial axes, got {x}")
        if len(weight) != len(x) or 0 in weight:
            raise ValueError(f"weight must have {len(x)} non-empty axes (M, C / groups, *kernel), got {weight}")
        window = Window.of(rank, weight[2:], stride, padding, dilation)
        batch = x[0]
        channels = x[1]
        out_size = window.output_size(x[2:])
        if channels % weight[1] or weight[0] % (channels // weight[1]):
            raise ValueError(
                f"weight of shape {weight} does not fit x's {channels} channels: it must be "
                "(M, C / groups, *kernel), with groups dividing both M and C"
            )
        offset_groups = max(offset[1] // (rank * window.taps), 1) if len(offset) > 1 else 1
        points = offset_groups * window.taps
        meaning = f"offset groups * {window.taps} taps"
        expect_shape("offset", offset, (batch, points * rank, *out_size), f"N, {meaning} * {rank}, *output size")
        if channels % offset_groups:
            raise ValueError(
                f"offset of shape {offset} has {offset_groups} offset groups, which do not divide "
                f"x's {channels} channels"
            )
        expect_shape("mask", mask, (batch, points, *out_size), f"N, {meaning}, *output size")
        expect_shape("bias", bias, weight[:1], "one value per output channel")
        return cls(
            batch=batch,
            channels=channels,
            size=x[2:],
            out_channels=weight[0],
            groups=channels // weight[1],
            offset_groups=offset_groups,
            window=window,
            dtype=dtype,
            channels_last=channels_last,
            border=border,
            relu=relu,
            eps=eps,
        )

    @cached_property
    def out_size(self) -> Shape:
        return self.window.output_size(self.size)

    @cached_property
    def out_shape(self) -> Shape:
        return (self.batch, self.out_channels, *self.out_size)

    @cached_property
    def work(self) -> int:
        """Multiply-adds of the forward pass."""
        return math.prod(self.out_shape) * self.window.taps * self.channels // self.groups


def _taps(p: DeformProblem, offset: Array, mask: Array | None) -> Iterator[tuple[Array, Array]]:
    """For each tap, its positions [N, G, rank, P] and its mask [N, G, 1, P]."""
    lead = (p.batch, p.offset_groups, p.window.taps)
    pixels = math.prod(p.out_size)
    offset = offset.reshape(*lead, p.window.rank, pixels)
    mask = np.ones((*lead, 1, pixels)) if mask is None else mask.reshape(*lead, 1, pixels)
    for tap, displacement in enumerate(p.window.displacements()):
        yield (
            origins(p.out_size, p.window.stride) + displacement[:, None] + offset[:, :, tap],
            mask[:, :, tap],
        )


def _grouped(p: DeformProblem, x: Array, weight: Array) -> tuple[Array, Array]:
    """x as [N, G, C / G, *size] and the weight as [groups, M / groups, C / groups, taps]."""
    return (
        x.reshape(p.batch, p.offset_groups, p.channels // p.offset_groups, *p.size),
        weight.reshape(p.groups, p.out_channels // p.groups, -1, p.window.taps),
    )


def forward(
    p: DeformProblem,
    x: Array,
    offset: Array,
    weight: Array,
    mask: Array | None = None,
    **epilogue: Array | None,
) -> Array:
    """out = sum over taps of weight[tap] @ (mask[tap] * x sampled at the tap's position + offset[tap])."""
    image, filters = _grouped(p, x, weight)
    by_group = (p.batch, p.groups, p.channels // p.groups, math.prod(p.out_size))
    out = np.zeros(p.out_shape)
    for tap, (position, scale) in enumerate(_taps(p, offset, mask)):
        rows = scale * sample(image, position, p.border)
        out += (filters[..., tap] @ rows.reshape(by_group)).reshape(p.out_shape)
    return np.asarray(finish(out, p.relu, p.eps, **epilogue))


def backward(
    p: DeformProblem, grad: Array, x: Array, offset: Array, weight: Array, mask: Array | None = None
) -> dict[str, Array]:
    """The gradients of x, offset, weight, mask and bias."""
    image, filters = _grouped(p, x, weight)
    pixels = math.prod(p.out_size)
    grad = grad.reshape(p.batch, p.groups, p.out_channels // p.groups, pixels)
    x_grad = np.zeros(image.shape)
    weight_grad = np.zeros(filters.shape)
    offset_grads = []
    mask_grads = []
    for tap, (position, scale) in enumerate(_taps(p, offset, mask)):
        samples = sample(image, position, p.border)
        rows = (scale * samples).reshape(p.batch, p.groups, p.channels // p.groups, pixels)
        weight_grad[..., tap] = (grad @ rows.swapaxes(2, 3)).sum(0)
        rows_grad = (filters[..., tap].swapaxes(1, 2) @ grad).reshape(samples.shape)
        image_grad, position_grad = sample_grad(scale * rows_grad, image, position, p.border)
        x_grad += image_grad
        offset_grads.append(position_grad)
        mask_grads.append((rows_grad * samples).sum(2))
    return {
        "x": x_grad.reshape(x.shape),
        "offset": np.stack(offset_grads, 2).reshape(offset.shape),
        "weight": weight_grad.reshape(weight.shape),
        "mask": np.stack(mask_grads, 2).reshape(p.batch, p.offset_groups * p.window.taps, *p.out_size),
        "bias": grad.sum((0, 3)).ravel(),
    }


def sample_case(draw: Draw, rank: int = 2) -> Sample:
    kernel, size, window = draw.window(rank)
    channels, out_channels, groups, offset_groups = draw.pick(*_AWKWARD_CHANNELS)
    batch = draw.pick(0, 1, 1, 2, 3, 3)
    out = Window.of(rank, kernel, **window).output_size(size)
    points = offset_groups * math.prod(kernel)
    operands = {
        "x": draw.floats(batch, channels, *size),
        "offset": draw.floats(batch, points * rank, *out, scale=draw.pick(0, 2, 2, 2)),
        "weight": draw.floats(out_channels, channels // groups, *kernel),
        "mask": draw.maybe(draw.floats(batch, points, *out)),
    }
    epilogue, settings = sample_epilogue(draw, (batch, out_channels, *out))
    settings |= {"channels_last": draw.pick(False, True), "border": draw.pick("zeros", "zeros", "open", "edge")}
    return Sample(operands | epilogue, window | settings)


# Input channels, output channels, groups, offset groups.
_AWKWARD_CHANNELS = (
    *((3, 5, 1, 1), (14, 6, 2, 1), (12, 18, 3, 2), (32, 32, 1, 4), (70, 35, 1, 2), (150, 70, 2, 3), (4, 8, 4, 4)),
    *((1, 1, 1, 1), (6, 6, 6, 6), (38, 38, 38, 2), (80, 80, 80, 1)),
)


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    for per_group, channels_last in itertools.product((width, 1), (False, True)):
        operands: dict[str, Array | None] = {
            "x": draw.floats(1, width, 5, 6),
            "offset": draw.floats(1, 18, 5, 6),
            "weight": draw.floats(width, per_group, 3, 3),
            "mask": draw.floats(1, 9, 5, 6),
        }
        yield Sample(operands, {"padding": 1, "channels_last": channels_last})


DEFORM = Operator(
    name="deformable_conv",
    kernels="deform",
    operands=(Operand("x"), Operand("offset"), Operand("weight"), BIAS, Operand("mask", optional=True), *fused()),
    attributes={"stride": "int[]", "padding": "int[]", "dilation": "int[]"},
    describe=DeformProblem.of,
    reference=forward,
    gradients=backward,
    sample=sample_case,
    usual=_usual,
)
