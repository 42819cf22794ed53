"""The sites in a box round each target, listed a part at a time and without a step for each of the box's taps.

Sites are sorted into columns along the last axis. A target searches the few columns that its box touches for the run of
sites at the right height, and drops those of them that are beside the box.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.ops.bounds import Bounds, row_major_steps
from oddconv.torch.minkowski.regions import Box

_COLUMNS = 3  # across a box. More mean more searches, and fewer sites to drop.
_AT_ONCE = 2**17  # searches or sites, which bounds the memory


class Part(NamedTuple):
    """The sites of some consecutive targets, as `embedding_bag` takes them."""

    targets: slice
    rows: Tensor  # [pairs]: the sites, target after target
    starts: Tensor  # [targets + 1]: where each target's begin, and where the last one's end


def _in_steps(coords: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The batch with the positions' remainders, which a pair has in common; and the positions in steps."""
    return torch.cat([coords[:, :1], coords[:, 1:] % step], 1), coords[:, 1:] // step


def _classes(rows: Tensor) -> Tensor:
    """A small number for each distinct row."""
    low, high = torch.stack(rows.aminmax(dim=0)).tolist()
    steps = row_major_steps(Bounds(tuple(low), tuple(high)).extent())
    classes: Tensor = ((rows - rows.new_tensor(low)) * rows.new_tensor(steps)).sum(1).unique(return_inverse=True)[1]
    return classes


def in_box(sites: Tensor, targets: Tensor, box: Box) -> Iterator[Part]:
    """`sites` [n, 1 + rank] and `targets` [m, 1 + rank] are coordinates. Targets that are left out have no site."""
    if not (len(sites) and len(targets)):
        return
    n = len(sites)
    both = torch.cat([sites, targets]).long()
    both[n:, 1:] += both.new_tensor(box.first)
    shared, places = _in_steps(both, both.new_tensor(box.step))
    places -= places.amin(0)
    widths = [-(-count // _COLUMNS) for count in box.taps[:-1]] + [1]
    cells = torch.cat([_classes(shared)[:, None], places // places.new_tensor(widths)], 1)
    touched = [(count + width - 2) // width + 1 for count, width in zip(box.taps, widths, strict=True)]
    high = cells.amax(0) + cells.new_tensor([0, *touched])
    steps = row_major_steps(Bounds((0,) * len(high), tuple(high.tolist())).extent())
    keys = (cells * cells.new_tensor(steps)).sum(1)
    sorted_keys, order = keys[:n].sort(stable=True)
    across = [
        (places[order, axis], places[n:, axis], box.taps[axis]) for axis in range(len(widths)) if widths[axis] > 1
    ]
    columns = itertools.product(*map(range, touched[:-1]))
    shifts = keys.new_tensor([sum(map(math.prod, zip(column, steps[1:-1], strict=True))) for column in columns])

    for batch in _slices(len(targets), max(_AT_ONCE // len(shifts), 1)):
        bottoms = keys[n:][batch, None] + shifts
        begins = torch.searchsorted(sorted_keys, bottoms)
        lengths = torch.searchsorted(sorted_keys, bottoms + box.taps[-1]) - begins
        totals = lengths.sum(1)
        for some in _by_total(totals):
            own = slice(batch.start + some.start, batch.start + some.stop)
            found = _runs(begins[some].flatten(), lengths[some].flatten())
            inside = torch.ones_like(found, dtype=torch.bool)
            owners = torch.repeat_interleave(totals[some], output_size=len(found))
            for of_sites, of_targets, count in across:
                distance = of_sites.index_select(0, found) - of_targets[own].index_select(0, owners)
                inside &= (distance >= 0) & (distance < count)
            kept = inside.nonzero()[:, 0]
            starts = torch.searchsorted(kept, torch.constant_pad_nd(totals[some].cumsum(0), (1, 0)))
            yield Part(own, order.index_select(0, found.index_select(0, kept)), starts)


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _by_total(totals: Tensor) -> Iterator[slice]:
    """Consecutive targets that have about `_AT_ONCE` sites to look at between them."""
    sizes = (totals.cumsum(0) // _AT_ONCE).unique_consecutive(return_counts=True)[1].tolist()
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _runs(begins: Tensor, lengths: Tensor) -> Tensor:
    """The ranges with these beginnings and lengths, one after another."""
    shifts = torch.repeat_interleave(begins - (lengths.cumsum(0) - lengths), lengths)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device))
