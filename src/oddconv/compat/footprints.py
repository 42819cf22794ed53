"""What mmcv's and OpenPCDet's functions on 3-D boxes share.

Boxes meet boxes or points a block at a time, so that nothing but the result has an entry for every pair.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.ops.boxes import BOX, POINT, RECTANGLE, rows_of
from oddconv.torch import boxes, export
from oddconv.torch.widths import widest

_SIDE = 512  # of a square block of IoUs
_RANKS = 255  # boxes that a byte can number
_FLAGS = 1 << 22  # in a block of boxes by points


def footprints(box7: Tensor, turned: bool = True) -> Tensor:
    """The rectangles seen from above, with their headings or without."""
    rows_of("boxes", tuple(box7.shape), BOX)
    return torch.cat([box7[:, :2], box7[:, 3:5], box7[:, 6:] if turned else torch.zeros_like(box7[:, 6:])], 1)


def _spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


def _check_size(out: Tensor, *shape: int) -> None:
    """Refuse an output with the wrong number of elements. It may be flat, or have an axis of one."""
    if out.numel() != math.prod(shape):
        raise ValueError(f"the output has shape {tuple(out.shape)}, but the result has {shape}")


def _check_fractions(out: Tensor) -> None:
    if not out.is_floating_point():
        raise TypeError(f"the output is {out.dtype}, which cannot hold fractions; convert the boxes with .double()")


def fill(out: Tensor, values: Tensor) -> None:
    """Copy `values` into the caller's tensor, whatever its shape."""
    _check_size(out, *values.shape)
    out.copy_(values.reshape(out.shape))


def fill_areas(out: Tensor, a: Tensor, b: Tensor, paired: bool = False) -> None:
    """Fill `out` with the areas that the footprints of two lists of boxes share."""
    _check_fractions(out)
    first = footprints(a)
    areas = boxes.overlap(widest(first) if out.dtype == torch.float64 else first, footprints(b), paired=paired)
    fill(out, areas)
    if out.dtype == torch.float16 and not export.active() and out.isinf().any():
        raise ValueError(f"an area of {areas.max():g} does not fit a float16 output; convert the boxes with .float()")


def _ious(a: Tensor, b: Tensor, paired: bool, of_first: bool) -> Tensor:
    shared = boxes.overlap(a, b, paired=paired)
    first = a[:, 2] * a[:, 3] if paired else a[:, 2:3] * a[:, 3:4]
    whole = first if of_first else (first + b[:, 2] * b[:, 3]).sub_(shared)
    return shared.div_(whole).nan_to_num_(0, 0, 0).abs_()  # an empty rectangle's own area may be 0, negative or NaN


def fill_ious(out: Tensor, a: Tensor, b: Tensor, paired: bool, of_first: bool = False) -> None:
    """Fill `out` with the share of two rectangles' union, or of the first, that both cover."""
    _check_fractions(out)
    rows = rows_of("a", tuple(a.shape), RECTANGLE)
    columns = rows_of("b", tuple(b.shape), RECTANGLE)
    a = widest(a.detach())
    b = widest(b.detach())
    if paired or export.active() or rows * columns <= _SIDE**2:
        fill(out, _ious(a, b, paired, of_first))
        return
    _check_size(out, rows, columns)
    for down in _spans(rows, max(_SIDE, _SIDE**2 // columns)):
        for across in _spans(columns, max(_SIDE, _SIDE**2 // rows)):
            out.view(rows, columns)[down, across] = _ious(a[down], b[across], paired, of_first)


def list_kept(box7: Tensor, keep: Tensor, threshold: float, turned: bool) -> int:
    """NMS on boxes sorted by falling score. It writes the kept rows to the start of `keep`, and returns how many."""
    rows = boxes.survivors(footprints(box7, turned), threshold).nonzero()[:, 0]
    keep[: len(rows)] = rows
    return len(rows)


def kept_rows(rectangles: Tensor, scores: Tensor, threshold: float, most: int | None = None) -> Tensor:
    """NMS on the `most` best of `rectangles` [n, 5]. NaN is the highest score, as it is to the clients' own sorts."""
    expect_shape("scores", scores.shape, (rows_of("boxes", tuple(rectangles.shape), RECTANGLE),), "one for each box")
    order = boxes.ranking(scores, nan_first=True)
    return boxes.surviving_rows(rectangles, order if most is None else order[:most], threshold)


def first_boxes(box7: Tensor, points: Tensor, margin: float) -> Tensor:
    """For each of `points` [m, 3], the first of `box7` [n, 7] that holds it, or -1: int32 [m]."""
    count = rows_of("boxes", tuple(box7.shape), BOX)
    first = points.new_full((rows_of("points", tuple(points.shape), POINT),), -1, dtype=torch.int32)
    ranks = torch.arange(_RANKS, 0, -1, dtype=torch.uint8, device=points.device)[:, None]
    for some in _spans(len(points), _FLAGS // min(count + 1, _RANKS)):
        for start in reversed(range(0, count, _RANKS)):
            inside = boxes.contain_with_margin(box7[start : start + _RANKS], points[some], margin).view(torch.uint8)
            best = inside.mul_(ranks[: len(inside)]).amax(0)  # which is vectorised, as `argmax` is not
            first[some] = torch.where(best > 0, start + _RANKS - best.int(), first[some])
    return first
