"""Stand-ins for the Python with which mmcv calls its extension, where that extension is ours.

Ours takes CPU tensors and half types, which that Python was not written for: it asks for the current GPU, and it adds
and multiplies in the dtype that it is given.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oddconv.compat.libraries.mmcv import boxes as mmcv_boxes
from oddconv.torch.widths import computing_dtype, widened, widest


def _check_batches(points: Tensor, boxes: Tensor) -> None:
    if points.dim() != 3 or boxes.dim() != 3 or len(points) != len(boxes):
        raise ValueError(
            f"points must be (B, M, 3) and boxes (B, T, 7), got {tuple(points.shape)} and {tuple(boxes.shape)}"
        )


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """For each of `points` [B, M, 3], the first of `boxes` [B, T, 7] that holds it, or -1: int32 [B, M]."""
    _check_batches(points, boxes)
    out = points.new_empty(points.shape[:2], dtype=torch.int32)
    mmcv_boxes.points_in_boxes_part_forward(boxes, points, out)
    return out


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """1 where a box holds a point, and otherwise 0: int32 [B, M, T]."""
    _check_batches(points, boxes)
    out = points.new_empty((*points.shape[:2], boxes.shape[1]), dtype=torch.int32)
    mmcv_boxes.points_in_boxes_all_forward(boxes, points, out)
    return out


def points_in_boxes_cpu(points: Tensor, boxes: Tensor) -> Tensor:
    """`points_in_boxes_all`, stored box by box. The original rounds its operands to float32."""
    _check_batches(points, boxes)
    out = points.new_empty((*boxes.shape[:2], points.shape[1]), dtype=torch.int32)
    for own_boxes, own_points, own_out in zip(boxes, points, out, strict=True):
        mmcv_boxes.points_in_boxes_cpu_forward(own_boxes, own_points, own_out)
    return out.mT


def for_boxes_iou3d(original: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Wrap `boxes_iou3d` to compute in at least float32, since it multiplies the boxes' sides."""

    @functools.wraps(original)
    def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
        dtype = computing_dtype(boxes_a, boxes_b)
        ious = original(boxes_a.to(dtype), boxes_b.to(dtype))
        given = torch.result_type(boxes_a, boxes_b)
        return ious.to(given) if given.is_floating_point else ious

    return boxes_iou3d


def for_batched_nms(original: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Wrap `batched_nms` to compute in at least float32.

    It keeps classes apart by adding a multiple of the largest coordinate to their boxes.
    """

    @functools.wraps(original)
    def batched_nms(boxes: Tensor, scores: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        detections, kept = original(widened(boxes), widened(scores), *args, **kwargs)
        return detections.to(torch.result_type(boxes, scores)), kept

    return batched_nms


def for_focal_loss(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `sigmoid_focal_loss` to compute in at least float32, since it sums the losses before it divides."""

    def sigmoid_focal_loss(input: Tensor, *args: Any) -> Tensor:
        return original(widened(input), *args).to(input.dtype)

    return sigmoid_focal_loss


def for_diff_iou(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `diff_iou_rotated_2d` or `_3d` to compute in float64.

    In float32 it loses corners that lie on the other box's side, and with them whole triangles of the shared area.
    """

    @functools.wraps(original)
    def diff_iou_rotated(*args: Tensor, **kwargs: Tensor) -> Tensor:
        ious = original(*map(widest, args), **{name: widest(boxes) for name, boxes in kwargs.items()})
        given = torch.result_type(*args, *kwargs.values())
        return ious.to(given) if given.is_floating_point else ious

    return diff_iou_rotated
