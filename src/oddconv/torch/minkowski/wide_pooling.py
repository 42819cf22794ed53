"""Pooling over a window of very many taps, in memory that follows the sites.

Up to some thousand taps, their table is made a slice at a time. Beyond that the pairs that exist are listed, in time
that follows their number. Neither is kept: a sum's gradient finds them again from the other side, and a maximum's
needs only the winners.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.functional import embedding_bag

from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.ops.indices import Indices
from oddconv.ops.sparse_pool import Mode
from oddconv.torch.minkowski.lookups import look_up, numbered
from oddconv.torch.minkowski.pairs import in_box
from oddconv.torch.minkowski.reductions import widened
from oddconv.torch.minkowski.regions import Box
from oddconv.torch.sparse_core import custom_ops

LISTED_TAPS = 2**11  # up to which looking each one up is quicker than searching for the pairs
_TAPS_AT_ONCE = 2**7


@torch.compiler.disable  # type: ignore[untyped-decorator]
def pool(features: Tensor, sites: Indices, targets: Indices, boxes: Sequence[Box], mode: Mode) -> Tensor:
    """[targets, C], from the `features` [sites, C] that lie in the boxes round each target. With none it is zero."""
    values = widened(features)
    if mode == "max":
        out = with_zero_row(values, values.dtype).gather(0, _winners(values.detach(), sites, targets, boxes))
    elif mode == "sum":
        out = _Sums.apply(values, sites, targets, boxes)
    else:
        sums = _Sums.apply(torch.constant_pad_nd(values, (0, 1), 1), sites, targets, boxes)
        out = sums[:, :-1] / sums[:, -1:].detach().clamp(min=1)
    return out.to(features.dtype)


def _reduced(
    values: Tensor, sites: Indices, targets: Indices, boxes: Sequence[Box], mode: Literal["sum", "max"]
) -> Tensor:
    """With no gradient. For a maximum the values must be positive."""
    out = values.new_zeros(len(targets.array), values.shape[1])
    combine = torch.add if mode == "sum" else torch.maximum
    for box in boxes:
        if math.prod(box.taps) > LISTED_TAPS:
            for part in in_box(sites.array, targets.array, box):
                found = embedding_bag(part.rows, values, part.starts, mode=mode, include_last_offset=True)
                out[part.targets] = combine(out[part.targets], found)
            continue
        offsets = box.offsets()
        length = _TAPS_AT_ONCE * len(box.taps)
        for start in range(0, len(offsets), length):
            table = look_up(sites, None if targets is sites else targets, offsets[start : start + length])
            out = combine(out, custom_ops.sparse_pool({"features": values, "table": table}, {"mode": mode}))
    return out


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, sites: Indices, targets: Indices, boxes: Sequence[Box]) -> Tensor:
        vars(ctx)["way_back"] = targets, sites, [box.mirrored() for box in boxes]
        return _reduced(values.detach().contiguous(), sites, targets, boxes, "sum")

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Sums.apply(grad, *vars(ctx)["way_back"]), None, None, None


def _winners(values: Tensor, sites: Indices, targets: Indices, boxes: Sequence[Box]) -> Tensor:
    """[targets, C]: the row of each maximum, or the number of rows where there is none.

    The maximum is taken of each value's rank in its channel, which names its row. As in a table, NaN ranks highest, and
    of equal values in a cube the one at the first tap.
    """
    by_tap = numbered(values)
    for axis in sites.array.T[1:]:
        by_tap = by_tap[axis[by_tap].argsort(stable=True, descending=True)]
    rising = by_tap[values[by_tap].T.contiguous().argsort(dim=1, stable=True)].T
    rows = torch.constant_pad_nd(rising, (0, 0, 1, 0), len(values))  # by rank, where 0 is that of an empty window
    exact = torch.float32 if len(values) < 2**24 else torch.float64
    ranks = values.new_empty(values.shape, dtype=exact)
    ranks.scatter_(0, rising, (numbered(values) + 1).to(exact)[:, None].expand_as(ranks))
    return rows.gather(0, _reduced(ranks, sites, targets, boxes, "max").long())
