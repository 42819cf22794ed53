"""Rotated boxes on tensors of any device, by the rules of `oddconv.boxes`. They have no gradients."""

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.models import schema
from oddconv.ops.boxes import CONTAIN, NMS, OVERLAP, RECTANGLE, BoxProblem, rows_of
from oddconv.torch import export
from oddconv.torch.engine.library import Op
from oddconv.torch.widths import check_real, computing_dtype, real_floats, widened

__all__ = ["contain", "nms", "overlap"]


def _exported_overlap(p: BoxProblem, a: Tensor, b: Tensor) -> Tensor:
    return export.node(schema.BOX_OVERLAP, [a, b], a.dtype, p.out_shape, paired=int(p.paired))


def _exported_nms(p: BoxProblem, boxes: Tensor) -> Tensor:
    threshold = torch.tensor(p.threshold, dtype=torch.float64)
    return export.node(schema.ROTATED_NMS, [boxes[None], threshold], torch.bool, (1, p.rows))[0]


_overlap = Op("boxes_overlap", OVERLAP, exported=_exported_overlap)
_nms = Op("boxes_nms", NMS, exported=_exported_nms)
_contain = Op("boxes_contain", CONTAIN)


def overlap(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """The intersection areas of rotated rectangles, each (x, y, dx, dy, heading in radians).

    Args:
        a: Rectangles, [n, 5].
        b: Rectangles, [m, 5].
        paired: Whether to compare row i of `a` with row i of `b` only. Then m must equal n.

    Returns:
        Areas, [n, m], or [n] if `paired`.

    >>> import torch
    >>> import oddconv.torch
    >>> a = torch.tensor([[0.0, 0, 2, 2, 0]])
    >>> b = torch.tensor([[1.0, 0, 2, 2, 0], [9, 9, 2, 2, 0]])
    >>> oddconv.torch.boxes.overlap(a, b)
    tensor([[2., 0.]])
    """
    return _overlap(real_floats(a=a, b=b), {"paired": bool(paired)})


def survivors(boxes: Tensor, threshold: float) -> Tensor:
    """A mask [n] of the rectangles that non-maximum suppression keeps. `boxes` [n, 5] are sorted by falling score."""
    return _nms(real_floats(boxes=boxes), {"threshold": float(threshold)})


def ranking(scores: Tensor, nan_first: bool = False) -> Tensor:
    """The rows of `scores` [n] from the highest to the lowest. Equal scores keep their order."""
    if export.active():
        return _exported_ranking(scores, nan_first)
    if scores.is_floating_point() and not nan_first:
        return (-scores).argsort(stable=True)
    return scores.argsort(stable=True, descending=True)


def _exported_ranking(scores: Tensor, nan_first: bool) -> Tensor:
    """A sort becomes ONNX's `TopK`, which is stable but has no rule for NaN. So a second sort moves those."""
    if not scores.is_floating_point():
        return scores.long().sort(descending=True).indices
    scores = widened(scores)
    missing = scores.isnan()
    order = scores.masked_fill(missing, 0).sort(descending=True).indices
    return order.index_select(0, missing.float().index_select(0, order).sort(descending=nan_first).indices)


def surviving_rows(boxes: Tensor, order: Tensor, threshold: float) -> Tensor:
    """Those of `order`, rows of `boxes` [n, 5] from the best to the worst, that non-maximum suppression keeps."""
    return order.index_select(0, survivors(boxes.index_select(0, order), threshold).nonzero()[:, 0])


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Non-maximum suppression of rotated rectangles.

    Args:
        boxes: Rectangles (x, y, dx, dy, heading in radians), [n, 5].
        scores: [n]. Equal scores keep their order, and NaN comes last.
        threshold: A rectangle is dropped if its intersection over union with a kept one is above this.

    Returns:
        The indices of the kept rows, by falling score.

    >>> import torch
    >>> import oddconv.torch
    >>> boxes = torch.tensor([[0, 0, 2, 2, 0], [0.1, 0, 2, 2, 0], [9, 9, 2, 2, 0]])
    >>> oddconv.torch.boxes.nms(boxes, torch.tensor([0.8, 0.9, 0.7]), threshold=0.5)
    tensor([1, 2])
    """
    check_real(boxes=boxes, scores=scores)
    boxes = boxes.detach().to(computing_dtype(boxes))
    expect_shape("scores", scores.shape, (rows_of("boxes", tuple(boxes.shape), RECTANGLE),), "one for each box")
    if scores.device != boxes.device:
        raise ValueError(f"scores is on {scores.device} but boxes is on {boxes.device}; move it there")
    return surviving_rows(boxes, ranking(scores), threshold)


def contain_with_margin(boxes: Tensor, points: Tensor, margin: float) -> Tensor:
    return _contain(real_floats(boxes=boxes, points=points), {"margin": margin})


def contain(boxes: Tensor, points: Tensor) -> Tensor:
    """Which points lie in which rotated boxes. A box's top and bottom belong to it, and its sides do not.

    Args:
        boxes: Boxes (x, y, z, dx, dy, dz, heading in radians) about their centres, [n, 7].
        points: Points (x, y, z), [m, 3].

    Returns:
        Booleans, [n, m].

    >>> import torch
    >>> import oddconv.torch
    >>> box = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]])
    >>> oddconv.torch.boxes.contain(box, torch.tensor([[0.5, 0, 0], [3, 0, 0]]))
    tensor([[ True, False]])
    """
    return contain_with_margin(boxes, points, 0.0)
