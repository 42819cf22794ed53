"""Stand-ins for the `forward` of mmcv's autograd functions on points, where its extension is ours.

Two of the originals ask for a GPU whatever they are given, and two keep squared distances in a half type.
"""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from oddconv.compat import pointnet2
from oddconv.compat.buffers import check_axes
from oddconv.compat.libraries.mmcv.points import as_triples, sample_by_distances
from oddconv.ops.points.clouds import whole_number
from oddconv.torch.widths import computing_dtype


def _room_for_picks(samples: Tensor, num_points: int) -> Tensor:
    if whole_number("num_points", num_points) < 0:
        raise ValueError(f"num_points must not be negative, got {num_points}")
    return samples.new_empty((len(samples), num_points), dtype=torch.int32)


def furthest_point_sample(ctx: FunctionCtx, points_xyz: Tensor, num_points: int) -> Tensor:
    """Farthest-point sampling of `points_xyz` [B, N, 3]: int32 [B, num_points]."""
    out = _room_for_picks(points_xyz, num_points)
    pointnet2.sample_batch(out, points_xyz)
    return out


def furthest_point_sample_with_dist(ctx: FunctionCtx, points_dist: Tensor, num_points: int) -> Tensor:
    """The same by the distances of all pairs, [B, N, N]."""
    out = _room_for_picks(points_dist, num_points)
    sample_by_distances(out, points_dist)
    return out


def _nearest(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    points = as_triples(points)
    queries = as_triples(queries)
    check_axes("queries", queries, "B, M, 3")
    if whole_number("k", k) < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    out = queries.new_empty((*queries.shape[:2], k), dtype=torch.int32)
    squares = torch.empty_like(out, dtype=computing_dtype(points, queries))
    pointnet2.nearest_batch(out, squares, points, queries)
    return out, squares


def knn(ctx: FunctionCtx, k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """The `k` nearest of `xyz` [B, N, 3] to each of `center_xyz` [B, M, 3]: int32 [B, k, M].

    The centres are by default the points themselves. If `transposed`, the operands are [B, 3, N] and [B, 3, M].
    """
    centres = xyz if center_xyz is None else center_xyz
    indices, _ = _nearest(xyz.mT, centres.mT, k) if transposed else _nearest(xyz, centres, k)
    return indices.mT.contiguous()


def three_nn(ctx: FunctionCtx, target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The distances [B, M, 3] from each of `target` [B, M, 3] to its nearest of `source` [B, N, 3], and which."""
    if not target.is_floating_point():
        raise TypeError(f"target must be a tensor of floats, got {target.dtype}; convert it with .double()")
    indices, squares = _nearest(source, target, 3)
    return squares.sqrt().to(target.dtype), indices
