"""Reducing rows by group: the duplicates of a site, the points of a voxel, or the sites of a sample."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.torch.minkowski.lookups import numbered

Reduction: TypeAlias = Literal["sum", "average", "max", "first"]


def widened(features: Tensor) -> Tensor:
    """In the dtype that sums run in."""
    return features.to(torch.promote_types(features.dtype, torch.float32))


def reduce_rows(features: Tensor, groups: Tensor, count: int, how: Reduction) -> Tensor:
    """[count, C], from each row's group. A group with no row gives zeros, and of equal maxima the first is taken."""
    rows, channels, index = features.shape[0], features.shape[1], groups[:, None].expand_as(features)
    if how == "first":
        first = groups.new_full((count,), rows).scatter_reduce(0, groups, numbered(groups), "amin")
        return with_zero_row(features, features.dtype).index_select(0, first)
    values = widened(features)
    if how == "max":
        values = values.detach()
        best = values.new_full((count, channels), -torch.inf).scatter_reduce(0, index, values, "amax")
        candidates = torch.where(
            (values == best.index_select(0, groups)) | values.isnan(), numbered(groups)[:, None], rows
        )
        winners = groups.new_full((count, channels), rows).scatter_reduce(0, index, candidates, "amin")
        return with_zero_row(features, features.dtype).gather(0, winners)
    sums = values.new_zeros(count, channels).scatter_add(0, index, values)
    if how == "average":
        sums = sums / groups.new_zeros(count).scatter_add(0, groups, torch.ones_like(groups)).clamp(min=1)[:, None]
    return sums.to(features.dtype) if features.is_floating_point() or how == "sum" else sums
