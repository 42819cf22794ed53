"""Rulebooks by `torch.searchsorted`, all taps at once.

coords [n, 1 + rank] -> sorted keys [n], int64; with the output sites [m, 1 + rank] -> table [taps, m], int32, of input
rows or -1.
"""

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.kernels.gpu.rulebook import sites
from oddconv.kernels.gpu.rulebook.sites import NO_SITE, Index
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import RulebookProblem, centre_tap
from oddconv.ops.table import Rulebook


def _linked_keys(p: RulebookProblem, coords: Tensor, upwards: bool, extent: Shape) -> Tensor:
    """[taps, n]: the key of the cell that each tap links each site to, in a grid of `extent`."""
    w = p.window
    batch, *axes = coords.long().unbind(1)
    keys = batch[None]
    valid = torch.ones_like(batch, dtype=torch.bool)[None]
    for axis, position in enumerate(axes):
        stride = w.stride[axis]
        taps = torch.arange(w.kernel[axis], device=coords.device)[:, None] * w.dilation[axis] - w.pad_begin[axis]
        linked = position * stride + taps if upwards else (position - taps) // stride
        found = (linked >= 0) & (linked < extent[axis])
        if not upwards:
            found &= linked * stride + taps == position
        keys = (keys[:, None] * extent[axis] + linked).flatten(0, 1)
        valid = (valid[:, None] & found).flatten(0, 1)
    return torch.where(valid, keys, NO_SITE)


def _survey(coords: Tensor, batch: int, size: Shape) -> sites.Survey:
    keys, rows = sites.keys_of(coords, size).sort(stable=True)
    low, high = coords.aminmax(dim=0)
    repeats = (keys[1:] == keys[:-1]).any().to(coords.dtype)
    repeated, *bounds = torch.cat([repeats[None], low, high]).tolist()  # the one synchronisation
    lowest = min(bounds[: len(low)])
    last_batch, *highest = bounds[len(low) :]
    extent = tuple(max(n, last + 1) for n, last in zip(size, highest, strict=True))
    return sites.Survey(keys, rows, extent, bool(repeated), invalid=lowest < 0 or last_batch >= batch)


def _reach(p: RulebookProblem, coords: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys and the coordinates of a strided or transposed layer's output sites."""
    reached = _linked_keys(p, coords, not p.reads_finer, p.out_size)
    keys = torch.unique(torch.cat([reached.flatten(), reached.new_full((1,), NO_SITE)]))[:-1]
    rest = keys
    axes = []
    for size in reversed(p.out_size):
        axes.append(rest % size)
        rest = rest // size
    return keys, torch.stack([rest, *reversed(axes)], 1).to(coords.dtype)


def _look_up(p: RulebookProblem, index: Index, outputs: Tensor, order: Tensor | None) -> Tensor:
    """The table [taps, outputs]: the input row that each tap of each output reads, or -1."""
    wanted = _linked_keys(p, outputs, p.reads_finer, index.extent).contiguous()
    if p.rows == 0:
        return torch.full_like(wanted, -1, dtype=torch.int32)
    place = torch.searchsorted(index.keys, wanted).clamp_(max=p.rows - 1)
    table = torch.where(index.keys[place] == wanted, place if index.rows is None else index.rows[place], -1).int()
    if p.kind == "submanifold":
        table[centre_tap(p.kind, p.window.kernel)] = torch.arange(p.rows, device=table.device)
    return table


def forward(p: RulebookProblem, coords: Indices, targets: Indices | None = None) -> tuple[Indices, Rulebook]:
    return sites.build(p, coords, targets, sites.Steps(_survey, _reach, _look_up))
