"""mmcv's names for PointNet++'s operations. Its Python also passes their `sizes`, which the tensors' shapes repeat."""

import warnings

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat import pointnet2
from oddconv.compat.buffers import check_axes
from oddconv.torch.widths import computing_dtype

__all__ = [
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "knn_forward",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]

_FAR = 1e10  # the squared distance of a neighbour that was not found


def furthest_point_sampling_forward(points: Tensor, scratch: Tensor, out: Tensor, **sizes: int) -> None:
    pointnet2.sample_batch(out, points)


def furthest_point_sampling_with_dist_forward(distances: Tensor, scratch: Tensor, out: Tensor, **sizes: int) -> None:
    sample_by_distances(out, distances)


def sample_by_distances(out: Tensor, distances: Tensor) -> None:
    """Farthest-point sampling into `out` [B, M], by the `distances` [B, N, N] of all pairs. NaN counts as far."""
    check_axes("the output", out, "B, M")
    check_axes("points_dist", distances, f"{len(out)}, N, N")
    samples, count, _ = distances.shape
    expect_shape("points_dist", distances.shape, (samples, count, count), "an entry for each pair")
    if not out.numel():
        return
    pointnet2.check_not_empty(count, out.shape[1])
    distances = distances.detach()
    order = pointnet2.tie_order(count, pointnet2.threads_for(count), distances.device)
    each = torch.arange(samples, device=distances.device)
    gaps = distances.new_full((samples, count), torch.inf, dtype=computing_dtype(distances))
    picks = [torch.zeros_like(each)]
    for _ in range(out.shape[1] - 1):
        gaps = gaps.fmin(distances[each, picks[-1]].index_select(1, order))
        picks.append(order[gaps.argmax(1)])
    out.copy_(torch.stack(picks, 1))


def ball_query_forward(
    queries: Tensor, points: Tensor, out: Tensor, min_radius: float, max_radius: float, **sizes: int
) -> None:
    pointnet2.ball_batch(out, points, queries, max_radius, min_radius)


def stack_ball_query_forward(
    queries: Tensor, query_counts: Tensor, points: Tensor, counts: Tensor, out: Tensor, max_radius: float, **sizes: int
) -> None:
    pointnet2.ball_stack(out, points, counts, queries, query_counts, max_radius)


def as_triples(points: Tensor) -> Tensor:
    """What mmcv's searches for the nearest see of `points` [B, N, C]: the first B * N * 3 numbers, as [B, N, 3].

    For C > 3 those are not the points. But DGCNN and SA-SSD pass such tensors, and their checkpoints were trained so.
    """
    if points.dim() != 3 or points.shape[2] <= 3:
        return points
    warnings.warn(
        f"mmcv's knn and three_nn take 3 coordinates, but got {points.shape[2]}. Like its CUDA kernels, oddconv reads "
        "the tensor's first numbers in threes, so the results are not the nearest points",
        stacklevel=1,
    )
    samples, count, _ = points.shape
    return points.flatten()[: samples * count * 3].view(samples, count, 3)


def three_nn_forward(queries: Tensor, points: Tensor, squares: Tensor, out: Tensor, **sizes: int) -> None:
    pointnet2.nearest_batch(out, squares, as_triples(points), as_triples(queries))


def knn_forward(points: Tensor, queries: Tensor, out: Tensor, squares: Tensor, **sizes: int) -> None:
    pointnet2.nearest_batch(out, squares, as_triples(points), as_triples(queries), _FAR)


def group_points_forward(features: Tensor, indices: Tensor, out: Tensor, **sizes: int) -> None:
    pointnet2.group_batch(out, features, indices)


def group_points_backward(grad: Tensor, indices: Tensor, out: Tensor, **sizes: int) -> None:
    pointnet2.group_batch_grad(out, grad, indices)


gather_points_forward = group_points_forward
gather_points_backward = group_points_backward


def stack_group_points_forward(
    features: Tensor, counts: Tensor, indices: Tensor, index_counts: Tensor, out: Tensor, **sizes: int
) -> None:
    pointnet2.group_stack(out, features, counts, indices, index_counts, lenient=True)


def stack_group_points_backward(
    grad: Tensor, indices: Tensor, index_counts: Tensor, counts: Tensor, out: Tensor, **sizes: int
) -> None:
    pointnet2.group_stack_grad(out, grad, counts, indices, index_counts, lenient=True)


def three_interpolate_forward(features: Tensor, indices: Tensor, weights: Tensor, out: Tensor, **sizes: int) -> None:
    pointnet2.interpolate_batch(out, features, indices, weights)


def three_interpolate_backward(grad: Tensor, indices: Tensor, weights: Tensor, out: Tensor, **sizes: int) -> None:
    pointnet2.interpolate_batch_grad(out, grad, indices, weights)
