"""The (input, output) pairs that a rulebook's table holds. Real scans fill only a quarter of it."""

from typing import NamedTuple

import numpy as np

from oddconv.dispatch.binding import Call
from oddconv.dispatch.frame import Frame
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import Slot, View
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import bits, load, load_first, splat_int
from oddconv.ops.indices import Indices

TILE_BITS = 6
TILE = 1 << TILE_BITS  # input rows; one word of `present`


class Table(NamedTuple):
    entries: Int32s  # [taps, out_rows]
    taps: int
    out_rows: int
    rows: int


class Pairs(NamedTuple):
    """For each tap, its pairs grouped by the `TILE` of their input row, and in output order inside a tile."""

    inputs: Int32s  # [taps, out_rows], filled from the start of each row
    outputs: Int32s
    starts: Int64s  # [taps, tiles + 2]: where each tile's pairs start, then where the last ends
    tiles: int


def late_table(program: Program) -> Table:
    """The table of a program whose calls pass `entries`, `out_rows` and `rows`."""
    taps = program.call.layouts["table"].shape[0]
    return Table(
        entries=program.late("entries"), taps=taps, out_rows=program.late("out_rows"), rows=program.late("rows")
    )


def late_pairs(program: Program) -> Pairs:
    """Those of a program whose calls pass the fields of `by_input`'s result."""
    return Pairs._make(map(program.late, Pairs._fields))


def entries(table: Indices, frame: Frame) -> int:
    """The address of a table as dense int32, which lasts as long as the table does."""
    copies = table.known.get("dense copy")
    if copies is None:
        shape, strides, dtype = frame.layout(table.array)
        as_it_is = dtype == "int32" and View(Slot(0), shape, strides, 4).is_dense()
        copies = table.known["dense copy"] = [] if as_it_is else [frame.dense(table.array, "int32", False)]
    return frame.address(copies[0] if copies else table.array)


@inline
def present(v: Variant, cells: Int32s, count: int, rows: int) -> int:
    """A bit for each of the next 64 entries, or `count` if fewer, that names a row."""
    found, low, high = 0, splat_int(v, 0), splat_int(v, rows)
    if count >= 64:
        for i in range(0, 64, v.lanes):
            values = load(v, cells + i)
            found |= bits((values >= low) & (values < high)) << i
        return found
    for i in range(0, count, v.lanes):
        values = load_first(v, cells + i, count - i)
        found |= bits((values >= low) & (values < high)) << i
    return found & (1 << count) - 1


class _Job(NamedTuple):
    table: Table
    pairs: Pairs


class _Scratch(NamedTuple):
    found: Int32s


def _sort(v: Variant, job: _Job, tap: int, scratch: _Scratch) -> None:
    """A counting sort. Counts are kept two places on, so that filling leaves the starts in place."""
    t, p = job.table, job.pairs
    cells, starts, found, count = t.entries + tap * t.out_rows, p.starts + tap * (p.tiles + 2), scratch.found, 0
    for first in range(0, t.out_rows, 64):
        left = present(v, cells + first, t.out_rows - first, t.rows)
        while left:
            found[count] = first + lowest_bit(left)
            starts[(cells[found[count]] >> TILE_BITS) + 2] += 1
            left, count = left & left - 1, count + 1
    for tile in range(p.tiles):
        starts[tile + 2] += starts[tile + 1]
    for i in range(count):
        source = cells[found[i]]
        slot = (source >> TILE_BITS) + 1
        p.inputs[tap * t.out_rows + starts[slot]], p.outputs[tap * t.out_rows + starts[slot]] = source, found[i]
        starts[slot] += 1


def by_input(table: Indices, rows: int, call: Call) -> Pairs:
    """Gradients flow from outputs to inputs; this lets one task own each run of tiles of inputs."""

    def make() -> Pairs:
        (taps, out_rows), tiles = table.array.shape, -(-rows // TILE)
        inputs, outputs = buffers.empty((2, taps, out_rows), np.int32)
        pairs = Pairs(inputs=inputs, outputs=outputs, starts=np.zeros((taps, tiles + 2), np.int64), tiles=tiles)
        job = _Job(Table(entries=entries(table, call.frame), taps=taps, out_rows=out_rows, rows=rows), pairs)
        sort = Launch(_sort, plain(host(), "float32"), job, _Scratch(found=out_rows))
        sort.run(call.team, tasks=taps, work=inputs.size * 32)
        return pairs

    return table.derived(("pairs by input", rows), make)
