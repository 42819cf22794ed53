"""The host's side of building a rulebook on a GPU, shared by the Triton kernels and the PyTorch fallback.

A set of sites is indexed by its sorted 64-bit keys. The host waits for the device once for each new set: for
a caller's coordinates to learn whether they are valid, and for a strided layer's to learn how many there are.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import INSIDE, RulebookProblem, check_sites, warn_past_the_end
from oddconv.ops.table import Rulebook

NO_SITE = 2**63 - 1  # the key of a tap that leads nowhere; it sorts last


class Index(NamedTuple):
    """A set of sites as sorted keys, ready for binary search."""

    keys: Tensor  # [n], sorted: each site's place in a row-major grid of (batch, *extent)
    rows: Tensor | None  # [n]: the row of each key, the first duplicate first. None if the rows are sorted
    extent: Shape
    distinct: bool = True  # False if sites may repeat
    past_the_end: bool = False


class Survey(NamedTuple):
    """The sorted keys of a caller's sites and the results of validating them, read with one synchronisation."""

    keys: Tensor  # [n], sorted, in the declared grid
    rows: Tensor
    extent: Shape  # the declared grid, grown to hold every site
    repeated: bool  # two keys are equal
    invalid: bool  # a coordinate is negative, or a sample is past the batch


class Steps(NamedTuple):
    """The three stages of building a rulebook, which Triton and the fallback each implement."""

    survey: Callable[[Tensor, int, Shape], Survey]  # coords (at least one row), batch size, grid -> survey
    reach: Callable[[RulebookProblem, Tensor], tuple[Tensor, Tensor]]  # coords -> the outputs' sorted keys and coords
    look_up: Callable[[RulebookProblem, Index, Tensor, Tensor | None], Tensor]  # outputs, their order -> table


def build(p: RulebookProblem, coords: Indices, targets: Indices | None, steps: Steps) -> tuple[Indices, Rulebook]:
    """Build a rulebook with the given `steps`: the new output sites, if any, and the table.

    The row counts in `p` are not read, so that it can stand for any sites on its grid.
    """
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # so that training can use the results too
            return build(p, coords, targets, steps)
    stream = stream_of(coords)
    index = _checked_index(p, coords, p.size, stream, steps)
    made = None
    if p.kind == "submanifold":
        outputs = coords
        out_index = index
    elif targets is not None:
        outputs = targets
        out_index = _checked_index(p, targets, p.out_size, stream, steps)
    else:
        keys, reached = steps.reach(p, coords.array)
        out_index = Index(keys, None, p.out_size)
        outputs = made = Indices(reached, {(Index, p.batch, p.out_size, stream): out_index})
    table = steps.look_up(p, index, outputs.array, out_index.rows)
    rulebook = p.rulebook(table, out_index.distinct, distinct_sources=index.distinct)
    return made or Indices(coords.array.new_empty(0, p.window.rank + 1)), rulebook


def keys_of(coords: Tensor, extent: Shape) -> Tensor:
    """[n]: each row's place in a row-major grid whose axes after the first have the sizes `extent`."""
    keys, *axes = coords.long().unbind(1)
    for position, size in zip(axes, extent, strict=True):
        keys = torch.add(position, keys, alpha=size)
    return keys


def stream_of(sites: Indices) -> int | None:
    """The current CUDA stream, as part of a cache key.

    Each stream makes its own index, as another's may not be written yet.
    """
    return torch.cuda.current_stream(sites.array.device).cuda_stream if sites.array.is_cuda else None


def _checked_index(p: RulebookProblem, sites: Indices, size: Shape, stream: int | None, steps: Steps) -> Index:
    """The sites' index, cached on them. Duplicate and out-of-grid sites are refused unless `p.lenient`."""
    index = sites.derived((Index, p.batch, size, stream), lambda: _new_index(p, sites.array, size, steps))
    if not p.lenient and (index.past_the_end or not index.distinct):
        check_sites(sites.array.cpu().numpy(), p.batch, size)
    if index.past_the_end:
        warn_past_the_end()
    else:
        sites.known[INSIDE, size] = True
    return index


def _new_index(p: RulebookProblem, coords: Tensor, size: Shape, steps: Steps) -> Index:
    if coords.shape[0] == 0:
        return Index(coords.new_empty(0, dtype=torch.int64), None, size)
    keys, rows, extent, repeated, invalid = steps.survey(coords, p.batch, size)
    if invalid:
        check_sites(coords.cpu().numpy(), p.batch, size, p.lenient)
    if extent != size and p.lenient:
        # The keys have wrapped. Equal sites still had equal keys, so `repeated` can only err towards caution.
        p.check_key_range(p.batch, extent)
        keys, rows = keys_of(coords, extent).sort(stable=True)
    elif extent != size:
        check_sites(coords.cpu().numpy(), p.batch, size)
    return Index(keys, rows, extent, not repeated, extent != size)
