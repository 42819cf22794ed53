"""The functions of `pointops` that gather neighbours. A row of -1 gives zeros, and the dtypes are the originals'."""

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.libraries.pointcept.offsets import counts_of
from oddconv.compat.libraries.pointcept.searches import knn_query
from oddconv.torch import points

__all__ = ["grouping", "grouping2", "interpolation", "interpolation2", "knn_query_and_group", "query_and_group"]


def promoted(x: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """The rows `idx` [m, k] of `input` [n, C]: [m, k, C]."""
    return points.gather(promoted(input), idx)


def grouping(idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False) -> Tensor:
    """`grouping2`. With `with_xyz`, three channels in front hold each neighbour's `xyz` minus its `new_xyz` [m, 3]."""
    grouped = grouping2(feat, idx)
    if not with_xyz:
        return grouped
    centres = xyz if new_xyz is None else new_xyz
    expect_shape("xyz", xyz.shape, (len(feat), 3), "a point for each row of feat")
    expect_shape("new_xyz", centres.shape, (len(idx), 3), "a point for each row of idx")
    relative = grouping2(xyz, idx) - promoted(centres)[:, None]
    return torch.cat([relative.masked_fill(idx[..., None] < 0, 0), grouped], -1)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`grouping`, and the rows that it read: `idx`, or else those of `knn_query`."""
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("without idx, both nsample and offset must be given")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def _dilated_neighbours(
    nsample: int, dilation: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor, new_offset: Tensor
) -> Tensor:
    """The nearest rows, with `dilation` skipped after each. A sample that is too small for that skips fewer."""
    if dilation < 0:
        raise ValueError(f"dilation must be at least 0, got {dilation}")
    reach = 1 + (nsample - 1) * (dilation + 1)
    nearest, _ = knn_query(reach, xyz, offset, new_xyz, new_offset)
    samples = nearest.split(counts_of("new_offset", new_offset))
    kept = []
    for count, rows in zip(counts_of("offset", offset), samples, strict=True):
        skipped = (count - 1) / (nsample - 1) - 1 if 0 < count < reach else dilation
        kept.append(rows[:, [int((skipped + 1) * place) for place in range(nsample)]])
    return torch.cat(kept)


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """`knn_query_and_group` with a dilation. Without `with_feat` it returns only the rows."""
    if idx is None:
        idx = _dilated_neighbours(nsample, dilation, xyz, offset, xyz if new_xyz is None else new_xyz, new_offset)
    if not with_feat:
        return idx
    grouped = grouping(idx, feat, xyz, new_xyz, with_xyz)
    return grouped.to(torch.promote_types(feat.dtype, xyz.dtype) if with_xyz else feat.dtype), idx


def interpolation(xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3) -> Tensor:
    """`feat` [n, C] at `new_xyz` [m, 3]: the mean of the k nearest of `xyz` [n, 3], weighted by inverse distance."""
    expect_shape("xyz", xyz.shape, (len(feat), 3), "a point for each row of feat")
    rows, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    nearness = 1 / (distances + 1e-8)
    weights = nearness / nearness.sum(1, keepdim=True)
    features = promoted(feat)
    return points.gather(features, rows, weights.to(features.dtype))


interpolation2 = interpolation
