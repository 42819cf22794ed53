"""Deformable convolution, forward: interpolate a tile's samples into a small buffer, and multiply them at once.

x [N, C, *size], offset [N, G * taps * rank, *out], mask [N, G * taps, *out] and weight [M, C / groups, *kernel] -> out
[N, M, *out]. x is read channels-last, and copied first if it is not. The weight is packed as [groups, panels, taps, C /
groups, v.width]. The output has the memory order of x.

A task owns a tile of one image's outputs, for one group of channels. It samples a few taps side by side,
enough to give the tile product a long inner loop, and adds their product with the packed weights to the
tile's sums. Samples and sums stay in the second-level cache, and there is no column buffer.
"""

import math
from typing import NamedTuple

from oddconv.base.checks import Shape
from oddconv.base.sizes import equal, least, most
from oddconv.dispatch.binding import Call, serve
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.compiler.halves import as_factors
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, for_rows
from oddconv.kernels.cpu.deform import products_first, sampling
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, blend, locate, open_table
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.runtime.threads import THREAD_WORK
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import Epilogue, epilogue, store_sums
from oddconv.kernels.cpu.simd.matrix import at, clear
from oddconv.kernels.cpu.simd.packing import pack
from oddconv.kernels.cpu.simd.tile import Panels, for_factors, list_rows, multiply, round_up, row_step, tiled
from oddconv.ops.deform import DEFORM, DeformProblem
from oddconv.ops.images import ImageSpec

_DEPTH = 256  # samples side by side, where the taps allow it


class _Tiling(NamedTuple):
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    taps: int  # sampled side by side
    tile: int
    part: int  # output channels in a task
    samples_step: int
    sums_step: int
    cached: int


class _Job(NamedTuple):
    sampler: Sampler
    weights: Floats
    epilogue: Epilogue
    tiling: _Tiling


class _Scratch(NamedTuple):
    table: Table
    samples: Floats  # [tile, samples_step]
    sums: Floats  # [tile, sums_step]
    sample_rows: Int64s
    sum_rows: Int64s


