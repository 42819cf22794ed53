"""Sparse convolution, forward: for a tile of outputs and a tap, list the pairs that exist and multiply them.

The product reads straight from the feature rows and adds into the tile's sums, so nothing is gathered, no
zero is multiplied and no two threads share an output. The same kernel computes the features' gradient, from
pairs sorted by input and the transposed weights.
"""

from typing import NamedTuple

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address, lowest_bit, prefetch
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.pairs import TILE, Pairs, Table, entries, late_pairs, late_table, present
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import Epilogue, epilogue, store_sums
from oddconv.kernels.cpu.simd.matrix import Pixels, clear
from oddconv.kernels.cpu.simd.packing import pack, pixels
from oddconv.kernels.cpu.simd.tile import Panels, multiply, round_up, tiled
from oddconv.ops.checks import Array
from oddconv.ops.rulebook import check_row_count
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem


class _Job(NamedTuple):
    table: Table
    pairs: Pairs  # if given, they are followed backwards and the table is not read
    features: Pixels
    weights: Floats
    epilogue: Epilogue
    out_rows: int
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    tile: int  # rows, a multiple of TILE
    cached: int


class _Scratch(NamedTuple):
    sums: Floats  # [tile + 1, whole panels]: the last row takes what padding adds
    reads: Int64s
    writes: Int64s


class _Lists(NamedTuple):
    """The addresses of the rows to multiply, and the first of the rows that they are taken from."""

    reads: Int64s
    writes: Int64s
    features: Floats
    features_step: int
    sums: Floats
    sums_step: int


@inline
def _list(lists: _Lists, i: int, source: int, target: int) -> None:
    row = lists.features + source * lists.features_step
    prefetch(row)
    lists.reads[i], lists.writes[i] = address(row), address(lists.sums + target * lists.sums_step)


def _convolve(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    tile, group = divmod(index, job.groups)
    t, p, first, panels = job.table, job.pairs, tile * job.tile, -(-job.out_channels // v.width)
    count, place, step = min(job.tile, job.out_rows - first), (0, first, group * job.out_channels), panels * v.width
    (sums, reads, writes), features = scratch, job.features.data + group * job.channels
    lists = _Lists(reads, writes, features, job.features.pixel_step, sums, step)
    clear(v, sums, count * step)
    tap_size = job.channels * v.width
    for tap in range(t.taps):
        weights = Panels(job.weights + (group * panels * t.taps + tap) * tap_size, v.width, t.taps * tap_size, panels)
        start, end = first, first + count
        if address(p.starts):
            starts = p.starts + tap * (p.tiles + 2)
            start, end = starts[first // TILE], starts[-(-(first + count) // TILE)]
        while start < end:  # more than once only where duplicate sites give a tile more pairs than rows
            cell, listed = tap * t.out_rows + start, 0
            if address(p.starts):
                listed = min(end - start, job.tile)
                for i in range(listed):
                    _list(lists, i, p.outputs[cell + i], p.inputs[cell + i] - first)
            else:
                for word in range(0, count, 64):
                    left = present(v, t.entries + (cell + word), count - word, t.rows)
                    for line in range(0, 64, 16):  # the next tap's entries are too far off for the processor to guess
                        prefetch(t.entries + (cell + t.out_rows + word + line))
                    while left:
                        i = word + lowest_bit(left)
                        _list(lists, listed, t.entries[cell + i], i)
                        left, listed = left & left - 1, listed + 1
            for i in range(v.rows):
                reads[listed + i], writes[listed + i] = reads[0], address(sums + job.tile * step)
            multiply(v, reads, 1, weights, job.channels, writes, listed, job.cached)
            start += job.tile
    store_sums(v, job.epilogue, place, sums, step, count, job.out_channels)


class Product:
    """The kernel for a layer's groups, each of `channels` inputs and `out_channels` outputs."""

    def __init__(self, p: SparseConvProblem, channels: int, out_channels: int) -> None:
        machine, self._groups, self._channels, self._out_channels = host(), p.groups, channels, out_channels
        v = self.v = tiled(machine, p.dtype, out_channels)
        self._cached, self._step = machine.l2_bytes // 4, round_up(out_channels, v.width)
        # Tiles are as long as the cache allows: a tap's weights are loaded once for all its pairs in a tile.
        fitting = self._cached // (self._step * v.itemsize)
        self.longest_tile = 1 << min(max(fitting.bit_length() - 1, 7), 9)
        self.row_work = -(-p.taps // 4) * p.groups * (channels + 16) * self._step
        self.packed_shape = (p.groups, self._step // v.width, p.taps, channels, v.width)

    def record(self, program: Program, rows: str, weights: View, backwards: bool) -> None:
        """Calls pass the table, `out`, `tile`, `tasks` and `work`, and if `backwards` the pairs."""
        v, table, width = self.v, late_table(program), self._groups * self._out_channels
        job = _Job(
            table=table,
            pairs=late_pairs(program) if backwards else Pairs(inputs=None, outputs=None, starts=None, tiles=0),
            features=pixels(program.operand(rows, 2, unit_step=True)),
            weights=weights,
            epilogue=epilogue(program, View.dense(program.late("out"), (2, width), v.itemsize)),
            out_rows=table.rows if backwards else table.out_rows,
            groups=self._groups,
            channels=self._channels,
            out_channels=self._out_channels,
            tile=program.late("tile"),
            cached=self._cached,
        )
        listed = self.longest_tile + v.rows
        scratch = _Scratch(sums=(self.longest_tile + 1) * self._step, reads=listed, writes=listed)
        program.launch(_convolve, v, job, tasks=program.late("tasks"), work=program.late("work"), scratch=scratch)


def by_group(program: Program) -> View:
    """The weight as [groups, taps, C / groups, M / groups]."""
    return program.operand("weight", 3).split(2, program.call.problem.groups).transpose(2, 0, 1, 3)


def _pack(program: Program, packed: View) -> None:
    pack(program, by_group(program), packed)


class Tiled(Bound):
    name = "tiled"

    def __init__(self, spec: SparseConvProblem, target: None) -> None:
        self._product = Product(spec, spec.channels // spec.groups, spec.out_channels // spec.groups)

    def reshape(self, call: Call) -> Run:
        p, product, program = call.problem, self._product, Program(call, self._product.v)
        weights = program.derived("weight", Tiled, product.packed_shape, _pack)
        product.record(program, "features", weights, backwards=False)
        dtype, shares = np.dtype(product.v.dtype), 4 * TILE * call.team.size

        def run(operands: Operands) -> Array:
            table = operands["table"]
            out_rows = table.array.shape[1]
            out = buffers.empty((out_rows, p.out_channels), dtype)
            tile = min(product.longest_tile, (out_rows // shares + 1) * TILE)  # no sum depends on where tiles are cut
            program(
                operands,
                entries=entries(table, call.frame),
                rows=check_row_count(operands["features"].shape[0]),
                out_rows=out_rows,
                out=out,
                tile=tile,
                tasks=-(-out_rows // tile) * p.groups,
                work=out_rows * product.row_work,
            )
            return out if p.dtype == product.v.dtype else out.astype(p.dtype)

        return run


serve(SPARSE_CONV, Tiled)
