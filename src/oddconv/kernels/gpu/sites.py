"""Rulebooks on the device: the steps that do not depend on who launches the kernels.

A set of sites is indexed by its sorted 64-bit keys. The host waits for the device once for each new set: for
a caller's coordinates to learn whether they are valid, and for a strided layer's to learn how many there are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oddconv.kernels.gpu import memo
from oddconv.ops.checks import Shape
from oddconv.ops.rulebook import Rulebook, RulebookProblem, check_sites, warn_past_the_end

NO_SITE = 2**63 - 1  # the key of a tap that leads nowhere; it sorts last


class Index(NamedTuple):
    keys: Tensor  # [n], sorted: each site's place in a row-major grid of (batch, *extent)
    rows: Tensor | None  # [n]: the row of each key, the first duplicate first. None if the rows are sorted
    extent: Shape
    distinct: bool = True  # False if sites may repeat
    past_the_end: bool = False


class Structure(NamedTuple):
    """What the builder of a table knows about it. The default assumes nothing."""

    injective: bool = False  # no two outputs read the same row through the same tap
    symmetric: bool = False  # the table with its taps reversed is its own reverse table


class Steps(NamedTuple):
    reach: Callable[[RulebookProblem, Tensor], Tensor]  # coords -> keys of the outputs, with repeats and NO_SITE
    decode: Callable[[RulebookProblem, Tensor, torch.dtype], Tensor]  # keys of the outputs -> their coords
    look_up: Callable[[RulebookProblem, Index, Tensor, Tensor | None], Tensor]  # outputs, their order -> table


def structure(table: Tensor) -> Structure:
    known: Structure = memo.notes(table).get(Structure, Structure())
    return known


def reads_finer(p: RulebookProblem) -> bool:
    """Whether an output reads `o * stride + tap`, rather than `(o - tap) / stride`."""
    return p.kind in ("submanifold", "strided")


def centre_tap(p: RulebookProblem) -> int:
    """The tap through which a row reads itself, even if its site repeats. Other kinds have none: -1."""
    kernel = p.window.kernel
    return int(np.ravel_multi_index([k // 2 for k in kernel], kernel)) if p.kind == "submanifold" else -1


def build(p: RulebookProblem, coords: Tensor, targets: Tensor | None, steps: Steps) -> Rulebook:
    with torch.inference_mode(False):  # so that the results have version counters, and can carry notes
        index = _checked_index(p, coords, p.size)
        if p.kind == "submanifold":
            sites, out_index = coords, index
        elif targets is not None:
            sites, out_index = targets, _checked_index(p, targets, p.out_size)
        else:
            out_index = Index(torch.unique(steps.reach(p, coords))[:-1], None, p.out_size)
            sites = steps.decode(p, out_index.keys, coords.dtype)
            memo.derived(sites, (p.batch, p.out_size), lambda: out_index)
        table = steps.look_up(p, index, sites, out_index.rows)
    mirrored = p.kind == "submanifold" and p.window.taps % 2 == 1
    memo.notes(table)[Structure] = Structure(out_index.distinct, out_index.distinct and mirrored)
    return Rulebook(sites, table)


def keys_of(coords: Tensor, extent: Shape) -> Tensor:
    """[n]: each row's place in a row-major grid whose axes after the first have the sizes `extent`."""
    keys, *axes = coords.long().unbind(1)
    for position, size in zip(axes, extent, strict=True):
        keys = torch.add(position, keys, alpha=size)
    return keys


def _checked_index(p: RulebookProblem, coords: Tensor, size: Shape) -> Index:
    index = memo.derived(coords, (p.batch, size), lambda: _new_index(p, coords, size))
    if not p.lenient and (index.past_the_end or not index.distinct):
        check_sites(coords.cpu().numpy(), p.batch, size)
    if index.past_the_end:
        warn_past_the_end()
    return index


def _new_index(p: RulebookProblem, coords: Tensor, size: Shape) -> Index:
    keys, rows = keys_of(coords, size).sort(stable=True)
    if len(coords) == 0:
        return Index(keys, rows, size)
    low, high = coords.aminmax(dim=0)
    repeats = (keys[1:] == keys[:-1]).any().to(coords.dtype)
    repeated, *bounds = torch.cat([repeats[None], low, high]).tolist()  # the one synchronisation
    lowest, (last_batch, *highest) = min(bounds[: len(low)]), bounds[len(low) :]
    if lowest < 0 or last_batch >= p.batch:
        check_sites(coords.cpu().numpy(), p.batch, size, p.lenient)
    extent = tuple(max(n, last + 1) for n, last in zip(size, highest, strict=True))
    if extent != size and p.lenient:
        # The keys have wrapped. Equal sites still had equal keys, so `repeated` can only err towards caution.
        p.check_key_range(p.batch, extent)
        keys, rows = keys_of(coords, extent).sort(stable=True)
    elif extent != size:
        check_sites(coords.cpu().numpy(), p.batch, size)
    return Index(keys, rows, extent, not repeated, extent != size)
