"""Other arrangements of a rulebook's table. Each is made once per table and never waits for the device.

Entries outside [0, rows) are missing neighbours; in what is made here, they are all -1.
"""

from typing import NamedTuple, TypedDict

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.launching import Size, Tile, blocks, device_function, kernel, split, tile
from oddconv.ops.rulebook import Rulebook

TILE = 64  # outputs in a tile of a schedule
CHUNK = 2048  # outputs behind one list of pairs
_BLOCK = 256


class Schedule(TypedDict):
    """Outputs sorted by which taps they have, in tiles. A tile lists only the taps that one of its rows has."""

    order: Tensor  # [m]: the output of each row of each tile
    counts: Tensor  # [tiles]: the number of taps listed
    taps: Tensor  # [tiles, taps]
    sources: Tensor  # [tiles, taps, TILE]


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
    source = tl.load(table + tl.cast(tap, tl.int64) * outputs + output, live, -1)
    return tl.where((source >= 0) & (source < rows), source, -1)


@kernel()
def _tap_masks(table: Tile, masks: Tile, outputs: Size, rows: Size, TAPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.zeros_like(output)
    for tap in tl.range(TAPS, loop_unroll_factor=9):
        present = entries(table, tap, output, output < outputs, outputs, rows) >= 0
        mask |= present.to(tl.int32) << (tap if TAPS <= 31 else tap * 31 // TAPS)  # larger kernels share bits
    for doubling in tl.static_range(5):  # the mask's place in the Gray code, whose neighbours differ in one tap
        mask ^= mask >> (1 << doubling)
    tl.store(masks + output, mask, output < outputs)


@kernel()
def _list_taps(
    table: Tile, order: Tile, counts: Tile, taps: Tile, sources: Tile, outputs: Size, rows: Size,
    TAPS: tl.constexpr, AT_ONCE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index, row = tl.program_id(0), tl.arange(0, TILE)
    live = index * TILE + row < outputs
    output = tl.load(order + index * TILE + row, live, 0)
    count = tl.zeros((), tl.int32)
    for first in range(0, TAPS, AT_ONCE):
        tap = first + tl.arange(0, AT_ONCE)
        source = entries(table, tap[:, None], output[None, :], (tap < TAPS)[:, None] & live[None, :], outputs, rows)
        used = tl.max(source, 1) >= 0
        slot = index.to(tl.int64) * TAPS + count + tl.cumsum(used.to(tl.int32), 0) - 1
        tl.store(taps + slot, tap, used)
        tl.store(sources + slot[:, None] * TILE + row[None, :], source, used[:, None])
        count += tl.sum(used.to(tl.int32), 0)
    tl.store(counts + index, count)


@kernel()
def _list_pairs(
    table: Tile, counts: Tile, pairs: Tile, outputs: Size, rows: Size, TAPS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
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
    """With `order`, each tap's entries are sorted, `order` holds their outputs, and equal ones are chained."""
    tap, block = split(tl.program_id(0), TAPS)
    output = block * BLOCK + tl.arange(0, BLOCK)
    live = output < outputs
    source = entries(table, tap, output, live, outputs, rows)
    first = source >= 0
    if order is not None:
        place, start = output, tap.to(tl.int64) * outputs
        first &= entries(table, tap, place - 1, live & (place > 0), outputs, rows) != source
        more = (source >= 0) & (entries(table, tap, place + 1, place + 1 < outputs, outputs, rows) == source)
        output = tl.load(order + start + place, live, 0).to(tl.int32)
        tl.store(successors + start + output, tl.load(order + start + place + 1, more, -1), live)
    tl.store(reverse + tap.to(tl.int64) * rows + source, output, first)


def dense(rulebook: Rulebook) -> Tensor:
    """The table in int32, with no gaps."""
    table: Tensor = rulebook.array
    return (table if table.dtype == torch.int32 else table.clamp(-1, 2**31 - 1).int()).contiguous()


def _stream(rulebook: Rulebook) -> int | None:
    """Each stream derives its own tables, as another's may not be written yet."""
    table = rulebook.array
    return triton.runtime.driver.active.get_current_stream(table.get_device()) if table.is_cuda else None


def schedule(rulebook: Rulebook, rows: int) -> Schedule:
    return rulebook.derived((Schedule, rows, _stream(rulebook)), lambda: _new_schedule(dense(rulebook), rows))


def pairs(rulebook: Rulebook, rows: int) -> Pairs:
    return rulebook.derived((Pairs, rows, _stream(rulebook)), lambda: _new_pairs(dense(rulebook), rows))


def reverse(rulebook: Rulebook, rows: int) -> Reverse:
    injective = rulebook.structure.injective
    return rulebook.derived((Reverse, rows, _stream(rulebook)), lambda: _new_reverse(dense(rulebook), rows, injective))


def way_back(rulebook: Rulebook, rows: int) -> tuple[Reverse, bool]:
    """What a gradient follows, and whether with its taps flipped: a symmetric table is then its own reverse."""
    if rulebook.structure.symmetric and rows == rulebook.array.shape[1]:
        return Reverse(rulebook, None), True
    return reverse(rulebook, rows), False


def _new_schedule(table: Tensor, rows: int) -> Schedule:
    taps, outputs = table.shape
    masks, tiles = table.new_empty(outputs), blocks(outputs, TILE)
    tap_masks = _tap_masks.configure(TAPS=taps, BLOCK=_BLOCK)
    tap_masks.enqueue(blocks(outputs, _BLOCK), table=table, masks=masks, outputs=outputs, rows=rows)
    made = Schedule(
        order=masks.argsort(stable=True),
        counts=table.new_empty(tiles),
        taps=table.new_empty(tiles, taps),
        sources=table.new_empty(tiles, taps, TILE),
    )
    list_taps = _list_taps.configure(TAPS=taps, AT_ONCE=tile(taps, 2, 32), TILE=TILE)
    list_taps.enqueue(tiles, made, table=table, outputs=outputs, rows=rows)
    return made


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
        (table, order), successors = table.sort(stable=True, dim=1), table.new_empty(table.shape)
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
