"""What changes in OpenPCDet's `iou3d_nms_utils`, where its extension is ours.

Its Python makes tensors on the GPU by name, and sizes them by counts that an exporter cannot leave free. These
stand-ins give the same results on any device, and export.
"""

import sys
from types import ModuleType

from torch import Tensor

from oddconv.compat.changes import Changes
from oddconv.compat.footprints import fill_ious, footprints, kept_rows
from oddconv.compat.libraries.openpcdet import OVERLAP_EXTENSION
from oddconv.compat.module import is_ours
from oddconv.torch.widths import computing_dtype


def nms_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **kwargs: object
) -> tuple[Tensor, None]:
    """The kept rows of `boxes` [n, 7], by falling score. Callers pass their whole NMS configuration as `kwargs`."""
    return kept_rows(footprints(boxes), scores, thresh, pre_maxsize), None


def nms_normal_gpu(boxes: Tensor, scores: Tensor, thresh: float, **kwargs: object) -> tuple[Tensor, None]:
    """`nms_gpu` that ignores the boxes' headings."""
    return kept_rows(footprints(boxes, turned=False), scores, thresh), None


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """The IoU, seen from above, of each of `boxes_a` [n, 7] with each of `boxes_b` [m, 7]: [n, m]."""
    ious = boxes_a.new_empty((boxes_a.shape[0], boxes_b.shape[0]), dtype=computing_dtype(boxes_a, boxes_b))
    fill_ious(ious, footprints(boxes_a), footprints(boxes_b), paired=False)
    return ious


def patch_utils(utils: ModuleType, changes: Changes) -> None:
    if is_ours(sys.modules.get(OVERLAP_EXTENSION)):
        for ours in (nms_gpu, nms_normal_gpu, boxes_iou_bev):
            changes.set(utils, ours.__name__, ours)
