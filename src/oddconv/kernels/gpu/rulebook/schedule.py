"""A table's outputs in tiles whose rows have much the same taps, so that a product can skip the others.

Outputs are sorted within chunks, by one program each, so no sort spans the device. A schedule has a record of int32
for each tile:

| Length        | Holds                                             |
|---------------|---------------------------------------------------|
| `TILE`        | The output of each of its rows                    |
| `taps * TILE` | For each listed tap, each row's source, or -1     |
| `taps`        | The listed taps: those that one of the rows has   |
| 1             | How many are listed                               |
"""

import functools

import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.launching import Configured, Size, Tile, blocks, device_function, kernel, tile
from oddconv.kernels.gpu.rulebook.sites import stream_of
from oddconv.kernels.gpu.rulebook.tables import dense, entries
from oddconv.ops.rulebook import Rulebook

TILE = 64  # outputs in a tile
_CHUNK_BITS = 12


def record_length(taps: int) -> int:
    """Padded, so that each record is aligned."""
    return (1 + taps) * TILE + blocks(taps + 1, 16) * 16


@device_function
def fields(
    records: Tile, index: Tile, TAPS: tl.constexpr, TILE: tl.constexpr, RECORD: tl.constexpr
) -> tuple[Tile, Tile, Tile, Tile]:
    """Where a tile's outputs, sources, taps and count are."""
    record = records + index.to(tl.int64) * RECORD
    return record, record + TILE, record + (1 + TAPS) * TILE, record + ((1 + TAPS) * TILE + TAPS)


@device_function
def _merge_runs(keys: Tile, LEVEL: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """One level of a bitonic sort of `2**BITS` keys: afterwards, runs of `2**LEVEL` rise and fall in turn."""
    place = tl.arange(0, 1 << BITS)
    for bit in tl.static_range(LEVEL - 1, -1, -1):
        pairs = tl.reshape(keys, ((1 << BITS) >> (bit + 1), 2, 1 << bit))
        partners = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (1 << BITS,))
        takes_smaller = (((place >> bit) ^ (place >> LEVEL)) & 1) == 0
        keys = tl.where(takes_smaller, tl.minimum(keys, partners), tl.maximum(keys, partners))
    return keys


@device_function
def _sorted(keys: Tile, count: Tile, BITS: tl.constexpr) -> Tile:
    """The keys after the first `count` must be the largest. Unlike `tl.sort`, it skips the levels beyond those."""
    for level in tl.static_range(1, BITS + 1):
        if count > (1 << (level - 1)):
            keys = _merge_runs(keys, level, BITS)
    return keys


@kernel()
def _order_outputs(
    table: Tile, records: Tile, outputs: Size, rows: Size,
    TAPS: tl.constexpr, TILE: tl.constexpr, RECORD: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts by which thirds of the taps a row has, then by which ninths, then by which remainders of three.

    For a 3x3x3 window those are planes, lines and columns. Coarse likeness first makes better tiles than a bit a tap.
    """
    place = tl.arange(0, 1 << BITS)
    first = tl.program_id(0) << BITS
    live = first + place < outputs
    mask = tl.zeros_like(place)
    for tap in tl.range(TAPS, loop_unroll_factor=9):
        present = entries(table, tap, first + place, live, outputs, rows) >= 0
        mask |= tl.where(present, (4096 << (tap * 3 // TAPS)) | (8 << (tap * 9 // TAPS)) | (1 << (tap % 3)), 0)
    for doubling in tl.static_range(4):  # the mask's place in the Gray code, whose neighbours differ in one bit
        mask ^= mask >> (1 << doubling)
    keys = _sorted((tl.where(live, mask, 1 << 15) << BITS) | place, outputs - first, BITS)
    order, _, _, _ = fields(records, (first + place) // TILE, TAPS, TILE, RECORD)
    tl.store(order + place % TILE, first + (keys & ((1 << BITS) - 1)), live)


@kernel()
def _list_taps(
    table: Tile, records: Tile, outputs: Size, rows: Size,
    TAPS: tl.constexpr, TILE: tl.constexpr, RECORD: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    index, row = tl.program_id(0), tl.arange(0, TILE)
    order, sources, taps, listed = fields(records, index, TAPS, TILE, RECORD)
    live = index * TILE + row < outputs
    output = tl.load(order + row, live, 0)
    count = tl.zeros((), tl.int32)
    for first in range(0, TAPS, AT_ONCE):
        tap = first + tl.arange(0, AT_ONCE)
        source = entries(table, tap[:, None], output[None, :], (tap < TAPS)[:, None] & live[None, :], outputs, rows)
        used = tl.max(source, 1) >= 0
        slot = count + tl.cumsum(used.to(tl.int32), 0) - 1
        tl.store(taps + slot, tap, used)
        tl.store(sources + slot[:, None] * TILE + row[None, :], source, used[:, None])
        count += tl.sum(used.to(tl.int32), 0)
    tl.store(listed, count)


def schedule(rulebook: Rulebook, rows: int) -> Tensor:
    """[tiles, record_length(taps)], made once for each table and without waiting for the device."""
    return rulebook.derived(("schedule", rows, stream_of(rulebook)), lambda: _new_schedule(dense(rulebook), rows))


@functools.cache
def _kernels(taps: int) -> tuple[Configured, Configured]:
    length = record_length(taps)
    return (
        _order_outputs.configure(warps=16, TAPS=taps, TILE=TILE, RECORD=length, BITS=_CHUNK_BITS),
        _list_taps.configure(TAPS=taps, TILE=TILE, RECORD=length, AT_ONCE=tile(taps, 2, 32)),
    )


def _new_schedule(table: Tensor, rows: int) -> Tensor:
    taps, outputs = table.shape
    tiles = blocks(outputs, TILE)
    records = table.new_empty(tiles, record_length(taps))
    order_outputs, list_taps = _kernels(taps)
    order_outputs.enqueue(blocks(outputs, 1 << _CHUNK_BITS), table=table, records=records, outputs=outputs, rows=rows)
    list_taps.enqueue(tiles, table=table, records=records, outputs=outputs, rows=rows)
    return records
