"""Multi-scale deformable attention: for each query and head, a weighted sum of samples from several images.

Operands: value [N, sum(H * W), heads, D], the levels one after another; shapes [levels, 2] as (H, W); locations
[N, Q, heads, levels, points, 2] as (x, y) in 0..1; weights [N, Q, heads, levels, points]. The result is
[N, Q, heads * D]. A location reads the pixel position (x * W - 0.5, y * H - 0.5), by the rules of `ops.sampling`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oddconv.base.checks import Array, Shape, expect_shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.images import VAST
from oddconv.ops.operator import Operand, Operator, Role
from oddconv.ops.sampling import sample, sample_grad


@dataclass(frozen=True)
class AttentionProblem:
    """The validated shapes of one deformable attention."""

    batch: int
    pixels: int  # of all levels
    queries: int
    heads: int
    channels: int  # in a head
    levels: int
    points: int
    dtype: str

    @classmethod
    def of(
        cls, value: Shape, shapes: Shape, locations: Shape, weights: Shape, *, dtype: str, channels_last: bool = False
    ) -> "AttentionProblem":
        """Validate the operands' shapes. The result is contiguous, whatever the memory order of `value`."""
        if len(value) != 4 or 0 in value[1:]:
            raise ValueError(f"value must have a non-empty shape (N, pixels of all levels, heads, D), got {value}")
        if len(shapes) != 2 or shapes[1] != 2 or shapes[0] == 0:
            raise ValueError(f"shapes must have a row (H, W) for each level, got shape {shapes}")
        if len(locations) != 6 or locations[4] == 0:
            raise ValueError(f"locations must have shape (N, Q, heads, levels, points, 2), got {locations}")
        batch, pixels, heads, channels = value
        queries = locations[1]
        points = locations[4]
        samples = (batch, queries, heads, shapes[0], points)
        expect_shape("locations", locations, (*samples, 2), "N, Q, heads, levels, points, 2")
        expect_shape("weights", weights, samples, "N, Q, heads, levels, points")
        if isinstance(pixels, int) and pixels >= VAST:
            raise ValueError(f"value must have fewer than 2**30 pixels, got {pixels}")
        return cls(batch, pixels, queries, heads, channels, shapes[0], points, dtype)

    @property
    def out_shape(self) -> Shape:
        return self.batch, self.queries, self.heads * self.channels

    @property
    def work(self) -> int:
        """Multiply-adds of the forward pass."""
        return math.prod(self.out_shape) * self.levels * self.points * 4

    @property
    def spec(self) -> "AttentionProblem":
        return replace(self, batch=0, pixels=0, queries=0)


def level_table(shapes: Sequence[Sequence[int]], pixels: int) -> list[tuple[int, int, int]]:
    """Check the levels' sizes against the values, and give each one's height, width and first pixel."""
    table = []
    start = 0
    for height, width in shapes:
        table.append((height, width, start))
        start += height * width
    if start != pixels or min(map(min, shapes), default=0) < 1:
        raise ValueError(
            f"shapes {[tuple(shape) for shape in shapes]} must be positive sizes (H, W) with as many pixels as value, "
            f"which has {pixels}; they have {start}"
        )
    return table


def _levels(
    p: AttentionProblem, value: Array, shapes: Array, locations: Array, weights: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """For each level: its image [N, heads, D, H, W], positions [N, heads, 2, Q * points] and weights likewise."""
    lead = (p.batch, p.heads)
    count = p.queries * p.points
    for level, (height, width, start) in enumerate(level_table(shapes.tolist(), p.pixels)):
        image = value[:, start : start + height * width].transpose(0, 2, 3, 1).reshape(*lead, p.channels, height, width)
        position = (locations[:, :, :, level, :, ::-1] * (height, width) - 0.5).transpose(0, 2, 4, 1, 3)
        yield image, position.reshape(*lead, 2, count), weights[:, :, :, level].swapaxes(1, 2).reshape(*lead, 1, count)


def forward(p: AttentionProblem, value: Array, shapes: Array, locations: Array, weights: Array) -> Array:
    out = np.zeros((p.batch, p.heads, p.channels, p.queries))
    for image, position, scale in _levels(p, value, shapes, locations, weights):
        out += (scale * sample(image, position, "zeros")).reshape(*out.shape, p.points).sum(4)
    return out.transpose(0, 3, 1, 2).reshape(p.out_shape)


def backward(
    p: AttentionProblem, grad: Array, value: Array, shapes: Array, locations: Array, weights: Array
) -> dict[str, Array]:
    grad = grad.reshape(p.batch, p.queries, p.heads, p.channels).transpose(0, 2, 3, 1).repeat(p.points, 3)
    images = []
    slopes = []
    samples = []
    lead = (p.batch, p.heads)
    for image, position, scale in _levels(p, value, shapes, locations, weights):
        image_grad, position_grad = sample_grad(scale * grad, image, position, "zeros")
        images.append(image_grad.reshape(*lead, p.channels, math.prod(image.shape[3:])).transpose(0, 3, 1, 2))
        by_axis = position_grad.reshape(*lead, 2, p.queries, p.points).transpose(0, 3, 1, 4, 2)
        slopes.append((by_axis * image.shape[3:])[..., ::-1])
        met = (grad * sample(image, position, "zeros")).sum(2)
        samples.append(met.reshape(*lead, p.queries, p.points).swapaxes(1, 2))
    return {"value": np.concatenate(images, 1), "locations": np.stack(slopes, 3), "weights": np.stack(samples, 3)}


def _operands(draw: Draw, shapes: Array, queries: Shape, heads: int, channels: int, points: int) -> Sample:
    """Locations are multiples of 1/64, so that their positions are exact and often whole."""
    samples = (*queries, heads, len(shapes), points)
    locations = (draw.rng.integers(-16, 81, (*samples, 2)) / 64).astype(draw.dtype)
    locations.reshape(-1)[5::41] = draw.pick(0.5, np.nan, np.inf, -6e4)
    operands = {
        "value": draw.floats(queries[0], int(shapes.prod(1).sum()), heads, channels),
        "shapes": draw.arranged(shapes),
        "locations": draw.arranged(locations),
        "weights": draw.floats(*samples),
    }
    return Sample(dict(operands), {})


def _sample(draw: Draw) -> Sample:
    shapes = draw.rng.integers(1, 10, (draw.pick(1, 2, 4), 2)).astype(draw.pick("int32", "int64"))
    heads, channels = draw.pick((1, 1), (2, 3), (8, 32), (3, 24), (1, 70))
    return _operands(draw, shapes, (draw.pick(0, 1, 2, 2), draw.pick(0, 1, 7, 90)), heads, channels, draw.pick(1, 3, 4))


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    yield _operands(draw, np.array([(5, 6), (3, 3)]), (1, 9), 2, width, 4)


ATTENTION = Operator(
    name="deformable_attention",
    kernels="attention",
    operands=(Operand("value"), Operand("shapes", Role.INDEX), Operand("locations"), Operand("weights")),
    attributes={},
    describe=AttentionProblem.of,
    reference=forward,
    gradients=backward,
    sample=_sample,
    usual=_usual,
)
