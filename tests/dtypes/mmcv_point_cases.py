"""mmcv's functions on points. Squared distances, areas and sums pass 65504."""

import torch

from tests.dtypes.detector_cases import mmcv, points, rectangles, solids
from tests.dtypes.harness import FLOATS, INTEGERS, case


def clouds(n, count):
    return points(n)[: 2 * count].view(2, count, 3)


def counts(*values):
    return torch.tensor(values, dtype=torch.int32)


@case("mmcv.points", "furthest_point_sampling_forward furthest_point_sampling_with_dist_forward", FLOATS + INTEGERS)
def _(n):
    distances = n.uniform(0, 6e4, 2, 50, 50)
    return mmcv().furthest_point_sample(clouds(n, 200), 20), mmcv().furthest_point_sample_with_dist(distances, 20)


@case("mmcv.points", "ball_query_forward stack_ball_query_forward", FLOATS + INTEGERS)
def _(n):
    cloud, queries = clouds(n, 200), clouds(n, 30)
    stacked = cloud.flatten(0, 1), queries.flatten(0, 1), counts(150, 250), counts(20, 40)
    return mmcv().ball_query(260, 300, 8, cloud, queries), mmcv().ball_query(0, 300, 8, *stacked)


@case("mmcv.points", "three_nn_forward knn_forward")
def _(n):
    distances, indices = mmcv().three_nn(clouds(n, 30), clouds(n, 4))
    return distances, indices, mmcv().knn(5, clouds(n, 200), clouds(n, 30))


@case("mmcv.points", "group_points_forward group_points_backward gather_points_forward gather_points_backward")
def _(n):
    return [
        mmcv().grouping_operation(n.leaf(0, 6e4, 2, 3, 5), n.integers(5, 2, 40, 8)),
        mmcv().gather_points(n.leaf(0, 6e4, 2, 3, 5), n.integers(5, 2, 300)),
    ]


@case("mmcv.points", "stack_group_points_forward stack_group_points_backward")
def _(n):
    return mmcv().grouping_operation(n.leaf(0, 6e4, 11, 3), n.integers(5, 80, 8), counts(5, 6), counts(30, 50))


@case("mmcv.points", "three_interpolate_forward three_interpolate_backward")
def _(n):
    weights = n.uniform([0.8, 0.8, -1], [1, 1, -0.95], 2, 100, 3)
    return mmcv().three_interpolate(n.leaf(4e4, 5e4, 2, 3, 5), n.integers(5, 2, 100, 3), weights)


@case("mmcv.boxes", "roipoint_pool3d_forward")
def _(n):
    return mmcv().RoIPointPool3d(16)(points(n)[None], n.uniform(0, 6e4, 1, 3000, 2), solids(n)[None])


@case("mmcv.boxes", "roiaware_pool3d_forward roiaware_pool3d_backward")
def _(n):
    return [
        mmcv().RoIAwarePool3d(2, 32, mode)(solids(n), points(n), n.leaf(3e4, 6e4, 3000, 2)) for mode in ("max", "avg")
    ]


@case("mmcv.polygons", "diff_iou_rotated_sort_vertices_forward")
def _(n):
    moved = n.leaf([1000] * 3 + [250] * 3 + [-3], [1200] * 3 + [500] * 3 + [3], 1, 40, 7)
    return [
        mmcv().diff_iou_rotated_2d(rectangles(n)[None], rectangles(n)[None]),
        mmcv().diff_iou_rotated_3d(moved, solids(n)[None]),
    ]


@case("mmcv.paconv", "assign_score_withk_forward assign_score_withk_backward")
def _(n):
    features, centres = n.leaf(4e4, 6e4, 2, 9, 4, 3), n.leaf(2e4, 3e4, 2, 9, 4, 3)
    return mmcv().assign_score_withk(n.leaf(0.3, 0.4, 2, 20, 5, 4), features, centres, n.integers(9, 2, 20, 5).long())
