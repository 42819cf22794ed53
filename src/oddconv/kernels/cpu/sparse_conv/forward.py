"""Sparse convolution, forward: for a tile of outputs and a tap, list the pairs that exist and multiply them.

features [rows, C], weight [taps, C / groups, M] and table [taps, out_rows] of input rows or -1 -> out [out_rows, M].
The weight is packed as [groups, panels, taps, C / groups, v.width].

The product reads straight from the feature rows and adds into the tile's sums, so nothing is gathered, no
zero is multiplied and no two threads share an output. The same kernel computes the features' gradient with the
transposed weights: from a symmetric table with its taps mirrored, and otherwise from pairs sorted by input.
"""

from collections.abc import Callable
from typing import NamedTuple

from oddconv.base.sizes import equal, least, most
from oddconv.dispatch.binding import Call, serve
from oddconv.kernels.cpu.compiler.halves import is_half, typed_like
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address, floats_at, lowest_bit, prefetch
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.pairs import NO_PAIRS, TILE, Pairs, ReadsTable, Table, late_pairs, late_table, present
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import Epilogue, epilogue, store_sums
from oddconv.kernels.cpu.simd.marks import SLICE, marks_if_sparse
from oddconv.kernels.cpu.simd.matrix import Pixels, clear, pad_row
from oddconv.kernels.cpu.simd.nonzero import AHEAD, Marked, multiply_nonzero, skipping
from oddconv.kernels.cpu.simd.packing import pack, pixels
from oddconv.kernels.cpu.simd.tile import Panels, for_factors, multiply, round_up, tiled
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem

_TASKS_PER_THREAD = 4
_WIDENED = 8  # register tiles of half-precision rows that are converted at a time


class _Job(NamedTuple):
    table: Table
    pairs: Pairs  # if given, they are followed backwards and the table is not read
    mirrored: int
    features: Pixels
    weights: Floats  # [groups, panels, taps, depth, v.width]
    epilogue: Epilogue
    out_rows: int
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    tile: int  # rows, a multiple of TILE
    parts: int  # runs of panels, into which a group's output channels are cut
    cached: int
    marks: Int64s = None  # [rows, groups, slices], for the variant that skips zeros


class _Scratch(NamedTuple):
    sums: Floats  # [tile + 1, whole panels]: the last row takes what padding adds
    reads: Int64s
    writes: Int64s
    marks: Int64s
    spare: Floats  # [_WIDENED * v.rows, channels in whole vectors], or [tile, a block] if zeros are skipped


class _Lists(NamedTuple):
    """The addresses of the rows to multiply, and the first of the rows that they are taken from."""

    reads: Int64s
    writes: Int64s
    features: Floats
    features_step: int
    sums: Floats
    sums_step: int
    listed_marks: Int64s
    marks: Int64s
    marks_step: int


@inline
def _list(v: Variant, lists: _Lists, i: int, source: int, target: int) -> None:
    if v.skips:
        prefetch(lists.marks + source * lists.marks_step)
        lists.listed_marks[i] = address(lists.marks + source * lists.marks_step)
    row = lists.features + source * lists.features_step
    prefetch(row)
    lists.reads[i], lists.writes[i] = address(row), address(lists.sums + target * lists.sums_step)


