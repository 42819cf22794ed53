"""Reducing rows by group: the duplicates of a site, the points of a voxel, or the sites of a sample."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.torch.minkowski.lookups import numbered
from oddconv.torch.widths import group_sums

Reduction: TypeAlias = Literal["sum", "average", "max", "first"]


def widened(features: Tensor) -> Tensor:
    """In the dtype that sums run in. Integers stay exact."""
    least = torch.float32 if features.is_floating_point() or features.is_complex() else torch.int64
    return features.to(torch.promote_types(features.dtype, least))


def fractional(features: Tensor) -> Tensor:
    """The same for sums of fractions of them."""
    return widened(features) if features.is_floating_point() else features.double()


def like_fractions_of(features: Tensor, result: Tensor) -> Tensor:
    """In the dtype that dividing `features` gives."""
    return result.to(features.dtype if features.is_floating_point() else torch.get_default_dtype())


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    """`features[rows]`. The gradient of a row that is taken many times is not summed in a half type."""
    if not (features.requires_grad and torch.is_grad_enabled()):
        return features.index_select(0, rows)
    return widened(features).index_select(0, rows).to(features.dtype)


def reduce_rows(features: Tensor, groups: Tensor, count: int, how: Reduction) -> Tensor:
    """[count, C], from each row's group. A group with no row gives zeros, and of equal maxima the first is taken."""
    rows = features.shape[0]
    channels = features.shape[1]
    index = groups[:, None].expand_as(features)
    if how == "first":
        first = groups.new_full((count,), rows).scatter_reduce(0, groups, numbered(groups), "amin")
        return with_zero_row(features, features.dtype).index_select(0, first)
    values = widened(features)
    if how == "max":
        values = values.detach()
        least = -torch.inf if values.is_floating_point() else torch.iinfo(values.dtype).min
        best = values.new_full((count, channels), least).scatter_reduce(0, index, values, "amax")
        candidates = torch.where(
            (values == best.index_select(0, groups)) | values.isnan(), numbered(groups)[:, None], rows
        )
        winners = groups.new_full((count, channels), rows).scatter_reduce(0, index, candidates, "amin")
        return with_zero_row(features, features.dtype).gather(0, winners)
    sums = group_sums(values, groups, count)
    if how == "sum":
        return sums.to(features.dtype) if features.is_floating_point() else sums
    sizes = groups.new_zeros(count).scatter_add(0, groups, torch.ones_like(groups)).clamp(min=1)
    return like_fractions_of(features, fractional(sums) / sizes[:, None])
