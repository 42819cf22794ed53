"""Part-A2's pooling into the cells of boxes, in OpenPCDet's `roiaware_pool3d_cuda`."""

from torch import Tensor

from oddconv.compat.box_pooling import pool_cells, pool_cells_grad
from oddconv.compat.libraries.openpcdet import MARGIN

__all__ = ["backward", "forward"]


def forward(
    boxes: Tensor, points: Tensor, features: Tensor, argmax: Tensor, lists: Tensor, out: Tensor, method: int
) -> int:
    pool_cells(boxes, points, features, argmax, lists, out, method, MARGIN)
    return 1


def backward(lists: Tensor, argmax: Tensor, grad: Tensor, out: Tensor, method: int) -> int:
    pool_cells_grad(lists, argmax, grad, out, method)
    return 1
