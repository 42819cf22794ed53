"""Grouping a table's outputs into tiles whose rows use much the same taps, so that a product can skip the rest.

Outputs are sorted within chunks, by one program each, so no sort spans the device. A schedule has a record of int32
for each tile:

| Length        | Holds                                             |
|---------------|---------------------------------------------------|
| `TILE`        | The output of each of its rows                    |
| `taps * TILE` | For each listed tap, each row's source, or -1     |
| `taps`        | The listed taps: those that one of the rows has   |
| 1             | How many are listed                               |
"""

import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.launching import Size, Tile, blocks, device_function, kernel
from oddconv.kernels.gpu.positional import Positional
from oddconv.kernels.gpu.rulebook.tables import dense, entries, stream_of
from oddconv.ops.table import Rulebook

TILE = 64  # outputs in a tile
_CHUNK_BITS = 12


@device_function
def fields(
    records: Tile, index: Tile, TAPS: tl.constexpr, TILE: tl.constexpr, RECORD: tl.constexpr
) -> tuple[Tile, Tile, Tile, Tile]:
    """Pointers to the four fields of a tile's record: outputs, sources, taps and count."""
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
    """Bitonic sort of the first `count` keys; the rest must be larger. Unlike `tl.sort`, it skips unneeded levels."""
    for level in tl.static_range(1, BITS + 1):
        if count > (1 << (level - 1)):
            keys = _merge_runs(keys, level, BITS)
    return keys


@device_function
def _likeness(table: Tile, output: Tile, outputs: Tile, rows: Tile, TAPS: tl.constexpr) -> Tile:
    """A 15-bit sort key that brings together outputs with similar sets of taps.

    Its bits say which thirds of the taps an output has, then which ninths, then which remainders modulo three. For a
    3x3x3 window those are planes, lines and columns. Coarse bits first make better tiles than one bit for each tap.
    """
    mask = tl.zeros_like(output)
    for tap in tl.range(TAPS, loop_unroll_factor=3):
        present = entries(table, tap, output, output < outputs, outputs, rows) >= 0
        mask |= tl.where(present, (4096 << (tap * 3 // TAPS)) | (8 << (tap * 9 // TAPS)) | (1 << (tap % 3)), 0)
    for doubling in tl.static_range(4):  # the mask's place in the Gray code, whose neighbours differ in one bit
        mask ^= mask >> (1 << doubling)
    return mask


@kernel()
def _schedule(
    table: Tile, records: Tile, outputs: Size, rows: Size,
    TAPS: tl.constexpr, TILE: tl.constexpr, RECORD: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Sort one chunk of `2**BITS` outputs by `_likeness`, and write the records of its tiles."""
    CHUNK: tl.constexpr = 1 << BITS
    TILES: tl.constexpr = CHUNK // TILE
    first = tl.program_id(0) * CHUNK
    place = tl.arange(0, CHUNK)
    likeness = tl.where(first + place < outputs, _likeness(table, first + place, outputs, rows, TAPS), 1 << 15)
    keys = _sorted(likeness * CHUNK + place, outputs - first, BITS)
    output = tl.reshape(first + (keys & (CHUNK - 1)), (TILES, TILE))
    live = output < outputs

    index = tl.program_id(0) * TILES + tl.arange(0, TILES)
    row = tl.arange(0, TILE)[None, :]
    order, sources, taps, listed = fields(records, index, TAPS, TILE, RECORD)
    tl.store(order[:, None] + row, output, live)
    count = tl.zeros((TILES,), tl.int32)
    for tap in range(TAPS):
        source = entries(table, tap, output, live, outputs, rows)
        used = tl.max(source, 1) >= 0
        tl.store(taps + count, tap, used)
        tl.store((sources + count * TILE)[:, None] + row, source, used[:, None])
        count += used.to(tl.int32)
    tl.store(listed, count, index * TILE < outputs)


class Scheduler:
    """Builds the schedule of a table with `taps` taps, with no synchronisation, and caches it on the rulebook."""

    def __init__(self, taps: int) -> None:
        self.record = (1 + taps) * TILE + blocks(taps + 1, 16) * 16  # padded, so that each is aligned
        configured = _schedule.configure(warps=16, TAPS=taps, TILE=TILE, RECORD=self.record, BITS=_CHUNK_BITS)
        self._schedule = Positional(configured, steady=("records",))

    def __call__(self, rulebook: Rulebook, rows: int) -> Tensor:
        """The schedule [tiles, record] of a table whose input has `rows` rows."""
        return rulebook.derived((Scheduler, rows, stream_of(rulebook)), lambda: self._new(dense(rulebook), rows))

    def _new(self, table: Tensor, rows: int) -> Tensor:
        outputs = table.shape[1]
        records = table.new_empty(blocks(outputs, TILE), self.record)
        self._schedule(blocks(outputs, 1 << _CHUNK_BITS), (table, records), (outputs, rows))
        return records
