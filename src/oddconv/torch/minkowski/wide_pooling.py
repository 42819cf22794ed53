"""Pooling over a window of very many taps, in memory that follows the sites and in time that follows the pairs.

No pair is kept. A sum's gradient lists them again from the other side, and a maximum's needs only the winners.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.functional import embedding_bag

from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.ops.indices import Indices
from oddconv.ops.sparse_pool import Mode
from oddconv.torch.minkowski.lookups import numbered
from oddconv.torch.minkowski.pairs import in_box
from oddconv.torch.minkowski.reductions import widened
from oddconv.torch.minkowski.regions import Box


@torch.compiler.disable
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


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, sites: Indices, targets: Indices, boxes: Sequence[Box]) -> Tensor:
        vars(ctx)["way_back"] = targets, sites, [box.mirrored() for box in boxes]
        values = values.detach().contiguous()
        out = values.new_zeros(len(targets.array), values.shape[1])
        for box in boxes:
            for part in in_box(sites.array, targets.array, box):
                out[part.targets] += embedding_bag(part.rows, values, part.starts, mode="sum", include_last_offset=True)
        return out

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
    best = ranks.new_zeros(len(targets.array), values.shape[1])
    for box in boxes:
        for part in in_box(sites.array, targets.array, box):
            found = embedding_bag(part.rows, ranks, part.starts, mode="max", include_last_offset=True)
            best[part.targets] = torch.maximum(best[part.targets], found)
    return rows.gather(0, best.long())
