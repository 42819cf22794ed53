"""Rotated boxes on tensors of any device, by the rules of `oddconv.boxes`. They have no gradients."""

import functools

import torch
from torch import Tensor

from oddconv.ops.boxes import CONTAIN, NMS, OVERLAP, RECTANGLE, rows_of
from oddconv.ops.checks import expect_shape
from oddconv.torch.library import Op

__all__ = ["contain", "nms", "overlap"]

_overlap, _nms, _contain = Op("boxes_overlap", OVERLAP), Op("boxes_nms", NMS), Op("boxes_contain", CONTAIN)


def _floats(**operands: Tensor) -> dict[str, Tensor]:
    """Detached, and in one dtype. Integers count as PyTorch's default."""
    for name, x in operands.items():
        if not isinstance(x, Tensor) or x.is_complex() or x.dtype == torch.bool:
            raise TypeError(f"{name} must be a tensor of real numbers, got {getattr(x, 'dtype', type(x).__name__)}")
    kinds = [x.dtype if x.is_floating_point() else torch.get_default_dtype() for x in operands.values()]
    return {name: x.detach().to(functools.reduce(torch.promote_types, kinds)) for name, x in operands.items()}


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
    boxes, scores = _floats(boxes=boxes)["boxes"], _floats(scores=scores)["scores"]
    expect_shape("scores", scores.shape, (rows_of("boxes", tuple(boxes.shape), RECTANGLE),), "one for each box")
    if scores.device != boxes.device:
        raise ValueError(f"scores is on {scores.device} but boxes is on {boxes.device}; move it there")
    order = (-scores).argsort(stable=True)
    return order[survivors(boxes[order], threshold)]


def contain_with_margin(boxes: Tensor, points: Tensor, margin: float) -> Tensor:
    inside: Tensor = _contain(_floats(boxes=boxes, points=points), {"margin": margin})
    return inside


def contain(boxes: Tensor, points: Tensor) -> Tensor:
    """Whether each of `boxes` [n, 7] holds each of `points` [m, 3]: bool [n, m]."""
    return contain_with_margin(boxes, points, 0.0)
