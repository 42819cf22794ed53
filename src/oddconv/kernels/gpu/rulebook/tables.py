"""Other arrangements of a rulebook's table. Each is made once per table and never waits for the device.

table [taps, outputs] -> `Pairs` for the weight's gradient, and `Reverse` [taps, rows] for the features'.

Entries outside [0, rows) are missing neighbours; in what is made here, they are all -1.
"""

from typing import NamedTuple, TypedDict

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.launching import Size, Tile, blocks, device_function, kernel, split
from oddconv.ops.table import Rulebook

CHUNK = 2048  # outputs behind one list of pairs
_BLOCK = 256


class Pairs(TypedDict):
    """For each chunk of outputs and each tap, the (source, output) pairs that exist, with no gaps."""

    counts: Tensor  # [chunks, taps]
    pairs: Tensor  # [chunks, taps, 2, CHUNK]


class Reverse(NamedTuple):
    """Which outputs read each row. Where sites repeat there may be several for one tap, in a chain."""

    table: Rulebook  # [taps, n]: the first of them
    successors: Tensor | None  # [taps, m]: the next after each output; None if there never is one


@device_function
def entries(table: Tile, tap: Tile, output: Tile, live: Tile, outputs: Tile, rows: Tile) -> Tile:
    """Load table[tap, output] from a table [taps, outputs]. Anything outside [0, rows) becomes -1."""
    source = tl.load(table + tl.cast(tap, tl.int64) * outputs + output, live, -1)
    return tl.where((source >= 0) & (source < rows), source, -1)


@kernel()
def _list_pairs(
    table: Tile, counts: Tile, pairs: Tile, outputs: Size, rows: Size, TAPS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Compact one tap's entries for one chunk of outputs into (source, output) pairs."""
    tap, chunk = split(tl.program_id(0), TAPS)
    output = chunk * CHUNK + tl.arange(0, CHUNK)
    source = entries(table, tap, output, output < outputs, outputs, rows)
    present = (source >= 0).to(tl.int32)
    slot = pairs + tl.program_id(0).to(tl.int64) * (2 * CHUNK) + tl.cumsum(present, 0) - 1
    tl.store(slot, source, source >= 0)
    tl.store(slot + CHUNK, output, source >= 0)
    tl.store(counts + tl.program_id(0), tl.sum(present, 0))


@kernel()
def _invert(
    table: Tile,
    order: Tile,
    reverse: Tile,
    successors: Tile,
    outputs: Size,
    rows: Size,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scatter a block of one tap's outputs into the reverse table.

    If `order` is given, each tap's entries are sorted, `order` holds their outputs, and outputs that read the same row
    are chained through `successors`.
    """
    tap, block = split(tl.program_id(0), TAPS)
    output = block * BLOCK + tl.arange(0, BLOCK)
    live = output < outputs
    source = entries(table, tap, output, live, outputs, rows)
    first = source >= 0
    if order is not None:
        place = output
        start = tap.to(tl.int64) * outputs
        first &= entries(table, tap, place - 1, live & (place > 0), outputs, rows) != source
        more = (source >= 0) & (entries(table, tap, place + 1, place + 1 < outputs, outputs, rows) == source)
        output = tl.load(order + start + place, live, 0).to(tl.int32)
        tl.store(successors + start + output, tl.load(order + start + place + 1, more, -1), live)
    tl.store(reverse + tap.to(tl.int64) * rows + source, output, first)


def dense(rulebook: Rulebook) -> Tensor:
    """The table as a contiguous int32 tensor."""
    table: Tensor = rulebook.array
    return (table if table.dtype == torch.int32 else table.clamp(-1, 2**31 - 1).int()).contiguous()


def stream_of(rulebook: Rulebook) -> int | None:
    """The current CUDA stream, as part of a cache key.

    Each stream derives its own tables, as another's may not be written yet.
    """
    table = rulebook.array
    return triton.runtime.driver.active.get_current_stream(table.get_device()) if table.is_cuda else None


def pairs(rulebook: Rulebook, rows: int) -> Pairs:
    return rulebook.derived((Pairs, rows, stream_of(rulebook)), lambda: _new_pairs(dense(rulebook), rows))


def reverse(rulebook: Rulebook, rows: int) -> Reverse:
    injective = rulebook.structure.injective
    return rulebook.derived(
        (Reverse, rows, stream_of(rulebook)), lambda: _new_reverse(dense(rulebook), rows, injective)
    )


def way_back(rulebook: Rulebook, rows: int) -> tuple[Reverse, bool]:
    """The table from inputs to outputs for the backward pass, and whether to read it with its taps reversed.

    A symmetric table, read so, is its own reverse.
    """
    if rulebook.structure.symmetric and rows == rulebook.array.shape[1]:
        return Reverse(rulebook, None), True
    return reverse(rulebook, rows), False


def _new_pairs(table: Tensor, rows: int) -> Pairs:
    taps, outputs = table.shape
    chunks = blocks(outputs, CHUNK)
    made = Pairs(counts=table.new_empty(chunks, taps), pairs=table.new_empty(chunks, taps, 2, CHUNK))
    list_pairs = _list_pairs.configure(warps=8, TAPS=taps, CHUNK=CHUNK)
    list_pairs.enqueue(chunks * taps, made, table=table, outputs=outputs, rows=rows)
    return made


def _new_reverse(table: Tensor, rows: int, injective: bool) -> Reverse:
    taps, outputs = table.shape
    order = successors = None
    if not injective:
        successors = table.new_empty(table.shape)
        table, order = table.sort(stable=True, dim=1)
    firsts = table.new_full((taps, rows), -1)
    _invert.configure(TAPS=taps, BLOCK=_BLOCK).enqueue(
        taps * blocks(outputs, _BLOCK),
        table=table,
        order=order,
        reverse=firsts,
        successors=successors,
        outputs=outputs,
        rows=rows,
    )
    return Reverse(Rulebook(firsts), successors)
