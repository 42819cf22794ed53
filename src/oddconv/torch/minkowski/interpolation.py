"""Multilinear interpolation between sites, in which a missing corner counts as zero."""

from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.ops.indices import Indices
from oddconv.ops.sites import Sites
from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.reductions import fractional, like_fractions_of, widened
from oddconv.torch.minkowski.regions import corner_offsets
from oddconv.torch.sparse_core import export


class Corners(NamedTuple):
    rows: Tensor  # [corners, points], with -1 for a missing site
    weights: Tensor  # [corners, points]

    @staticmethod
    def of(sites: Sites, stride: Shape, points: Tensor) -> "Corners":
        lookups.check_coordinates("the query coordinates", points, len(stride))
        if min(stride) == 0:
            raise ValueError("a globally pooled tensor, whose tensor stride is 0, cannot be interpolated")
        if export.active() and isinstance(points.shape[0], int):
            (points,) = export.any_rows(points)
        first = lookups.floored("the query coordinates", points, stride)
        places = widened(points.detach())
        inside = places - first  # for integers, exact
        if points.is_floating_point() and max(stride) > 1:  # `first` need not fit the points' dtype
            inside = places - places.floor() + (places.floor().long() - first)
        inside = inside if points.is_floating_point() else inside.float()
        weights = [inside.new_ones(points.shape[0])]
        for axis, side in enumerate(stride, 1):
            share = inside[:, axis] / side
            weights = [weight * part for part in (1 - share, share) for weight in weights]
        rows = lookups.look_up(sites, Indices(first), corner_offsets(stride)).array.long()
        return Corners(rows, torch.stack(weights))

    def blend(self, features: Tensor) -> Tensor:
        """[points, C]."""
        values = fractional(features)
        padded = with_zero_row(values, values.dtype)
        out = padded.new_zeros(())
        for rows, weights in zip(self.rows.unbind(), self.weights.to(padded.dtype).unbind(), strict=True):
            out = out + padded.index_select(0, torch.where(rows < 0, features.shape[0], rows)) * weights[:, None]
        return like_fractions_of(features, out)

    def listed(self) -> list[Tensor]:
        """The site, the point and the weight of each corner that exists."""
        points, corners = (self.rows.T >= 0).nonzero().unbind(1)
        return [self.rows[corners, points].int(), points.int(), self.weights[corners, points]]
