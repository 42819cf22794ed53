"""What mmcv's and OpenPCDet's functions on 3-D boxes share."""

import torch
from torch import Tensor

from oddconv.ops.boxes import BOX, rows_of
from oddconv.torch import boxes


def footprints(box7: Tensor, turned: bool = True) -> Tensor:
    """The rectangles seen from above, with their headings or without."""
    rows_of("boxes", tuple(box7.shape), BOX)
    return torch.cat([box7[:, :2], box7[:, 3:5], box7[:, 6:] if turned else torch.zeros_like(box7[:, 6:])], 1)


def fill(out: Tensor, values: Tensor) -> None:
    """The caller's tensor may be flat, or have an axis of one."""
    if out.numel() != values.numel():
        raise ValueError(f"the output has shape {tuple(out.shape)}, but the result has {tuple(values.shape)}")
    out.copy_(values.reshape(out.shape))


def over_union(a: Tensor, b: Tensor, paired: bool, of_first: bool = False) -> Tensor:
    """The share of two rectangles' union, or of the first, that both cover."""
    shared = boxes.overlap(a, b, paired=paired)
    first, second = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
    first = first if paired else first[:, None]
    return torch.where(shared > 0, shared / (first if of_first else first + second - shared), 0)


def list_kept(box7: Tensor, keep: Tensor, threshold: float, turned: bool) -> int:
    """For boxes by falling score: start `keep` with the rows that are kept, and count them."""
    rows = boxes.survivors(footprints(box7, turned), threshold).nonzero()[:, 0]
    keep[: len(rows)] = rows
    return len(rows)


def first_box(inside: Tensor) -> Tensor:
    """From bool [boxes, points], each point's first box or -1."""
    return torch.cat([~inside.any(0, keepdim=True), inside]).byte().argmax(0) - 1
