"""Sparse convolution, forward: for a tile of outputs and a tap, list the pairs that exist and multiply them.

The product reads straight from the feature rows and adds into the tile's sums, so nothing is gathered, no
zero is multiplied and no two threads share an output. The same kernel computes the features' gradient, from
pairs sorted by input and the transposed weights.
"""

from typing import Any, NamedTuple

from oddconv.dispatch.kernel import Constants, Kernel
from oddconv.dispatch.options import thread_count
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.arrays import epilogue, pack, row_major
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import Machine, host
from oddconv.kernels.cpu.matrix import Epilogue, Pixels, begin_sums, end_sums
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, floats_at, int64s_at, lowest_bit, prefetch
from oddconv.kernels.cpu.pairs import NO_PAIRS, Pairs, Table, present, table_of
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import Panels, multiply, round_up, tiled
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.sparse_conv import SparseConvProblem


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
    tile: int
    cached: int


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


def _convolve(v: Variant, job: _Job, index: int, scratch: int) -> None:
    tile, group = divmod(index, job.groups)
    t, p, first, panels = job.table, job.pairs, tile * job.tile, -(-job.out_channels // v.width)
    count, place, step = min(job.tile, job.out_rows - first), (0, first, group * job.out_channels), panels * v.width
    sums = floats_at(v, scratch)
    reads = int64s_at(address(sums + (job.tile + 1) * step))
    writes, features = reads + (job.tile + v.rows), job.features.data + group * job.channels
    lists = _Lists(reads, writes, features, job.features.pixel_step, sums, step)
    begin_sums(v, job.epilogue, place, sums, step, count, job.out_channels)
    tap_size = job.channels * v.width
    for tap in range(t.taps):
        weights = Panels(job.weights + (group * panels * t.taps + tap) * tap_size, v.width, t.taps * tap_size, panels)
        start, end = first, first + count
        if address(p.starts):
            start, end = p.starts[tap * (p.tiles + 2) + tile], p.starts[tap * (p.tiles + 2) + tile + 1]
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
    end_sums(v, job.epilogue, place, sums, step, count, job.out_channels)


def tile_bits(machine: Machine, v: Variant, out_channels: int) -> int:
    """Tiles are as long as the cache allows: a tap's weights are loaded once for all its pairs in a tile."""
    rows = machine.l2_bytes // 4 // (round_up(out_channels, v.width) * v.itemsize)
    return min(max(rows.bit_length() - 1, 7), 9)


def convolve(
    v: Variant, features: Array, packed: Array, table: Table, pairs: Pairs, tile: int, out: Array, finish: Epilogue
) -> None:
    """Fill `out` [rows, groups * columns] through `finish`, its epilogue."""
    (groups, panels, _, channels, _), (rows, columns) = packed.shape, out.shape
    job = _Job(
        table, pairs, row_major(v, features), packed, finish, rows, groups, channels, columns // groups, tile,
        host().l2_bytes // 4,
    )  # fmt: skip
    scratch = (tile + 1) * panels * v.width * v.itemsize + 16 * (tile + v.rows)
    work = table.out_rows * -(-table.taps // 4) * groups * (channels + 16) * panels * v.width
    launch(_convolve, v, job, -(-rows // tile) * groups, work, scratch)


def by_group(p: SparseConvProblem, weight: Array) -> Array:
    """[groups, taps, C / groups, M / groups]."""
    return weight.reshape(p.taps, -1, p.groups, p.out_channels // p.groups).transpose(2, 0, 1, 3)


class Tiled(Kernel):
    name = "tiled"

    def prepare(self, problem: SparseConvProblem, constants: Constants) -> Any:
        v = tiled(host(), problem.dtype, problem.out_channels // problem.groups)
        if "weight" not in constants:
            return v, None
        return v, constants.derived((self, v, problem.groups), lambda: pack(v, by_group(problem, constants["weight"])))

    def run(
        self,
        p: SparseConvProblem,
        state: Any,
        /,
        features: Array,
        weight: Array,
        table: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        v, packed = state
        if packed is None:
            packed = pack(v, by_group(p, weight))
        out = aligned(p.out_shape, v.dtype)
        finish = epilogue(v, out.T[None], bias, None if residual is None else residual.T[None], p.relu)
        share = round_up(max(p.out_rows // (4 * thread_count()), 1), 64)  # no sum depends on where tiles are cut
        tile = min(1 << tile_bits(host(), v, p.out_channels // p.groups), share)
        convolve(v, features, packed, table_of(table, p.rows), NO_PAIRS, tile, out, finish)
        return out.astype(p.dtype, copy=False)


register_kernel(keys.SPARSE_CONV.op, Tiled(), layout="coo", dtypes=FLOATS)
