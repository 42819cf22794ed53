"""Weightless deformable aggregation: the core of DCNv3 and DCNv4.

Operands: x [N, C, H, W]; offset [N, G * points * 2, oH, oW]; mask [N, G * points, oH, oW]. The channels
follow DCNv3: a group's points go column by column through the kernel, and each offset is (dx, dy).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddconv.base.checks import Array, Attribute, Ints, Shape, expect_shape
from oddconv.base.drawing import Draw, Sample
from oddconv.base.window import Window
from oddconv.ops.images import ImageProblem
from oddconv.ops.operator import Operand, Operator
from oddconv.ops.sampling import Border, origins, sample, sample_grad


@dataclass(frozen=True)
class AggregateProblem(ImageProblem):
    """The validated shapes and attributes of one deformable aggregation.

    A point reads `o * stride + centre + (spread[point] + offset) * offset_scale`.
    """

    batch: int
    channels: int
    size: Shape
    offset_groups: int
    window: Window
    offset_scale: float
    remove_center: bool
    dtype: str
    channels_last: bool = False
    border: Border = "zeros"

    @classmethod
    def of(
        cls,
        x: Shape,
        offset: Shape,
        mask: Shape,
        *,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        offset_scale: float = 1.0,
        remove_center: bool = False,
        dtype: str,
        channels_last: bool = False,
        border: Border = "zeros",
    ) -> "AggregateProblem":
        """Validate the operands' shapes, and infer the group count from them."""
        if len(x) != 4 or 0 in x[1:]:
            raise ValueError(f"x must have a non-empty shape (N, C, H, W), got {x}")
        window = Window.of(2, kernel_size, stride, padding, dilation)
        if remove_center and (window.taps % 2 == 0 or window.taps == 1):
            raise ValueError(f"remove_center needs an odd kernel_size above 1, got {window.kernel}")
        if not math.isfinite(offset_scale):
            raise ValueError(f"offset_scale must be finite, got {offset_scale}")
        points = window.taps - bool(remove_center)
        out_size = window.output_size(x[2:])
        groups = max(mask[1] // points, 1) if len(mask) > 1 else 1
        expect_shape("mask", mask, (x[0], groups * points, *out_size), f"N, groups * {points} points, oH, oW")
        expect_shape("offset", offset, (x[0], groups * points * 2, *out_size), "twice the mask's channels")
        if x[1] % groups:
            raise ValueError(f"mask of shape {mask} has {groups} groups, which do not divide {x[1]} channels")
        return cls(
            batch=x[0],
            channels=x[1],
            size=x[2:],
            offset_groups=groups,
            window=window,
            offset_scale=float(offset_scale),
            remove_center=bool(remove_center),
            dtype=dtype,
            channels_last=channels_last,
            border=border,
        )

    @property
    def points(self) -> int:
        return self.window.taps - self.remove_center

    @cached_property
    def out_size(self) -> Shape:
        return self.window.output_size(self.size)

    @property
    def out_shape(self) -> Shape:
        return (self.batch, self.channels, *self.out_size)

    @property
    def work(self) -> int:
        """Multiply-adds of the forward pass."""
        return math.prod(self.out_shape) * self.points * 4

    def centre(self) -> Array:
        """[2]: the middle of the window of output (0, 0), as (y, x)."""
        return np.array([(n - 1) // 2 - pad for n, pad in zip(self.window.span, self.window.pad_begin, strict=True)])

    def spread(self) -> Array:
        """[points, 2]: each point's place relative to the centre, as (y, x)."""
        by_column = self.window.displacements().reshape(*self.window.kernel, 2).swapaxes(0, 1).reshape(-1, 2)
        return np.delete(by_column, [self.window.taps // 2] * self.remove_center, 0) - self.centre()


def _points(p: AggregateProblem, offset: Array, mask: Array) -> Iterator[tuple[Array, Array]]:
    """For each point, its positions [N, G, 2, P] and its mask [N, G, 1, P]."""
    lead = (p.batch, p.offset_groups, p.points)
    pixels = math.prod(p.out_size)
    offset = offset.reshape(*lead, 2, pixels)[:, :, :, ::-1]
    mask = mask.reshape(*lead, 1, pixels)
    centres = origins(p.out_size, p.window.stride) + p.centre()[:, None]
    for point, spread in enumerate(p.spread()):
        yield centres + (spread[:, None] + offset[:, :, point]) * p.offset_scale, mask[:, :, point]


def forward(p: AggregateProblem, x: Array, offset: Array, mask: Array) -> Array:
    """out = sum over points of mask[point] * x sampled at the point's position."""
    image = x.reshape(p.batch, p.offset_groups, p.channels // p.offset_groups, *p.size)
    out = np.zeros(p.out_shape)
    for position, scale in _points(p, offset, mask):
        out += (scale * sample(image, position, p.border)).reshape(p.out_shape)
    return out


def backward(p: AggregateProblem, grad: Array, x: Array, offset: Array, mask: Array) -> dict[str, Array]:
    """The gradients of x, offset and mask."""
    image = x.reshape(p.batch, p.offset_groups, p.channels // p.offset_groups, *p.size)
    grad = grad.reshape(*image.shape[:3], math.prod(p.out_size))
    x_grad = np.zeros(image.shape)
    offset_grads = []
    mask_grads = []
    for position, scale in _points(p, offset, mask):
        image_grad, position_grad = sample_grad(scale * grad, image, position, p.border)
        x_grad += image_grad
        offset_grads.append(position_grad[:, :, ::-1] * p.offset_scale)
        mask_grads.append((grad * sample(image, position, p.border)).sum(2))
    return {
        "x": x_grad.reshape(x.shape),
        "offset": np.stack(offset_grads, 2).reshape(offset.shape),
        "mask": np.stack(mask_grads, 2).reshape(mask.shape),
    }


def _operands(draw: Draw, image: Shape, points: int, out: Shape) -> dict[str, Array | None]:
    return {
        "x": draw.floats(*image),
        "offset": draw.floats(image[0], points * 2, *out, scale=draw.pick(0, 1, 1, 1)),
        "mask": draw.floats(image[0], points, *out),
    }


def _sample(draw: Draw) -> Sample:
    kernel, size, window = draw.window(2)
    channels, groups = draw.pick((3, 1), (6, 6), (64, 4), (70, 2))
    batch = draw.pick(0, 1, 2, 2, 3)
    taps = math.prod(kernel)
    out = Window.of(2, kernel, **window).output_size(size)
    remove_center = taps in (3, 9) and draw.pick(False, True)
    settings: dict[str, Attribute] = {
        "kernel_size": kernel,
        "offset_scale": draw.pick(1.0, 2.0, 0.75),
        "remove_center": remove_center,
        "channels_last": draw.pick(False, True),
        "border": draw.pick("zeros", "open"),
    }
    return Sample(_operands(draw, (batch, channels, *size), groups * (taps - remove_center), out), window | settings)


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    yield Sample(_operands(draw, (1, width, 5, 6), 9, (5, 6)), {"kernel_size": 3, "padding": 1})


AGGREGATE = Operator(
    name="deformable_aggregate",
    kernels="aggregate",
    operands=(Operand("x"), Operand("offset"), Operand("mask")),
    attributes={
        "kernel_size": "int[]",
        "stride": "int[]",
        "padding": "int[]",
        "dilation": "int[]",
        "offset_scale": "float",
        "remove_center": "bool",
    },
    describe=AggregateProblem.of,
    reference=forward,
    gradients=backward,
    sample=_sample,
    usual=_usual,
)
