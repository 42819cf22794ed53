"""OpenPCDet's `iou3d_nms_cuda`. Results go into the last tensor, and the functions return 1, as the originals do."""

from torch import Tensor

from oddconv.compat.footprints import fill_areas, fill_ious, footprints, list_kept

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]


def boxes_overlap_bev_gpu(a: Tensor, b: Tensor, out: Tensor) -> int:
    fill_areas(out, a, b)
    return 1


def paired_boxes_overlap_bev_gpu(a: Tensor, b: Tensor, out: Tensor) -> int:
    fill_areas(out, a, b, paired=True)
    return 1


def boxes_iou_bev_gpu(a: Tensor, b: Tensor, out: Tensor) -> int:
    fill_ious(out, footprints(a), footprints(b), paired=False)
    return 1


def boxes_aligned_iou_bev_cpu(a: Tensor, b: Tensor, out: Tensor) -> int:
    fill_ious(out, footprints(a), footprints(b), paired=True)
    return 1


def nms_gpu(box7: Tensor, keep: Tensor, threshold: float) -> int:
    """NMS on boxes sorted by falling score. It writes the kept rows to `keep`, and returns how many there are."""
    return list_kept(box7, keep, threshold, turned=True)


def nms_normal_gpu(box7: Tensor, keep: Tensor, threshold: float) -> int:
    """`nms_gpu` that ignores the boxes' headings."""
    return list_kept(box7, keep, threshold, turned=False)


boxes_aligned_overlap_bev_gpu = paired_boxes_overlap_bev_gpu
boxes_iou_bev_cpu = boxes_iou_bev_gpu
