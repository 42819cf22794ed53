"""OpenPCDet's `roipoint_pool3d_cuda`, which lists the points in each of PointRCNN's boxes."""

from torch import Tensor

from oddconv.compat.box_pooling import pool_points
from oddconv.compat.libraries.openpcdet import MARGIN

__all__ = ["forward"]


def forward(points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor) -> int:
    pool_points(points, boxes, features, out, empty, MARGIN)
    return 1