@inline
def _multiply(v: Variant, job: _Job, s: _Scratch, weights: Panels, listed: int) -> None:
    """Multiply the `listed` feature rows by one tap's weights, and add them to their sums.

    Rows of a half type that the product cannot take are widened, a few at a time, in the first-level cache.
    """
    features = job.features.data
    depth = job.channels >> v.paired
    widens = is_half(features) and not v.paired
    run = _WIDENED * v.rows if widens else max(listed, 1)
    step = -(-job.channels // v.lanes) * v.lanes
    for first in range(0, listed, run):
        count = min(run, listed - first)
        for i in range(count if widens else 0):
            pad_row(v, typed_like(features, floats_at(v, s.reads[first + i])), s.spare + i * step, job.channels)
            s.reads[first + i] = address(s.spare + i * step)
        for i in range(listed, listed + v.rows if first + count == listed else 0):
            s.reads[i] = s.reads[first]
        multiply(v, s.reads + first, 1, weights, depth, s.writes + first, count, job.cached, True)


@inline
def _multiply_nonzero(v: Variant, job: _Job, s: _Scratch, weights: Panels, listed: int) -> None:
    multiply_nonzero(v, Marked(job.features.data, s.reads, s.marks, listed, job.channels), weights, s.writes, s.spare)


def _convolve(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    t = job.table
    p = job.pairs
    tile, part = divmod(index, job.parts)
    tile, group = divmod(tile, job.groups)
    all_panels = -(-job.out_channels // v.width)
    first = tile * job.tile
    block = max(v.skips, 1)
    panel = part * (all_panels // block) // job.parts * block
    count = min(job.tile, job.out_rows - first)
    panels = (part + 1) * (all_panels // block) // job.parts * block - panel
    place = (0, first, group * job.out_channels + panel * v.width)
    step = panels * v.width
    sums = scratch.sums
    features = job.features.data + group * job.channels
    slices = -(-job.channels // SLICE)
    marks = job.marks + group * slices
    lists = _Lists(
        scratch.reads,
        scratch.writes,
        features,
        job.features.pixel_step,
        sums,
        step,
        scratch.marks,
        marks,
        job.groups * slices,
    )
    clear(v, sums, count * step)
    tap_size = (job.channels >> v.paired) * v.width
    next_tap = -t.out_rows if job.mirrored else t.out_rows
    own = job.weights + (group * all_panels + panel) * t.taps * tap_size
    for tap in range(t.taps):
        weights = Panels(own + tap * tap_size, v.width, t.taps * tap_size, panels)
        start, end = first, first + count
        if address(p.starts):
            starts = p.starts + tap * (p.tiles + 1)
            start, end = starts[first // TILE], starts[-(-(first + count) // TILE)]
        while start < end:  # more than once only where duplicate sites give a tile more pairs than rows
            cell = (t.taps - 1 - tap if job.mirrored else tap) * t.out_rows + start
            listed = 0
            if address(p.starts):
                listed = min(end - start, job.tile)
                for i in range(listed):
                    _list(v, lists, i, p.outputs[cell + i], p.inputs[cell + i] - first)
            else:
                for word in range(0, count, 64):
                    left = present(v, t.entries + (cell + word), count - word, 0, t.rows)
                    for line in range(0, 64, 16):  # the next tap's entries are too far off for the processor to guess
                        prefetch(t.entries + (cell + next_tap + word + line))
                    while left:
                        i = word + lowest_bit(left)
                        _list(v, lists, listed, t.entries[cell + i], i)
                        left = left & left - 1
                        listed = listed + 1
            for i in range(v.rows):
                scratch.writes[listed + i] = address(sums + job.tile * step)
            if v.skips:
                _multiply_nonzero(v, job, scratch, weights, listed)
            else:
                _multiply(v, job, scratch, weights, listed)
            start += job.tile
    store_sums(v, job.epilogue, place, sums, step, count, min(step, job.out_channels - panel * v.width))


class Product:
    """The kernel for a layer's groups, each of `channels` inputs and `out_channels` outputs."""

    def __init__(self, p: SparseConvProblem, channels: int, out_channels: int) -> None:
        machine = host()
        self._groups = p.groups
        self._channels = channels
        self._out_channels = out_channels
        v = self.v = tiled(machine, p.dtype, out_channels)
        self._cached = machine.l2_bytes // 4
        self._step = round_up(out_channels, v.width)
        self._taps = p.taps
        # Tiles are as long as the cache allows: a tap's weights are loaded once for all its pairs in a tile.
        fitting = self._cached // (self._step * v.itemsize)
        self._longest = 1 << min(max(fitting.bit_length() - 1, 7), 9)
        self.row_work = -(-p.taps // 4) * p.groups * (channels + 16) * self._step
        self._panels = self._step // v.width
        self._is_heavy = p.taps * channels * self._step * v.itemsize > self._cached

    def cut(self, rows: int, threads: int, block: int = 1) -> tuple[int, int, int]:
        """The `tile`, `parts` and `tasks` of a call. No sum depends on them, so they can suit the thread count.

        Each tile reads all the weights. So where those overflow the cache, columns are cut before tiles are shortened.
        A part is whole runs of `block` panels.
        """
        wanted = _TASKS_PER_THREAD * threads
        parts = least(wanted // (rows // self._longest + 1) + 1, self._panels // block) if self._is_heavy else 1
        tiles = most(-(-wanted // parts), -(-rows // self._longest))
        tile = least(self._longest, round_up(rows // tiles + 1, TILE))
        return tile, parts, -(-rows // tile) * self._groups * parts

    def program(
        self, call: Call[SparseConvProblem], weight: Callable[[Program[SparseConvProblem]], View], backwards: bool
    ) -> Program[SparseConvProblem]:
        """Record the launch, for the output or, if `backwards`, for the features' gradient.

        `weight` gives a view [groups, taps, channels, out_channels]. Each call must pass the table, and if
        `backwards` the pairs and `mirrored`.
        """
        source, result = ("grad", "features") if backwards else ("features", "out")
        v = for_factors(self.v, call.layouts[source].dtype, self._channels)
        program = Program(call, v)
        table = late_table(program)
        rows = program.late("rows" if backwards else "out_rows")
        shape = (self._groups, self._panels, self._taps, self._channels >> v.paired, v.width)
        features = program.operand(source, 2, unit_step=True, halves=True)
        out = program.output(result, (self._groups * self._out_channels,), rows=rows, halves=True)
        weights = program.derived("weight", Product, shape, lambda once, packed: pack(once, weight(once), packed))
        job = _Job(
            table=table,
            pairs=late_pairs(program) if backwards else NO_PAIRS,
            mirrored=program.late("mirrored") if backwards else False,
            features=pixels(features),
            weights=weights,
            epilogue=epilogue(program, out),
            out_rows=rows,
            groups=self._groups,
            channels=self._channels,
            out_channels=self._out_channels,
            tile=0,
            parts=0,
            cached=self._cached,
        )
        work = table.out_rows * self.row_work
        skips = 0
        sparing, break_even = skipping(v, self._panels, self._channels, host())
        if break_even > 0:
            read = (1, table.out_rows if backwards else table.rows, self._groups, self._channels)
            marks, skips = marks_if_sparse(program, job.features, read, weights, break_even, work)
            with program.plan.when(skips):
                spare = self._longest * sparing.skips * v.width * (self._channels > SLICE)
                self._launch(program, sparing, job._replace(marks=marks), spare, work)
        with program.plan.when(equal(skips, 0)):
            widened = _WIDENED * v.rows * round_up(self._channels, v.lanes) * (features.itemsize == 2)
            self._launch(program, v, job, widened, work)
        return program

    def _launch(self, program: Program[SparseConvProblem], v: Variant, job: _Job, spare: int, work: int) -> None:
        tile, parts, tasks = self.cut(job.out_rows, program.call.team.size, max(v.skips, 1))
        listed = self._longest + max(v.rows, AHEAD)
        scratch = _Scratch((self._longest + 1) * self._step, reads=listed, writes=listed, marks=listed, spare=spare)
        program.launch(_convolve, v, job._replace(tile=tile, parts=parts), tasks=tasks, work=work, scratch=scratch)


def by_group(program: Program[SparseConvProblem]) -> View:
    """The weight as [groups, taps, C / groups, M / groups]."""
    return program.operand("weight", 3, halves=True).split(2, program.call.problem.groups).transpose(2, 0, 1, 3)


class Tiled(ReadsTable[SparseConvProblem]):
    name = "tiled"

    def __init__(self, spec: SparseConvProblem, target: None) -> None:
        self._product = Product(spec, spec.channels // spec.groups, spec.out_channels // spec.groups)

    def record(self, call: Call[SparseConvProblem]) -> Program[SparseConvProblem]:
        return self._product.program(call, by_group, backwards=False)


serve(SPARSE_CONV, Tiled)
