"""The (input, output) pairs that a rulebook's table holds. Real scans fill only a quarter of it."""

from typing import NamedTuple

import numpy as np

from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.native import Int32s, Int64s, Variant, int32s_at, lowest_bit
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain
from oddconv.kernels.cpu.vector import bits, load, load_first, splat_int
from oddconv.ops.checks import Array


class Table(NamedTuple):
    entries: Int32s  # [taps, out_rows]
    taps: int
    out_rows: int
    rows: int


class Pairs(NamedTuple):
    """For each tap, its pairs grouped by the tile of their input row, and in output order inside a tile."""

    inputs: Int32s  # [taps, out_rows], filled from the start of each row
    outputs: Int32s
    starts: Int64s  # [taps, tiles + 2]: where each tile's pairs start, then where the last ends
    tiles: int
    tile_bits: int


NO_PAIRS = Pairs(None, None, None, 0, 0)


def table_of(table: Array, rows: int) -> Table:
    if rows >= 2**31:
        raise ValueError(f"a rulebook holds fewer than 2**31 sites, got {rows}; split the batch")
    if table.dtype.kind != "i":
        raise TypeError(f"the rulebook's table must hold signed integers, got {table.dtype}")
    entries = np.ascontiguousarray(table, np.int32)
    return Table(entries if entries.flags.aligned else entries.copy(), table.shape[0], table.shape[1], rows)


@inline
def present(v: Variant, entries: Int32s, count: int, rows: int) -> int:
    """A bit for each of the next 64 entries, or `count` if fewer, that names a row."""
    found, low, high = 0, splat_int(v, 0), splat_int(v, rows)
    if count >= 64:
        for i in range(0, 64, v.lanes):
            values = load(v, entries + i)
            found |= bits((values >= low) & (values < high)) << i
        return found
    for i in range(0, count, v.lanes):
        values = load_first(v, entries + i, count - i)
        found |= bits((values >= low) & (values < high)) << i
    return found & (1 << count) - 1


class _Job(NamedTuple):
    table: Table
    pairs: Pairs


def _sort(v: Variant, job: _Job, tap: int, scratch: int) -> None:
    """A counting sort. Counts are kept two places on, so that filling leaves the starts in place."""
    t, p = job.table, job.pairs
    entries, starts, found, count = t.entries + tap * t.out_rows, p.starts + tap * (p.tiles + 2), int32s_at(scratch), 0
    for first in range(0, t.out_rows, 64):
        left = present(v, entries + first, t.out_rows - first, t.rows)
        while left:
            found[count] = first + lowest_bit(left)
            starts[(entries[found[count]] >> p.tile_bits) + 2] += 1
            left, count = left & left - 1, count + 1
    for tile in range(p.tiles):
        starts[tile + 2] += starts[tile + 1]
    for i in range(count):
        source = entries[found[i]]
        slot = (source >> p.tile_bits) + 1
        p.inputs[tap * t.out_rows + starts[slot]], p.outputs[tap * t.out_rows + starts[slot]] = source, found[i]
        starts[slot] += 1


def by_input(table: Table, tile_bits: int) -> Pairs:
    """Gradients flow from outputs to inputs; this lets one task own each tile of 2**tile_bits inputs."""
    tiles = -(-table.rows >> tile_bits)
    inputs, outputs = aligned((2, table.taps, table.out_rows), np.int32)
    pairs = Pairs(inputs, outputs, np.zeros((table.taps, tiles + 2), np.int64), tiles, tile_bits)
    launch(_sort, plain(host(), "float32"), _Job(table, pairs), table.taps, inputs.size * 32, 4 * table.out_rows)
    return pairs
