"""The points in boxes of OpenPCDet's `roiaware_pool3d_cuda`. Each function has its own margin."""

from torch import Tensor

from oddconv.compat.footprints import fill, first_boxes
from oddconv.compat.libraries.openpcdet import MARGIN
from oddconv.torch.boxes import contain_with_margin

__all__ = ["points_in_boxes_cpu", "points_in_boxes_gpu"]


def points_in_boxes_cpu(box7: Tensor, points: Tensor, out: Tensor) -> int:
    fill(out, contain_with_margin(box7, points, 1e-2))
    return 1


def points_in_boxes_gpu(box7: Tensor, points: Tensor, out: Tensor) -> int:
    for own_boxes, own_points, own_out in zip(box7, points, out, strict=True):
        fill(own_out, first_boxes(own_boxes, own_points, MARGIN))
    return 1
