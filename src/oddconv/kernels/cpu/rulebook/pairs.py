"""The (input, output) pairs that a rulebook's table holds. Real scans fill only a quarter of it.

table [taps, out_rows] of input rows or -1 -> `by_input`, a counting sort -> `Pairs`, by tap and tile of input rows.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import least
from oddconv.dispatch.binding import Call, Operands, Run
from oddconv.dispatch.frame import Frame
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, VariantType, bit_count, intrinsic, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import bits, load, load_first, splat_int
from oddconv.ops.indices import Indices
from oddconv.ops.operator import P
from oddconv.ops.rulebook import check_row_count

TILE_BITS = 6
TILE = 1 << TILE_BITS  # input rows; one word of `present`
_TASKS = 32
_PART_ROWS = 4096


class Table(NamedTuple):
    """A rulebook's table as a job's field. An entry is one of the `rows` input rows, or -1."""

    entries: Int32s  # [taps, out_rows]
    taps: int
    out_rows: int
    rows: int


class Pairs(NamedTuple):
    """For each tap, its pairs grouped by the `TILE` of their input row, and in output order inside a tile."""

    inputs: Int32s  # [taps, out_rows], filled from the start of each row
    outputs: Int32s
    starts: Int64s  # [taps, tiles + 1]: where each tile's pairs start, then where the last ends
    tiles: int


NO_PAIRS = Pairs(inputs=None, outputs=None, starts=None, tiles=0)


def late_table(program: Program) -> Table:
    """A `Table` whose `table`, `out_rows` and `rows` each call passes by name."""
    taps = program.call.layouts["table"].shape[0]
    return Table(entries=program.late("table"), taps=taps, out_rows=program.late("out_rows"), rows=program.late("rows"))


def late_pairs(program: Program) -> Pairs:
    """`Pairs` whose fields each call passes by name, from the result of `by_input`."""
    return Pairs._make(map(program.late, Pairs._fields))


def entries(table: Indices, frame: Frame) -> int:
    """The address of a table as dense int32, which lasts as long as the table does."""
    copies = table.known.get("dense copy")
    if copies is None:
        shape, strides, dtype = frame.layout(table.array)
        as_it_is = dtype == "int32" and View(0, shape, strides, dtype).is_dense()
        copies = table.known["dense copy"] = [] if as_it_is else [frame.dense(table.array, "int32", False)]
    return frame.address(copies[0] if copies else table.array)


class ReadsTable(Planned[P]):
    """A forward kernel whose operands are features and a table, and whose program declares a `late_table`."""

    def reshape(self, call: Call[P]) -> Run:
        program = self.record(call)
        frame = call.frame

        def run(operands: Operands) -> Array:
            table = operands["table"]
            rows = check_row_count(operands["features"].shape[0])
            out: Array = program(operands, table=entries(table, frame), rows=rows, out_rows=table.array.shape[1])["out"]
            return out

        return run


@intrinsic
def _widened(v: Any) -> Any:
    """The variant with 16 lanes, if its registers are of 16 bytes. On NEON the bits of 16 cost little more than 4."""
    wide = v.variant._replace(lanes=16) if v.variant.lanes * v.variant.itemsize == 16 else v.variant
    return VariantType(wide), lambda builder, value: value


@inline
def present(v: Variant, cells: Int32s, count: int, first: int, end: int) -> int:
    """A bit for each of the next 64 entries, or `count` if fewer, that names a row from `first` up to `end`."""
    found = 0
    low = splat_int(v, first)
    high = splat_int(v, end)
    if count >= 64:
        wide = _widened(v)
        for i in range(0, 64, wide.lanes):
            entries = load(wide, cells + i)
            found |= bits((entries >= splat_int(wide, first)) & (entries < splat_int(wide, end))) << i
        return found
    for i in range(0, count, v.lanes):
        values = load_first(v, cells + i, count - i)
        found |= bits((values >= low) & (values < high)) << i
    return found & (1 << count) - 1


class _Job(NamedTuple):
    table: Table
    pairs: Pairs
    parts: int  # runs of tiles, for each tap


class _Scratch(NamedTuple):
    found: Int32s
    places: Int64s  # [tiles + 1]


def _sort(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    """A counting sort, of the pairs of one tap whose inputs are in a run of tiles."""
    t = job.table
    p = job.pairs
    found, places = scratch
    tap, part = divmod(index, job.parts)
    begin, end = part * p.tiles // job.parts, (part + 1) * p.tiles // job.parts
    cells = t.entries + tap * t.out_rows
    starts = p.starts + tap * (p.tiles + 1)
    count = 0
    earlier = 0
    for tile in range(begin, end):
        places[tile] = 0
    for first in range(0, t.out_rows, 64):
        if begin:
            earlier += bit_count(present(v, cells + first, t.out_rows - first, 0, begin * TILE))
        left = present(v, cells + first, t.out_rows - first, begin * TILE, min(end * TILE, t.rows))
        while left:
            found[count] = first + lowest_bit(left)
            places[cells[found[count]] >> TILE_BITS] += 1
            left = left & left - 1
            count = count + 1
    for tile in range(begin, end):
        starts[tile], places[tile], earlier = earlier, earlier, earlier + places[tile]
    if part == job.parts - 1:
        starts[end] = earlier
    for i in range(count):
        source = cells[found[i]]
        place = tap * t.out_rows + places[source >> TILE_BITS]
        p.inputs[place], p.outputs[place] = source, found[i]
        places[source >> TILE_BITS] += 1


@functools.cache
def _sorter(v: Variant) -> Executor:
    """The plan of `by_input`. Its arguments are the fields of a `Table` and of `Pairs`, and `part_rows`."""
    plan = Plan()
    table = Table._make(map(plan.argument, Table._fields))
    pairs = Pairs._make(map(plan.argument, Pairs._fields))
    parts = least(-(-_TASKS // table.taps), table.out_rows // plan.argument("part_rows") + 1)
    scratch = _Scratch(found=table.out_rows, places=pairs.tiles + 1)
    work = table.taps * table.out_rows * 32
    plan.launch(_sort, v, _Job(table, pairs, parts), tasks=table.taps * parts, work=work, scratch=scratch)
    return Executor(plan)


def by_input(table: Indices, rows: int, call: Call) -> Pairs:
    """A table's pairs, grouped by tiles of input rows, and cached on the table.

    Gradients flow from outputs to inputs; this lets one task own each run of tiles of inputs.
    """

    def make() -> Pairs:
        taps, out_rows = table.array.shape
        tiles = -(-rows // TILE)
        inputs, outputs = buffers.empty((2, taps, out_rows), np.int32)
        pairs = Pairs(inputs=inputs, outputs=outputs, starts=buffers.empty((taps, tiles + 1), np.int64), tiles=tiles)
        source = Table(entries=entries(table, call.frame), taps=taps, out_rows=out_rows, rows=rows)
        _sorter(plain(host(), "float32"))(call.team, part_rows=_PART_ROWS, **source._asdict(), **pairs._asdict())
        return pairs

    return table.derived(("pairs by input", rows), make)
