"""Stand-ins for the Python of mmcv's rotated NMS, where its extension is ours.

That Python leaves the order of equal scores to PyTorch's unstable sort, and asks for counts that an exporter cannot
leave free. Here equal scores keep their order, on every device and in an exported model.
"""

import torch
from torch import Tensor

from oddconv.compat.footprints import footprints, kept_rows
from oddconv.torch import export


def nms_rotated(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None, clockwise: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The kept ones of `dets` [n, 5] with their scores, [k, 6], and their rows.

    As in mmcv, `labels` changes nothing, and no boxes give `(dets, None)`. An exported model then gives empty results.
    """
    if not export.active() and dets.shape[0] == 0:
        return dets, None
    rows = kept_rows(dets if clockwise else torch.cat([dets[:, :-1], -dets[:, -1:]], 1), scores, iou_threshold)
    return torch.cat([dets.index_select(0, rows), scores.index_select(0, rows)[:, None]], 1), rows


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The kept rows of `boxes` [n, 7], by falling score."""
    return kept_rows(footprints(boxes), scores, iou_threshold)


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`nms3d` that ignores the boxes' headings."""
    return kept_rows(footprints(boxes, turned=False), scores, iou_threshold)
