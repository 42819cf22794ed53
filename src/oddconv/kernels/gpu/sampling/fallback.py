"""Reading an image between its pixels, by the rules of `ops.sampling`.

`image` is [N, G, c, *size]. A position is a whole `origin` [rank, P] plus a `shift` [N, G, rank, P]; they are
kept apart so that float32 loses none of the fraction far from the image's corner.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.ops.sampling import Border

_FAR = 2.0**40


class _Corner(NamedTuple):
    high: tuple[int, ...]  # for each axis, whether this is the further corner
    pixel: Tensor  # [N, G, c, P], flat
    inside: Tensor  # [N, G, 1, P]
    value: Tensor  # [N, G, c, P], zero outside
    factors: list[Tensor]  # for each axis [N, G, 1, P]; their product is the corner's weight


def origins(out_size: Shape, stride: Shape, start: Sequence[int], device: torch.device) -> Tensor:
    """[rank, P]: `start + o * stride` for each output, in row-major order."""
    axes = [torch.arange(a, a + n * s, s, device=device) for n, s, a in zip(out_size, stride, start, strict=True)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)


def _corners(image: Tensor, origin: Tensor, shift: Tensor, border: Border) -> Iterator[_Corner]:
    size = image.shape[3:]
    flat = image.flatten(3)
    near = (shift.abs() < _FAR).all(2, keepdim=True)  # false for NaN too
    shift = torch.where(near, shift, 0)
    whole = shift.floor()
    lows = (origin + whole.long()).split(1, 2)
    fractions = (shift - whole).split(1, 2)
    if border == "open":
        near = near & ((origin + whole.long() != -1) | (shift != whole)).all(2, keepdim=True)
    for high in itertools.product((0, 1), repeat=len(size)):
        pixel = torch.zeros_like(lows[0])
        inside = near
        for low, step, n in zip(lows, high, size, strict=True):
            tested = low if border == "edge" else low + step
            inside = inside & (tested >= 0) & (tested < n)
            pixel = pixel * n + (low + step).clamp(0, n - 1)
        pixel = pixel.expand(-1, -1, flat.shape[2], -1)
        factors = [fraction if step else 1 - fraction for fraction, step in zip(fractions, high, strict=True)]
        yield _Corner(high, pixel, inside, torch.where(inside, flat.gather(3, pixel), 0), factors)


def sample(image: Tensor, origin: Tensor, shift: Tensor, border: Border) -> Tensor:
    """[N, G, c, P]: the multilinear blend of the corners around each position."""
    blend = image.new_zeros(*image.shape[:3], shift.shape[3])
    for corner in _corners(image, origin, shift, border):
        blend += corner.value * math.prod(corner.factors)
    return blend


def sample_grad(
    grad: Tensor, image: Tensor, origin: Tensor, shift: Tensor, border: Border, image_grad: Tensor | None
) -> Tensor:
    """The gradient of `sample` for the shift. That for the image is added to `image_grad` [N, G, c, pixels]."""
    shift_grad = torch.zeros_like(shift)
    for corner in _corners(image, origin, shift, border):
        if image_grad is not None:
            image_grad.scatter_add_(3, corner.pixel, torch.where(corner.inside, grad * math.prod(corner.factors), 0))
        along = (grad * corner.value).sum(2, keepdim=True)
        for axis, step in enumerate(corner.high):
            others = math.prod(corner.factors[:axis] + corner.factors[axis + 1 :])
            shift_grad[:, :, axis : axis + 1].add_(along * others, alpha=2 * step - 1)
    return shift_grad
