"""OpenPCDet's point extensions. Squared distances and sums pass 65504, and so do not fit float16 on the way."""

import torch

from oddconv.compat.libraries.openpcdet import (
    batch,
    bev_pool,
    groups,
    roi_cells,
    roi_points,
    stack,
    vector_pool,
    voxel_query,
)
from tests.dtypes.harness import INTEGERS, case

COUNTS = torch.tensor([120, 80], dtype=torch.int32)
QUERY_COUNTS = torch.tensor([12, 8], dtype=torch.int32)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def cloud(n, *shape):
    """Whole multiples of 16, whose squared distances float32 holds exactly."""
    return n.of(1024 + 16 * n.integers(48, *shape, 3))


def wide(n, *shape):
    """An output for squared distances."""
    return torch.zeros(shape, dtype=torch.promote_types(n.stored, torch.float32))


@case("openpcdet.batch", "farthest_point_sampling_wrapper ball_query_wrapper three_nn_wrapper")
def _(n):
    points, queries = cloud(n, 2, 100), cloud(n, 2, 10)
    picks, balls, rows, squares = ints(2, 9), ints(2, 10, 8), ints(2, 10, 3), wide(n, 2, 10, 3)
    batch.farthest_point_sampling_wrapper(2, 100, 9, points, n.empty(2, 100), picks)
    batch.ball_query_wrapper(2, 100, 10, 300.0, 8, queries, points, balls)
    batch.three_nn_wrapper(2, 10, 100, queries, points, squares, rows)
    return picks, balls, rows, squares


@case(
    "openpcdet.batch", "gather_points_wrapper gather_points_grad_wrapper group_points_wrapper group_points_grad_wrapper"
)
def _(n):
    features, indices = n.uniform(0, 99, 2, 5, 9), n.integers(9, 2, 60, 4)
    outs = n.empty(2, 5, 60), n.empty(2, 5, 9), n.empty(2, 5, 60, 4), n.empty(2, 5, 9)
    batch.gather_points_wrapper(2, 5, 9, 60, features, indices[..., 0], outs[0])
    batch.gather_points_grad_wrapper(2, 5, 9, 60, outs[0], indices[..., 0], outs[1])
    batch.group_points_wrapper(2, 5, 9, 60, 4, features, indices, outs[2])
    batch.group_points_grad_wrapper(2, 5, 9, 60, 4, outs[2], indices, outs[3])
    return outs


@case("openpcdet.batch", "three_interpolate_wrapper three_interpolate_grad_wrapper")
def _(n):
    taps = n.integers(9, 2, 60, 3), n.uniform(0, 1, 2, 60, 3)
    outs = n.empty(2, 5, 60), n.empty(2, 5, 9)
    batch.three_interpolate_wrapper(2, 5, 9, 60, n.uniform(0, 99, 2, 5, 9), *taps, outs[0])
    batch.three_interpolate_grad_wrapper(2, 5, 60, 9, n.uniform(0, 99, 2, 5, 60), *taps, outs[1])
    return outs


@case("openpcdet.stack", "stack_farthest_point_sampling_wrapper ball_query_wrapper three_nn_wrapper")
def _(n):
    points, queries = cloud(n, 200), cloud(n, 20)
    picks, balls, rows, squares = ints(20), ints(20, 8), ints(20, 3), wide(n, 20, 3)
    stack.stack_farthest_point_sampling_wrapper(points, n.empty(200), COUNTS, picks, QUERY_COUNTS)
    stack.ball_query_wrapper(2, 20, 300.0, 8, queries, QUERY_COUNTS, points, COUNTS, balls)
    stack.three_nn_wrapper(queries, QUERY_COUNTS, points, COUNTS, squares, rows)
    return picks, balls, rows, squares


@case(
    "openpcdet.stack",
    "group_points_wrapper group_points_grad_wrapper three_interpolate_wrapper three_interpolate_grad_wrapper",
)
def _(n):
    features, indices, weights = n.uniform(0, 99, 200, 5), n.integers(4, 20, 3), n.uniform(0, 1, 20, 3)
    outs = n.empty(20, 5, 3), n.empty(200, 5), n.empty(20, 5), n.empty(200, 5)
    stack.group_points_wrapper(2, 20, 5, 3, features, COUNTS, indices, QUERY_COUNTS, outs[0])
    stack.group_points_grad_wrapper(2, 20, 5, 200, 3, outs[0], indices, QUERY_COUNTS, COUNTS, outs[1])
    stack.three_interpolate_wrapper(features, indices, weights, outs[2])
    stack.three_interpolate_grad_wrapper(features[:20], indices, weights, outs[3])
    return outs