def _convolve(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    s = job.sampler
    g = job.sampler.geometry
    z = job.tiling
    index, tile = divmod(index, -(-g.outputs // z.tile))
    index, part = divmod(index, -(-z.out_channels // z.part))
    image = index // z.groups
    group = index % z.groups
    first = tile * z.tile
    column = part * z.part
    count = min(z.tile, g.outputs - first)
    columns = min(z.part, z.out_channels - column)
    place = (image, first, group * z.out_channels + column)
    panels = -(-columns // v.width)
    table, samples, sums, sample_rows, sum_rows = scratch
    open_table(v, g, table, first, count)
    list_rows(v, sample_rows, samples, z.samples_step, count)
    list_rows(v, sum_rows, sums, z.sums_step, count)
    for i in range(count, count + v.rows):  # stale memory could hold denormals, which are slow
        sample_rows[i] = sample_rows[0]
    clear(v, sums, count * z.sums_step)
    panel_size = (g.taps * z.channels >> v.paired) * v.width
    depth = 0
    factors = as_factors(v, samples)
    weights = job.weights + (group * -(-z.out_channels // v.width) + column // v.width) * panel_size
    for tap in range(g.taps):
        channel = group * z.channels
        end = (group + 1) * z.channels
        while channel < end:
            offset_group = channel // g.offset_channels
            run = min(end, (offset_group + 1) * g.offset_channels) - channel
            locate(v, s, table, image, offset_group, tap, first, count)
            plane = at(s.image, image, 0, channel)
            blend(for_rows(v), s, table, plane, run, count, factors + depth, z.samples_step << v.paired, weights)
            channel = channel + run
            depth = depth + run
        if depth == z.taps * z.channels or tap == g.taps - 1:
            depth >>= v.paired
            b = Panels(weights, v.width, panel_size, panels)
            multiply(v, sample_rows, 1, b, depth, sum_rows, count, z.cached, True)
            weights = weights + depth * v.width
            depth = 0
    store_sums(v, job.epilogue, place, sums, z.sums_step, count, columns)


class Tiled(Planned[DeformProblem]):
    name = "tiled"

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        return sampling.too_large(spec) or Score.TUNED

    def __init__(self, spec: ImageSpec, target: None, taps: int | None = None) -> None:
        """`taps` is how many to sample side by side, which decides how a sum is rounded."""
        p = spec.layer
        machine = host()
        channels, out_channels = p.channels // p.groups, p.out_channels // p.groups
        v = tiled(machine, p.dtype, out_channels, rank=p.window.rank)
        g = self.geometry = sampling.geometry(v, p)
        self._v = sampling.fitted(v, min(channels, g.offset_channels))
        rounds = -(-g.taps // max(_DEPTH // channels, 1))
        taps = self.taps = taps or -(-g.taps // rounds)
        samples_step = row_step(v, taps * channels + v.lanes)
        sums_step = row_step(v, out_channels)
        self._largest = _Tiling(
            groups=p.groups,
            channels=channels,
            out_channels=out_channels,
            taps=taps,
            tile=min(max(machine.l2_bytes // 2 // ((samples_step + sums_step) * v.itemsize), 48), 96),
            part=out_channels,
            samples_step=samples_step,
            sums_step=sums_step,
            cached=machine.l1_bytes // 2,
        )

    def _tiling(self, p: DeformProblem, threads: int) -> _Tiling:
        """The tile sizes for this image size and thread count.

        No sum depends on where the tiles are cut, so they can be cut to suit the thread count.
        """
        v = self._v
        z = self._largest
        outputs = math.prod(p.out_size)
        tiles = -(-outputs // z.tile)
        images = most(p.batch * z.groups, 1)
        panels = -(-z.out_channels // v.width)
        # Each tile reads all its weights. So threads that lack a tile share out the weights before tiles get shorter.
        part = -(-panels // most(threads // (tiles * images), 1)) * v.width
        rest = images * -(-z.out_channels // part)
        tiles = -(-round_up(tiles * rest, threads) // rest)
        return z._replace(tile=round_up(-(-outputs // tiles), v.rows), part=part)

    def variant(self, call: Call[DeformProblem]) -> Variant:
        return for_factors(self._v, call.layouts["x"].dtype, self._largest.channels)

    def packed_shape(self, call: Call[DeformProblem]) -> Shape:
        v = self.variant(call)
        z = self._largest
        return z.groups, -(-z.out_channels // v.width), self.geometry.taps, z.channels >> v.paired, v.width

    def pack(self, program: Program[DeformProblem], packed: View, weight: View | None = None) -> None:
        """Record the packing of a weight [M, C / groups, taps], which by default is the call's."""
        weight = weight or program.operand("weight", 3, halves=True)
        pack(program, weight.split(0, self._largest.groups).transpose(0, 3, 2, 1), packed)

    def record(self, call: Call[DeformProblem]) -> Program[DeformProblem]:
        p = call.problem
        program = Program(call, self.variant(call))
        sampler = sampling.sampler(program, self.geometry)
        weights = program.derived("weight", Tiled, self.packed_shape(call), self.pack)
        out = program.output("out", p.out_shape, p.channels_last, halves=True)
        self.convolve(program, sampler, weights, epilogue(program, out))
        return program

    def convolve(self, program: Program[DeformProblem], sampler: Sampler, weights: View, ending: Epilogue) -> None:
        """Record the convolution itself, with packed weights. The call may have more groups, which those merge."""
        p = program.call.problem
        v = self.variant(program.call)
        work = p.work * (p.groups // self._largest.groups) + sampling.work(p, self.geometry)
        z = self._tiling(p, least(program.call.team.size, most(work // THREAD_WORK, 1)))
        job = _Job(sampler=sampler, weights=weights, epilogue=ending, tiling=z)
        scratch = _Scratch(
            table=sampling.table(v, z.tile),
            samples=z.tile * z.samples_step,
            sums=z.tile * z.sums_step,
            sample_rows=z.tile + v.rows,
            sum_rows=z.tile + v.rows,
        )
        tasks = p.batch * z.groups * -(-z.out_channels // z.part) * -(-math.prod(p.out_size) // z.tile)
        with program.plan.when(equal(products_first.record(program, job.sampler, job.weights, job.epilogue), 0)):
            program.launch(_convolve, v, job, tasks=tasks, work=work, scratch=scratch)


serve(DEFORM, Tiled)
