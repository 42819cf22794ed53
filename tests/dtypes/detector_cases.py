"""Boxes, voxels, RoIs and losses. Areas and sums pass 65504, and integers pass 2**24."""

import importlib

import torch

import oddconv.boxes
import oddconv.torch
from oddconv.compat.libraries.openpcdet import overlap as pcdet_overlap
from oddconv.compat.libraries.openpcdet import points as pcdet_points
from tests.dtypes.harness import FLOATS, INTEGERS, NUMPY_FLOATS, case, each

GRID = [8, 8, 8], [0, 0, 0, 2048, 2048, 2048]


def mmcv():
    return importlib.import_module("mmcv.ops")


def far(n):
    return 1000 if n.dtype.is_floating_point else 2**30


def solids(n, side=500):
    return n.uniform([far(n)] * 3 + [side / 2] * 3 + [-3], [far(n) + side] * 3 + [side] * 3 + [3], 40, 7)


def rectangles(n):
    return solids(n)[:, [0, 1, 3, 4, 6]]


def points(n):
    return n.uniform(far(n), far(n) + 500, 3000, 3)


def scores(n):
    return n.of(torch.arange(40) * 17 % 40 + (0 if n.dtype.is_floating_point else 2**30))


def _boxes(module, n, own):
    return [
        module.overlap(own(rectangles(n)), own(rectangles(n))),
        module.nms(own(rectangles(n)), own(scores(n)), 0.4),
        module.contain(own(solids(n)), own(points(n))),
    ]


@case("oddconv.boxes", "overlap nms contain", NUMPY_FLOATS + INTEGERS)
def _(n):
    return _boxes(oddconv.boxes, n, torch.Tensor.numpy)


@case("oddconv.torch.boxes", "overlap nms contain", FLOATS + INTEGERS)
def _(n):
    return _boxes(oddconv.torch.boxes, n, lambda x: x)


@each("openpcdet.overlap", "boxes_iou_bev_cpu boxes_iou_bev_gpu boxes_overlap_bev_gpu", dtypes=FLOATS + INTEGERS)
def _(n, name):
    out = torch.zeros(40, 40, dtype=torch.float64)
    getattr(pcdet_overlap, name)(solids(n), solids(n), out)
    return out


@each("openpcdet.overlap", "boxes_aligned_iou_bev_cpu boxes_aligned_overlap_bev_gpu paired_boxes_overlap_bev_gpu")
def _(n, name):
    out = n.empty(40, 1)
    getattr(pcdet_overlap, name)(solids(n, 250), solids(n, 250), out)
    return out


@each("openpcdet.overlap", "nms_gpu nms_normal_gpu", dtypes=FLOATS + INTEGERS)
def _(n, name):
    keep = torch.zeros(40, dtype=torch.int64)
    return keep[: getattr(pcdet_overlap, name)(solids(n), keep, 0.4)]


@case("openpcdet.points", "points_in_boxes_cpu points_in_boxes_gpu", FLOATS + INTEGERS)
def _(n):
    inside = torch.zeros(40, 3000, dtype=torch.int32)
    first = torch.zeros(1, 3000, dtype=torch.int32)
    pcdet_points.points_in_boxes_cpu(solids(n), points(n), inside)
    pcdet_points.points_in_boxes_gpu(solids(n)[None], points(n)[None], first)
    return inside, first


@case("mmcv.boxes", "box_iou_rotated iou3d_boxes_overlap_bev_forward")
def _(n):
    return [
        mmcv().box_iou_rotated(rectangles(n), rectangles(n)),
        mmcv().box_iou_rotated(rectangles(n), rectangles(n), "iof", aligned=True),
        mmcv().boxes_overlap_bev(solids(n, 250), solids(n, 250)),
        mmcv().boxes_iou3d(solids(n), solids(n)),
    ]


@case("mmcv.boxes", "nms_rotated iou3d_nms3d_forward iou3d_nms3d_normal_forward", FLOATS + INTEGERS)
def _(n):
    return [
        mmcv().nms_rotated(rectangles(n), scores(n), 0.4)[1],
        mmcv().nms3d(solids(n), scores(n), 0.4),
        mmcv().nms3d_normal(solids(n), scores(n), 0.4),
    ]


@each("mmcv.boxes", [f"points_in_boxes_{kind}_forward" for kind in ("cpu", "all", "part")], dtypes=FLOATS + INTEGERS)
def _(n, name):
    return getattr(mmcv(), name.removesuffix("_forward"))(points(n)[None], solids(n)[None])


@case("mmcv.images", "nms", FLOATS + INTEGERS)
def _(n):
    corners = n.uniform([far(n)] * 2 + [far(n) + 400] * 2, [far(n) + 300] * 2 + [far(n) + 700] * 2, 40, 4)
    kept = [mmcv().nms(corners, scores(n), 0.5, offset)[1] for offset in (0, 1)]
    if n.dtype.is_floating_point:
        kept += mmcv().batched_nms(corners, scores(n), n.integers(4, 40) * 25, {"type": "nms", "iou_threshold": 0.5})
    return kept


def _rois(n):
    return n.uniform([0, 0, 0, 1200, 1200], [0, 600, 600, 2500, 2500], 6, 5)


@case("mmcv.images", "roi_align_forward roi_align_backward")
def _(n):
    return mmcv().roi_align(n.leaf(3e4, 6e4, 1, 3, 40, 40), _rois(n), 2, 1 / 64, 0, "avg", True)


@case("mmcv.images", "deform_roi_pool_forward deform_roi_pool_backward")
def _(n):
    return mmcv().deform_roi_pool(n.leaf(0, 6e4, 1, 3, 40, 40), _rois(n), n.leaf(-1, 1, 6, 2, 2, 2), 2, 1 / 64, 0, 0.1)


@case("mmcv.images", "sigmoid_focal_loss_forward sigmoid_focal_loss_backward")
def _(n):
    logits = n.leaf(-900, 900, 400, 5)
    target = n.integers(5, 400).long()
    return mmcv().SigmoidFocalLoss(2.0, 0.25, n.uniform(1, 2, 5))(logits, target)


@case("mmcv.voxels", "hard_voxelize_forward dynamic_voxelize_forward")
def _(n):
    cloud = n.uniform([1000, 1000, 1000, 0], [1040, 1040, 1040, 6e4], 500, 4)
    voxels, cells, counts = mmcv().Voxelization(*GRID, 500)(cloud)
    assert torch.equal(voxels[0, 0], cloud[0])
    return voxels, cells, counts, mmcv().Voxelization(*GRID, -1)(cloud)


@case("mmcv.voxels", "dynamic_point_to_voxel_forward dynamic_point_to_voxel_backward")
def _(n):
    crowd = torch.zeros(70_000, 3, dtype=torch.int32)
    return [
        mmcv().dynamic_scatter(n.leaf(3e4, 6e4, 4000, 2), n.integers(2, 4000, 3), "mean"),
        mmcv().dynamic_scatter(
            n.leaf(3e4, 6e4, 4000, 2), n.integers(2, 4000, 3) + 2**24 * torch.tensor([0, 0, 1]), "max"
        ),
        mmcv().dynamic_scatter(n.leaf(0, 1, 70_000, 1), crowd, "sum"),
        mmcv().dynamic_scatter(n.leaf(999, 1001, 70_000, 1), crowd, "mean"),
    ]
