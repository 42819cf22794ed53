"""OpenPCDet's `pointnet2_batch_cuda`. Results go into the last tensors, and the functions return 1.

`temp` is scratch space of the original's sampling. We neither read nor write it.
"""

from torch import Tensor

from oddconv.compat import pointnet2
from oddconv.compat.buffers import check_sizes

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def farthest_point_sampling_wrapper(b: int, n: int, m: int, points: Tensor, temp: Tensor, out: Tensor) -> int:
    check_sizes(points=(points, (b, n, 3)), out=(out, (b, m)))
    pointnet2.sample_batch(out, points)
    return 1


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, k: int, queries: Tensor, points: Tensor, out: Tensor
) -> int:
    check_sizes(points=(points, (b, n, 3)), out=(out, (b, m, k)))
    pointnet2.ball_batch(out, points, queries, radius)
    return 1


def gather_points_wrapper(b: int, c: int, n: int, m: int, features: Tensor, indices: Tensor, out: Tensor) -> int:
    check_sizes(features=(features, (b, c, n)), indices=(indices, (b, m)))
    pointnet2.group_batch(out, features, indices)
    return 1


def gather_points_grad_wrapper(b: int, c: int, n: int, m: int, grad: Tensor, indices: Tensor, out: Tensor) -> int:
    check_sizes(out=(out, (b, c, n)), indices=(indices, (b, m)))
    pointnet2.group_batch_grad(out, grad, indices)
    return 1


def group_points_wrapper(b: int, c: int, n: int, m: int, k: int, features: Tensor, indices: Tensor, out: Tensor) -> int:
    check_sizes(features=(features, (b, c, n)), indices=(indices, (b, m, k)))
    pointnet2.group_batch(out, features, indices)
    return 1


def group_points_grad_wrapper(
    b: int, c: int, n: int, m: int, k: int, grad: Tensor, indices: Tensor, out: Tensor
) -> int:
    check_sizes(out=(out, (b, c, n)), indices=(indices, (b, m, k)))
    pointnet2.group_batch_grad(out, grad, indices)
    return 1


def three_nn_wrapper(b: int, m: int, n: int, queries: Tensor, points: Tensor, squares: Tensor, out: Tensor) -> int:
    check_sizes(points=(points, (b, n, 3)), out=(out, (b, m, 3)))
    pointnet2.nearest_batch(out, squares, points, queries)
    return 1


def three_interpolate_wrapper(
    b: int, c: int, n: int, m: int, features: Tensor, indices: Tensor, weights: Tensor, out: Tensor
) -> int:
    check_sizes(features=(features, (b, c, n)), indices=(indices, (b, m, 3)))
    pointnet2.interpolate_batch(out, features, indices, weights)
    return 1


def three_interpolate_grad_wrapper(
    b: int, c: int, m: int, n: int, grad: Tensor, indices: Tensor, weights: Tensor, out: Tensor
) -> int:
    check_sizes(out=(out, (b, c, n)), indices=(indices, (b, m, 3)))
    pointnet2.interpolate_batch_grad(out, grad, indices, weights)
    return 1
