"""Deformable attention: for each level and point, sample the level's image and add."""

from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.kernels.gpu.sampling.fallback import sample, sample_grad
from oddconv.kernels.gpu.tensors import stored_dtype, summed_dtype
from oddconv.ops.attention import AttentionProblem, level_table


def _images(p: AttentionProblem, value: Tensor, shapes: Tensor) -> Iterator[Tensor]:
    """Each level's, as [N, heads, D, H, W]."""
    for height, width, start in level_table(shapes.tolist(), p.pixels):
        level = value[:, start : start + height * width].permute(0, 2, 3, 1)
        yield level.to(summed_dtype(p)).contiguous().unflatten(3, (height, width))


def _points(image: Tensor, locations: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each point of a level: its positions [N, heads, 2, Q], and its weights [N, heads, 1, Q]."""
    for location, weight in zip(locations.to(image.dtype).unbind(3), weights.to(image.dtype).unbind(3), strict=True):
        x, y = location.transpose(1, 2).unbind(3)
        yield torch.stack([y * image.shape[3], x * image.shape[4]], 2) - 0.5, weight.transpose(1, 2)[:, :, None]


def forward(p: AttentionProblem, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    out = value.new_zeros((p.batch, p.heads, p.channels, p.queries), dtype=summed_dtype(p))
    origin = shapes.new_zeros((2, 1), dtype=torch.int64)
    for level, image in enumerate(_images(p, value, shapes)):
        for position, weight in _points(image, locations[:, :, :, level], weights[:, :, :, level]):
            out += weight * sample(image, origin, position, "zeros")
    return value.new_empty(p.out_shape, dtype=stored_dtype(p)).copy_(out.flatten(1, 2).transpose(1, 2))


def backward(
    p: AttentionProblem,
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    wrt: frozenset[str],
) -> dict[str, Tensor]:
    grad = grad.to(summed_dtype(p)).transpose(1, 2).unflatten(1, (p.heads, p.channels))
    origin, images = shapes.new_zeros((2, 1), dtype=torch.int64), []
    grads = {"locations": grad.new_empty(locations.shape), "weights": grad.new_empty(weights.shape)}
    for level, image in enumerate(_images(p, value, shapes)):
        images.append(image_grad := torch.zeros_like(image).flatten(3))
        for point, (position, weight) in enumerate(_points(image, locations[:, :, :, level], weights[:, :, :, level])):
            slopes = sample_grad(
                weight * grad, image, origin, position, "zeros", image_grad if "value" in wrt else None
            )
            along_y, along_x = slopes.transpose(1, 3).unbind(2)
            by_axis = [along_x * image.shape[4], along_y * image.shape[3]]
            grads["locations"][:, :, :, level, point] = torch.stack(by_axis, 3)
            grads["weights"][:, :, :, level, point] = (grad * sample(image, origin, position, "zeros")).sum(2).mT
    grads["value"] = torch.cat(images, 3).permute(0, 3, 1, 2).to(stored_dtype(p)).contiguous()
    return {name: grads[name] for name in wrt}
