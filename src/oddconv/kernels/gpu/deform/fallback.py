"""Deformable convolution: for each tap, sample the image and multiply.

x [N, C, *size], offset [N, G * taps * rank, *out] and mask [N, G * taps, *out] -> one tap's samples [N, C, pixels],
times that tap of weight [M, C / groups, *kernel] -> out [N, M, *out].
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.kernels.gpu.sampling.fallback import origins, sample, sample_grad
from oddconv.kernels.gpu.tensors import dense_image, finished, stored_dtype, summed_dtype
from oddconv.ops.deform import DeformProblem


def _taps(p: DeformProblem, offset: Tensor, mask: Tensor | None) -> Iterator[tuple[Tensor, Tensor, Tensor | int]]:
    """For each tap, its origins [rank, P], its shifts [N, G, rank, P] and its mask [N, G, 1, P]."""
    lead = (p.batch, p.offset_groups, p.window.taps)
    pixels = math.prod(p.out_size)
    offset = offset.reshape(*lead, p.window.rank, pixels).to(summed_dtype(p))
    mask = None if mask is None else mask.reshape(*lead, 1, pixels).to(offset.dtype)
    for tap, start in enumerate(p.window.displacements().tolist()):
        origin = origins(p.out_size, p.window.stride, start, offset.device)
        yield origin, offset[:, :, tap], 1 if mask is None else mask[:, :, tap]


def _grouped(p: DeformProblem, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """x as [N, G, C / G, *size] and the weight as [groups, M / groups, C / groups, taps]."""
    return (
        dense_image(x, False, summed_dtype(p)).unflatten(1, (p.offset_groups, -1)),
        weight.to(summed_dtype(p)).flatten(2).unflatten(0, (p.groups, -1)),
    )


def _regrouped(rows: Tensor, groups: int) -> Tensor:
    """[N, G, C / G, P] as [N, groups, C / groups, P]."""
    return torch.unflatten(rows.flatten(1, 2), 1, (groups, -1))


def forward(
    p: DeformProblem,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    **epilogue: Tensor | None,
) -> Tensor:
    image, filters = _grouped(p, x, weight)
    out = image.new_zeros(p.out_shape)
    for tap, (origin, shift, scale) in enumerate(_taps(p, offset, mask)):
        rows = scale * sample(image, origin, shift, p.border)
        out += (filters[..., tap] @ _regrouped(rows, p.groups)).reshape(p.out_shape)
    return dense_image(finished(out, p.relu, p.eps, epilogue), p.channels_last, stored_dtype(p))


def backward(
    p: DeformProblem,
    grad: Tensor,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    *,
    wrt: frozenset[str],
) -> dict[str, Tensor]:
    image, filters = _grouped(p, x, weight)
    grad = grad.to(image.dtype).flatten(2).unflatten(1, (p.groups, -1))
    x_grad = torch.zeros_like(image).flatten(3) if "x" in wrt else None
    weight_grads = []
    offset_grads = []
    mask_grads = []
    for tap, (origin, shift, scale) in enumerate(_taps(p, offset, mask)):
        rows_grad = _regrouped(filters[..., tap].mT @ grad, p.offset_groups)
        if wrt & {"weight", "mask"}:
            samples = sample(image, origin, shift, p.border)
            weight_grads.append((grad @ _regrouped(scale * samples, p.groups).mT).sum(0))
            mask_grads.append((rows_grad * samples).sum(2))
        if wrt & {"x", "offset"}:
            offset_grads.append(sample_grad(scale * rows_grad, image, origin, shift, p.border, x_grad))
    grads = {"bias": grad.sum((0, 3)).flatten()}
    if x_grad is not None:
        grads["x"] = dense_image(x_grad.view(x.shape), p.channels_last, stored_dtype(p))
    if offset_grads:
        grads["offset"] = torch.stack(offset_grads, 2).reshape(offset.shape)
    if weight_grads:
        grads["weight"] = torch.stack(weight_grads, 3).reshape(weight.shape)
        grads["mask"] = torch.stack(mask_grads, 2).flatten(1, 2).unflatten(2, p.out_size)
    return {name: grads[name] for name in wrt}