@case("openpcdet.voxel_query", "voxel_query_wrapper")
def _(n):
    out, cells, grid = ints(20, 8), n.integers(2, 20, 4), n.integers(200, 2, 3, 4, 5)
    voxel_query.voxel_query_wrapper(20, 3, 4, 5, 8, 300.0, 2, 2, 2, cloud(n, 20), cloud(n, 200), cells, grid, out)
    return out


@case(
    "openpcdet.vector_pool",
    "query_stacked_local_neighbor_idxs_wrapper_stack query_three_nn_by_stacked_local_idxs_wrapper_stack",
)
def _(n):
    points, queries = cloud(n, 200), cloud(n, 20)
    lists, extents, rows, squares = ints(2000), ints(20, 2), ints(20, 4, 3), wide(n, 20, 4, 3)
    vector_pool.query_stacked_local_neighbor_idxs_wrapper_stack(
        points, COUNTS, queries, QUERY_COUNTS, lists, extents, ints(1), 100, 400.0, -1, 1
    )
    vector_pool.query_three_nn_by_stacked_local_idxs_wrapper_stack(
        points, queries, cloud(n, 20, 4), rows, squares, lists, extents, 20, 4
    )
    return lists, extents, rows, squares


@case("openpcdet.vector_pool", "vector_pool_wrapper vector_pool_grad_wrapper")
def _(n):
    clouds = cloud(n, 200), COUNTS, n.uniform(0, 99, 200, 4), cloud(n, 20), QUERY_COUNTS
    outs, sums = (n.empty(20, 16), n.empty(20, 24), ints(20, 8), ints(3000, 3)), n.empty(200, 4)
    total = vector_pool.vector_pool_wrapper(*clouds, *outs, 2, 2, 2, 400.0, 1, 3000, -1, 1, 0)
    vector_pool.vector_pool_grad_wrapper(n.uniform(0, 99, 20, 16), outs[2], outs[3][:total], sums)
    return *outs, sums


def _boxes(n):
    return n.uniform([1200] * 3 + [300] * 3 + [-3], [1600] * 3 + [700] * 3 + [3], 6, 7)


@case("openpcdet.roi_points", "forward")
def _(n):
    out, empty = n.empty(1, 6, 16, 5), ints(1, 6)
    roi_points.forward(cloud(n, 1, 200), _boxes(n)[None], n.uniform(0, 99, 1, 200, 2), out, empty)
    return out, empty


@case("openpcdet.roi_cells", "forward backward")
def _(n):
    results = []
    for method in (0, 1):
        out, argmax, lists, sums = n.empty(6, 2, 2, 2, 3), ints(6, 2, 2, 2, 3), ints(6, 2, 2, 2, 32), n.empty(900, 3)
        roi_cells.forward(_boxes(n), cloud(n, 900), n.uniform(2e4, 6e4, 900, 3), argmax, lists, out, method)
        roi_cells.backward(lists, argmax, n.uniform(0, 99, *out.shape), sums, method)
        results += [out, argmax, lists, sums]
    return results


@case("openpcdet.bev_pool", "bev_pool_forward bev_pool_backward")
def _(n):
    cells = torch.eye(4, dtype=torch.int32)[:2].repeat_interleave(COUNTS, 0)
    runs = cells, COUNTS, torch.tensor([0, 120], dtype=torch.int32), 1, 1, 2, 2
    return [
        bev_pool.bev_pool_forward(n.uniform(0, 99, 200, 3), *runs),
        bev_pool.bev_pool_backward(n.uniform(0, 99, 1, 1, 2, 2, 3), *runs),
    ]


@case("openpcdet.groups", "forward", INTEGERS)
def _(n):
    out = torch.zeros(200, dtype=n.dtype)
    groups.forward(n.integers(9, 200).to(n.dtype) + 2**30, out)
    return out
