"""PointNet++ in OpenPCDet's `pointnet2_stack_cuda`. Results go into the last tensors, and functions return 1."""

from torch import Tensor

from oddconv.compat import pointnet2
from oddconv.compat.buffers import check_axes, check_integers, check_sizes, store
from oddconv.compat.libraries.openpcdet.batch import farthest_point_sampling_wrapper

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def stack_farthest_point_sampling_wrapper(
    points: Tensor, temp: Tensor, counts: Tensor, out: Tensor, picks: Tensor
) -> int:
    check_axes("counts", counts, "B")
    check_axes("picks", picks, "B")
    check_integers(counts=counts, picks=picks)
    store(out, pointnet2.sample_stack(points, counts.tolist(), picks.tolist(), pointnet2.MOST_THREADS))
    return 1


def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    k: int,
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    counts: Tensor,
    out: Tensor,
) -> int:
    check_sizes(counts=(counts, (b,)), out=(out, (m, k)))
    pointnet2.ball_stack(out, points, counts, queries, query_counts, radius)
    return 1


def group_points_wrapper(
    b: int, m: int, c: int, k: int, features: Tensor, counts: Tensor, indices: Tensor, index_counts: Tensor, out: Tensor
) -> int:
    check_sizes(counts=(counts, (b,)), out=(out, (m, c, k)))
    pointnet2.group_stack(out, features, counts, indices, index_counts)
    return 1


def group_points_grad_wrapper(
    b: int,
    m: int,
    c: int,
    n: int,
    k: int,
    grad: Tensor,
    indices: Tensor,
    index_counts: Tensor,
    counts: Tensor,
    out: Tensor,
) -> int:
    check_sizes(counts=(counts, (b,)), indices=(indices, (m, k)), out=(out, (n, c)))
    pointnet2.group_stack_grad(out, grad, counts, indices, index_counts)
    return 1


def three_nn_wrapper(
    queries: Tensor, query_counts: Tensor, points: Tensor, counts: Tensor, squares: Tensor, out: Tensor
) -> int:
    check_axes("the output", out, "M, 3")
    pointnet2.nearest_stack(out, squares, points, counts, queries, query_counts)
    return 1


def three_interpolate_wrapper(features: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> int:
    pointnet2.interpolate_stack(out, features, rows, weights)
    return 1


def three_interpolate_grad_wrapper(grad: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> int:
    pointnet2.interpolate_stack_grad(out, grad, rows, weights)
    return 1
