"""Rotated boxes on tensors of any device, by the rules of `oddconv.boxes`. They have no gradients."""

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.ops.boxes import CONTAIN, NMS, OVERLAP, RECTANGLE, rows_of
from oddconv.torch.engine.library import Op
from oddconv.torch.widths import computing_dtype

__all__ = ["contain", "nms", "overlap"]

_overlap, _nms, _contain = Op("boxes_overlap", OVERLAP), Op("boxes_nms", NMS), Op("boxes_contain", CONTAIN)


def _check_real(**operands: Tensor) -> None:
    for name, x in operands.items():
        if not isinstance(x, Tensor) or x.is_complex() or x.dtype == torch.bool:
            raise TypeError(f"{name} must be a tensor of real numbers, got {getattr(x, 'dtype', type(x).__name__)}")


def _floats(**operands: Tensor) -> dict[str, Tensor]:
    """Detached, and in one dtype that holds them all. It is at least float32, since areas outgrow float16."""
    _check_real(**operands)
    dtype = computing_dtype(*operands.values())
    return {name: x.detach().to(dtype) for name, x in operands.items()}


def overlap(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """The area that each rectangle of `a` [n, 5] shares with each of `b` [m, 5]: [n, m], or row by row [n]."""
    areas: Tensor = _overlap(_floats(a=a, b=b), {"paired": bool(paired)})
    return areas


def survivors(boxes: Tensor, threshold: float) -> Tensor:
    """Whether each rectangle is kept, where they come by falling score."""
    kept: Tensor = _nms(_floats(boxes=boxes), {"threshold": float(threshold)})
    return kept


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The rows of `boxes` [n, 5] that are kept, by falling score, with ties in their order and NaN last."""
    boxes = _floats(boxes=boxes)["boxes"]
    _check_real(scores=scores)
    expect_shape("scores", scores.shape, (rows_of("boxes", tuple(boxes.shape), RECTANGLE),), "one for each box")
    if scores.device != boxes.device:
        raise ValueError(f"scores is on {scores.device} but boxes is on {boxes.device}; move it there")
    if scores.is_floating_point():
        order = (-scores).argsort(stable=True)
    else:
        order = scores.argsort(stable=True, descending=True)
    return order[survivors(boxes[order], threshold)]


def contain_with_margin(boxes: Tensor, points: Tensor, margin: float) -> Tensor:
    inside: Tensor = _contain(_floats(boxes=boxes, points=points), {"margin": margin})
    return inside


def contain(boxes: Tensor, points: Tensor) -> Tensor:
    """Whether each of `boxes` [n, 7] holds each of `points` [m, 3]: bool [n, m]."""
    return contain_with_margin(boxes, points, 0.0)
