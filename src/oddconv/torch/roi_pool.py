"""Deformable RoI pooling, as deformable attention in which each bin is a query and its samples are the points."""

import math

import torch
from torch import Tensor

from oddconv.torch.attention import deform_attention

_HEAD = 32  # channels; the image's gradient has a task for each head


def _along_axis(starts: Tensor, bins: Tensor, counts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Locations in 0..1 and weights [RoIs, height, width, samples], for bins that start at `starts`.

    As in RoIAlign, a position up to one pixel outside reads the border, and one further out counts as zero.
    """
    steps = torch.arange(max(int(counts.max()), 1), device=starts.device)
    bins, counts = bins[:, None, None, None], counts[:, None, None, None]
    positions = starts[..., None] + (steps + 0.5) * bins / counts.clamp(min=1)
    counted = (steps < counts) & (positions >= -1) & (positions <= size)
    return (positions.nan_to_num().clamp(0, size - 1) + 0.5) / size, counted / counts.clamp(min=1)


def _pool_image(image: Tensor, corners: Tensor, offset: Tensor, sampling_ratio: int, gamma: float) -> Tensor:
    """`corners` are in pixels, and `offset` is [RoIs, 2, height, width]."""
    (channels, *size), pooled, by_axis = image.shape, offset.shape[2:], []
    for axis, column in enumerate((1, 0)):
        extent = corners[:, column + 2] - corners[:, column]
        bins, places = extent / pooled[axis], torch.arange(pooled[axis], device=image.device)
        counts = torch.full_like(bins, sampling_ratio) if sampling_ratio > 0 else bins.nan_to_num(0, 0, 0).ceil()
        starts = corners[:, column, None, None] + gamma * extent[:, None, None] * offset[:, column]
        starts = starts + (places if axis else places[:, None]) * bins[:, None, None]
        by_axis.append(_along_axis(starts, bins, counts, size[axis]))
    (y, down), (x, across) = by_axis
    heads, queries = 1 if channels % _HEAD else channels // _HEAD, math.prod(y.shape[:3])
    locations = torch.stack(torch.broadcast_tensors(x[..., None, :], y[..., None]), -1).reshape(1, queries, 1, 1, -1, 2)
    weights = (down[..., None] * across[..., None, :]).reshape(1, queries, 1, 1, -1)
    value = image.flatten(1).T.reshape(1, math.prod(size), heads, -1)
    out = deform_attention(
        value, [size], locations.expand(-1, -1, heads, -1, -1, -1), weights.expand(-1, -1, heads, -1, -1)
    )
    return out.view(*y.shape[:3], channels).permute(0, 3, 1, 2)


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """Aligned RoIAlign of `rois` (image, x1, y1, x2, y2), with each bin moved by `gamma * RoI size * offset`."""
    if input.dim() != 4 or rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"input must be (N, C, H, W) and rois (K, 5), got {tuple(input.shape)} and {tuple(rois.shape)}"
        )
    if offset is not None and offset.shape != (len(rois), 2, *size):
        raise ValueError(f"offset must have shape {(len(rois), 2, *size)}, got {tuple(offset.shape)}")
    exact, out = torch.promote_types(input.dtype, torch.float32), input.new_zeros(len(rois), input.shape[1], *size)
    offset = rois.new_zeros(len(rois), 2, *size) if offset is None else offset
    corners = rois[:, 1:].to(exact) * spatial_scale - 0.5
    for image in rois[:, 0].unique().tolist():
        if not 0 <= image < len(input):
            raise ValueError(f"a RoI names the image {image}, but input has {len(input)}")
        own = (rois[:, 0] == image).nonzero()[:, 0]
        out[own] = _pool_image(input[int(image)], corners[own], offset[own].to(exact), sampling_ratio, gamma)
    return out
