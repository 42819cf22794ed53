"""Depthwise deformable convolution and weightless aggregation, forward. No channels mix, so there is no product.

x [N, C, *size], read channels-last, with its offset and mask, and weights packed as [taps, C] -> out [N, C, *out].

A task owns a tile of one image's outputs. Each tap's samples are scaled by that tap's weights and added
straight into the tile's sums. Aggregation is the same with weights of one.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.binding import Call, serve
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.compiler.native import Floats, Variant, for_rows
from oddconv.kernels.cpu.deform import sampling
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, blend, locate, open_table
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import Epilogue, epilogue, store_sums
from oddconv.kernels.cpu.simd.matrix import at, clear
from oddconv.kernels.cpu.simd.packing import by_tap
from oddconv.kernels.cpu.simd.tile import plain, round_up, row_step
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DEFORM, DeformProblem
from oddconv.ops.images import ImageSpec


class _Job(NamedTuple):
    sampler: Sampler
    weights: Floats  # [taps, weights_step]
    weights_step: int
    epilogue: Epilogue
    channels: int
    tile: int
    sums_step: int


class _Scratch(NamedTuple):
    table: Table
    sums: Floats  # [tile, sums_step]


def _convolve(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    s = job.sampler
    g = job.sampler.geometry
    image, tile = divmod(index, -(-g.outputs // job.tile))
    first = tile * job.tile
    count = min(job.tile, g.outputs - first)
    place = (image, first, 0)
    table, sums = scratch
    open_table(v, g, table, first, count)
    clear(v, sums, count * job.sums_step)
    for group in range(job.channels // g.offset_channels):
        channel = group * g.offset_channels
        for tap in range(g.taps):
            locate(v, s, table, image, group, tap, first, count)
            plane = at(s.image, image, 0, channel)
            weights = job.weights + (tap * job.weights_step + channel)
            blend(for_rows(v), s, table, plane, g.offset_channels, count, sums + channel, job.sums_step, weights)
    store_sums(v, job.epilogue, place, sums, job.sums_step, count, job.channels)


def tap_weights(program: Program[DeformProblem | AggregateProblem], taps: int) -> View:
    """The weights as [taps, channels rounded up to whole vectors]. Aggregation's are ones."""
    shape = (taps, round_up(program.call.problem.channels, program.v.lanes))
    if "weight" not in program.call.layouts:
        return program.fixed(np.ones(shape, program.v.dtype))
    return program.derived(
        "weight", by_tap, shape, lambda p, packed: by_tap(p, p.operand("weight", 2, halves=True), packed)
    )


class Depthwise(Planned[DeformProblem | AggregateProblem]):
    name = "depthwise"

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        p = spec.layer
        if isinstance(p, DeformProblem) and not p.groups == p.channels == p.out_channels:
            return Declined(f"needs one input and one output channel in each group, got {p.groups} groups")
        return sampling.too_large(spec) or Score.SPECIALISED

    def __init__(self, spec: ImageSpec, target: None) -> None:
        p = spec.layer
        machine = host()
        whole = plain(machine, p.dtype, rank=p.window.rank, depthwise=1)
        g = self._geometry = sampling.geometry(whole, p)
        v = self._v = sampling.fitted(whole, g.offset_channels)
        self._tile = min(max(machine.l1_bytes // 2 // (g.offset_channels * v.itemsize) // 16, 1), 4) * 16
        self._sums_step = row_step(v, p.channels + v.lanes)

    def record(self, call: Call[DeformProblem | AggregateProblem]) -> Program[DeformProblem | AggregateProblem]:
        p = call.problem
        v = self._v
        g = self._geometry
        tile = self._tile
        program = Program(call, self._v)
        weights = tap_weights(program, g.taps)
        job = _Job(
            sampler=sampling.sampler(program, g),
            weights=weights,
            weights_step=weights.shape[1],
            epilogue=epilogue(program, program.output("out", p.out_shape, p.channels_last, halves=True)),
            channels=p.channels,
            tile=tile,
            sums_step=self._sums_step,
        )
        scratch = _Scratch(table=sampling.table(v, tile), sums=tile * self._sums_step)
        tasks = p.batch * -(-math.prod(p.out_size) // tile)
        program.launch(_convolve, v, job, tasks=tasks, work=sampling.work(p, g), scratch=scratch)
        return program


serve(DEFORM, Depthwise)
