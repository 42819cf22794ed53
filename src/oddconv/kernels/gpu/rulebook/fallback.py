"""Rulebooks by `torch.searchsorted`, all taps at once."""

import torch
from torch import Tensor

from oddconv.kernels.gpu import sites
from oddconv.kernels.gpu.sites import NO_SITE, Index
from oddconv.ops.checks import Shape
from oddconv.ops.rulebook import Rulebook, RulebookProblem


def _linked_keys(p: RulebookProblem, coords: Tensor, upwards: bool, extent: Shape) -> Tensor:
    """[taps, n]: the key of the cell that each tap links each site to, in a grid of `extent`."""
    w, (batch, *axes) = p.window, coords.long().unbind(1)
    keys, valid = batch[None], torch.ones_like(batch, dtype=torch.bool)[None]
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


def _reach(p: RulebookProblem, coords: Tensor) -> Tensor:
    keys = _linked_keys(p, coords, not sites.reads_finer(p), p.out_size)
    return torch.cat([keys.flatten(), keys.new_full((1,), NO_SITE)])


def _decode(p: RulebookProblem, keys: Tensor, dtype: torch.dtype) -> Tensor:
    axes = []
    for size in reversed(p.out_size):
        axes.append(keys % size)
        keys = keys // size
    return torch.stack([keys, *reversed(axes)], 1).to(dtype)


def _look_up(p: RulebookProblem, index: Index, outputs: Tensor, order: Tensor | None) -> Tensor:
    wanted = _linked_keys(p, outputs, sites.reads_finer(p), index.extent).contiguous()
    if p.rows == 0:
        return torch.full_like(wanted, -1, dtype=torch.int32)
    place = torch.searchsorted(index.keys, wanted).clamp_(max=p.rows - 1)
    table = torch.where(index.keys[place] == wanted, place if index.rows is None else index.rows[place], -1).int()
    if p.kind == "submanifold":
        table[sites.centre_tap(p)] = torch.arange(p.rows, device=table.device)
    return table


def build(p: RulebookProblem, coords: Tensor, targets: Tensor | None = None) -> Rulebook:
    return sites.build(p, coords, targets, sites.Steps(_reach, _decode, _look_up))
