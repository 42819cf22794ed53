"""Weightless deformable aggregation: for each point, sample the image and add.

x [N, C, H, W], offset [N, G * points * 2, oH, oW] and mask [N, G * points, oH, oW] -> out [N, C, oH, oW].
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.kernels.gpu.sampling.fallback import origins, sample, sample_grad
from oddconv.kernels.gpu.tensors import dense_image, stored_dtype, summed_dtype
from oddconv.ops.aggregate import AggregateProblem


def _points(p: AggregateProblem, offset: Tensor, mask: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each point, the centres [2, P], its shifts from them [N, G, 2, P] and its mask [N, G, 1, P]."""
    lead = (p.batch, p.offset_groups, p.points)
    pixels = math.prod(p.out_size)
    dx, dy = offset.reshape(*lead, 2, pixels).to(summed_dtype(p)).unbind(3)
    mask = mask.reshape(*lead, 1, pixels).to(dx.dtype)
    centres = origins(p.out_size, p.window.stride, p.centre().tolist(), offset.device)
    for point, (y, x) in enumerate(p.spread().tolist()):
        yield centres, torch.stack([dy[:, :, point] + y, dx[:, :, point] + x], 2) * p.offset_scale, mask[:, :, point]


def _grouped(p: AggregateProblem, image: Tensor) -> Tensor:
    return torch.unflatten(dense_image(image, False, summed_dtype(p)), 1, (p.offset_groups, -1))


def forward(p: AggregateProblem, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    image = _grouped(p, x)
    out = image.new_zeros(p.out_shape)
    for centres, shift, scale in _points(p, offset, mask):
        out += (scale * sample(image, centres, shift, p.border)).reshape(p.out_shape)
    return dense_image(out, p.channels_last, stored_dtype(p))


def backward(
    p: AggregateProblem, grad: Tensor, x: Tensor, offset: Tensor, mask: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    image = _grouped(p, x)
    grad = _grouped(p, grad).flatten(3)
    x_grad = torch.zeros_like(image).flatten(3) if "x" in wrt else None
    offset_grads = []
    mask_grads = []
    for centres, shift, scale in _points(p, offset, mask):
        offset_grads.append(sample_grad(scale * grad, image, centres, shift, p.border, x_grad).flip(2) * p.offset_scale)
        mask_grads.append((grad * sample(image, centres, shift, p.border)).sum(2))
    grads = {
        "offset": torch.stack(offset_grads, 2).reshape(offset.shape),
        "mask": torch.stack(mask_grads, 2).reshape(mask.shape),
    }
    if x_grad is not None:
        grads["x"] = dense_image(x_grad.view(x.shape), p.channels_last, stored_dtype(p))
    return {name: grads[name] for name in wrt}
