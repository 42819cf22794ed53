"""Channelwise (depthwise) sparse convolution. No channels mix, so there is no matrix product.

features [rows, C], weight [taps, 1, C] and table [taps, out_rows] of input rows or -1 -> out [out_rows, C].

A task owns a tile of outputs. It lists the neighbours of each, and then sums them in registers, a block of channels at
a time. The last block overlaps the one before, so that no load is masked. The features' gradient is the same kernel:
on a symmetric table with its taps mirrored, and otherwise adding pair by pair.
"""

from typing import NamedTuple

from oddconv.dispatch.binding import Call, serve
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.compiler.native import (
    Floats,
    Int32s,
    Int64s,
    Variant,
    address,
    for_rows,
    lowest_bit,
    prefetch,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.pairs import (
    NO_PAIRS,
    TILE,
    Pairs,
    ReadsTable,
    Table,
    late_pairs,
    late_table,
    present,
)
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import Epilogue, epilogue, store_sums
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear
from oddconv.kernels.cpu.simd.packing import by_tap, pixels
from oddconv.kernels.cpu.simd.tile import plain, round_up
from oddconv.kernels.cpu.simd.vector import fma, load, load_part, splat, store
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem

_BLOCKS = (6, 4, 2, 1)  # vectors in a block of channels
_PAIR_COST = 2  # of reading a list, in vectors


class _Job(NamedTuple):
    table: Table
    pairs: Pairs  # if given, they are followed backwards and the table is not read
    mirrored: int
    features: Pixels
    weights: Floats  # [taps, step]
    epilogue: Epilogue
    out_rows: int
    channels: int
    step: int  # the channels, in whole vectors


class _Scratch(NamedTuple):
    sums: Floats  # [TILE, step]
    ends: Int64s  # [TILE]: where each output's list ends
    lists: Int32s  # [TILE, taps, 2]: a neighbour's row, and where its weights start


@inline
def _list(v: Variant, job: _Job, s: _Scratch, first: int, count: int) -> None:
    t = job.table
    for i in range(count):
        s.ends[i] = 2 * i * t.taps
    for tap in range(t.taps):
        cells = t.entries + (tap * t.out_rows + first)
        weights = (t.taps - 1 - tap if job.mirrored else tap) * job.step
        for line in range(0, TILE, 16):  # a table has too many rows for the processor to follow
            prefetch(cells + (TILE + line))
        left = present(v, cells, count, 0, t.rows)
        while left:
            i = lowest_bit(left)
            end = s.ends[i]
            s.lists[end], s.lists[end + 1], s.ends[i], left = cells[i], weights, end + 2, left & left - 1


@inline
def _sum_lists(v: Variant, job: _Job, s: _Scratch, count: int) -> None:
    sums = registers(splat(v, 0))
    for block in range(0, job.channels, v.width):
        start = min(block, job.channels - v.width)
        features = job.features.data + start
        weights = job.weights + start
        for i in range(count):
            for j in range(v.vectors):
                sums[j] = splat(v, 0)
            place = 2 * i * job.table.taps
            end = s.ends[i]
            while place < end:
                row = features + s.lists[place] * job.features.pixel_step
                own = weights + s.lists[place + 1]
                for j in range(v.vectors):
                    sums[j] = fma(load(v, row + j * v.lanes), load(v, own + j * v.lanes), sums[j])
                place += 2
            for j in range(v.vectors):
                store(s.sums + (i * job.step + start + j * v.lanes), sums[j])


@inline
def _add_pairs(v: Variant, job: _Job, s: _Scratch, tile: int) -> None:
    t = job.table
    p = job.pairs
    clear(v, s.sums, TILE * job.step)
    for tap in range(t.taps):
        starts = p.starts + (tap * (p.tiles + 1) + tile)
        weights = job.weights + tap * job.step
        for i in range(tap * t.out_rows + starts[0], tap * t.out_rows + starts[1]):
            row = at(job.features, 0, p.outputs[i], 0)
            sums = s.sums + (p.inputs[i] - tile * TILE) * job.step
            for j in range(0, job.channels, v.lanes):
                store(sums + j, fma(load_part(v, row + j, job.channels - j), load(v, weights + j), load(v, sums + j)))


def _convolve(v: Variant, job: _Job, tile: int, scratch: _Scratch) -> None:
    first = tile * TILE
    count = min(TILE, job.out_rows - first)
    if address(job.pairs.starts):
        _add_pairs(v, job, scratch, tile)
    else:
        _list(v, job, scratch, first, count)
        _sum_lists(for_rows(v), job, scratch, count)
    store_sums(v, job.epilogue, (0, first, 0), scratch.sums, job.step, count, job.channels)


def blocked(p: SparseConvProblem) -> Variant:
    """The variant whose block, of `vectors` times `row_lanes`, covers the channels soonest without being wider."""
    v = plain(host(), p.dtype)
    lanes = min(v.lanes, 1 << p.channels.bit_length() - 1)
    fitting = [vectors for vectors in _BLOCKS if vectors * lanes <= p.channels]
    best = min(fitting, key=lambda vectors: -(-p.channels // (vectors * lanes)) * (vectors + _PAIR_COST))
    return v._replace(vectors=best, row_lanes=lanes)


def row_work(p: SparseConvProblem) -> int:
    """The cost of one output row in a matrix product's multiply-adds. Each one here waits for two loads."""
    return -(-p.taps // 4) * 8 * (p.channels + 32)


def _pack(program: Program, packed: View) -> None:
    weight = program.operand("weight", 3, halves=True)
    by_tap(program, View(weight.start, weight.shape[::-2], weight.steps[::-2], weight.dtype), packed)


def sums_program(call: Call[SparseConvProblem], v: Variant, backwards: bool) -> Program[SparseConvProblem]:
    """Record the launch, for the output or, if `backwards`, for the features' gradient.

    Each call must pass the table, and if `backwards` the pairs and `mirrored`.
    """
    p = call.problem
    program = Program(call, v)
    source, result = ("grad", "features") if backwards else ("features", "out")
    rows = program.late("rows" if backwards else "out_rows")
    step = round_up(p.channels, v.lanes)
    job = _Job(
        table=late_table(program),
        pairs=late_pairs(program) if backwards else NO_PAIRS,
        mirrored=program.late("mirrored") if backwards else False,
        features=pixels(program.operand(source, 2, unit_step=True, halves=True)),
        weights=program.derived("weight", by_tap, (p.taps, step), _pack),
        epilogue=epilogue(program, program.output(result, (p.channels,), rows=rows, halves=True)),
        out_rows=rows,
        channels=p.channels,
        step=step,
    )
    scratch = _Scratch(sums=TILE * step, ends=TILE, lists=2 * TILE * p.taps)
    program.launch(_convolve, v, job, tasks=-(-rows // TILE), work=job.table.out_rows * row_work(p), scratch=scratch)
    return program


def channelwise_score(spec: SparseConvProblem, target: None) -> float | Declined:
    if not spec.is_channelwise:
        return Declined(f"needs one input and one output channel in each group, got {spec.groups} groups")
    return Score.SPECIALISED


class Channelwise(ReadsTable[SparseConvProblem]):
    name = "channelwise"
    score = staticmethod(channelwise_score)

    def __init__(self, spec: SparseConvProblem, target: None) -> None:
        self._v = blocked(spec)

    def record(self, call: Call[SparseConvProblem]) -> Program[SparseConvProblem]:
        return sums_program(call, self._v, backwards=False)


serve(SPARSE_CONV, Channelwise)
