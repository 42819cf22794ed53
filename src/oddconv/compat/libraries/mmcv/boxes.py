"""mmcv's functions on rotated boxes. Its "clockwise" angle, with y pointing down, is our heading."""

import torch
from torch import Tensor

from oddconv.compat import box_pooling
from oddconv.compat.footprints import fill, fill_areas, fill_ious, first_boxes, list_kept
from oddconv.ops.boxes import BOX, rows_of
from oddconv.torch import boxes
from oddconv.torch.widths import widest

__all__ = [
    "box_iou_rotated",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "roiaware_pool3d_backward",
    "roiaware_pool3d_forward",
    "roipoint_pool3d_forward",
]


def box_iou_rotated(a: Tensor, b: Tensor, out: Tensor, mode_flag: int, aligned: bool) -> None:
    fill_ious(out, a, b, paired=aligned, of_first=mode_flag == 1)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """NMS on rotated rectangles, which returns the kept rows of `dets`.

    mmcv's kernels step over the labels' column without reading it, so boxes of any labels suppress each other.
    """
    return order[boxes.survivors(dets_sorted[:, :-1] if multi_label else dets_sorted, iou_threshold)]


def iou3d_boxes_overlap_bev_forward(a: Tensor, b: Tensor, out: Tensor) -> None:
    fill_areas(out, a, b)


def iou3d_nms3d_forward(box7: Tensor, keep: Tensor, count: Tensor, nms_overlap_thresh: float) -> None:
    count.fill_(list_kept(box7, keep, nms_overlap_thresh, turned=True))


def iou3d_nms3d_normal_forward(box7: Tensor, keep: Tensor, count: Tensor, nms_overlap_thresh: float) -> None:
    count.fill_(list_kept(box7, keep, nms_overlap_thresh, turned=False))


def _centred(box7: Tensor) -> Tensor:
    """Boxes with z at their centre, from mmcv's with z at their bottom.

    The centre needs more digits, or the bottom and the top would move.
    """
    rows_of("boxes", tuple(box7.shape), BOX)
    box7 = widest(box7)
    return torch.cat([box7[:, :2], box7[:, 2:3] + box7[:, 5:6] / 2, box7[:, 3:]], 1)


def points_in_boxes_cpu_forward(box7: Tensor, points: Tensor, out: Tensor) -> None:
    fill(out, boxes.contain(_centred(box7), points))


def points_in_boxes_part_forward(box7: Tensor, points: Tensor, out: Tensor) -> None:
    for own_boxes, own_points, own_out in zip(box7, points, out, strict=True):
        fill(own_out, first_boxes(_centred(own_boxes), own_points, 0.0))


def points_in_boxes_all_forward(box7: Tensor, points: Tensor, out: Tensor) -> None:
    for own_boxes, own_points, own_out in zip(box7, points, out, strict=True):
        fill(own_out, boxes.contain(_centred(own_boxes), own_points).T)


def roipoint_pool3d_forward(points: Tensor, box7: Tensor, features: Tensor, out: Tensor, empty: Tensor) -> None:
    centred = _centred(box7.flatten(0, -2)).view(box7.shape)
    box_pooling.pool_points(points, centred, features, out, empty, margin=0.0)


def roiaware_pool3d_forward(
    box7: Tensor, points: Tensor, features: Tensor, argmax: Tensor, lists: Tensor, out: Tensor, pool_method: int
) -> None:
    box_pooling.pool_cells(_centred(box7), points, features, argmax, lists, out, pool_method, margin=0.0)


def roiaware_pool3d_backward(lists: Tensor, argmax: Tensor, grad: Tensor, out: Tensor, pool_method: int) -> None:
    box_pooling.pool_cells_grad(lists, argmax, grad, out, pool_method)
