"""Depthwise deformable convolution and weightless aggregation, forward. No channels mix, so there is no product.

A task owns a tile of one image's outputs. Each tap's samples are scaled by that tap's weights and added
straight into the tile's sums. Aggregation is the same with weights of one.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Declined, Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.cpu import sampling
from oddconv.kernels.cpu.arrays import contiguous, epilogue, new_image
from oddconv.kernels.cpu.machine import Machine, host
from oddconv.kernels.cpu.matrix import Epilogue, at, begin_sums, end_sums
from oddconv.kernels.cpu.native import Floats, Variant, floats_at, for_rows
from oddconv.kernels.cpu.sampling import Geometry, Sampler, Sampling, blend, locate, open_table
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain, row_step
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.deform import DeformProblem


class _Job(NamedTuple):
    sampler: Sampler
    weights: Floats  # [taps, channels]
    epilogue: Epilogue
    channels: int
    tile: int
    sums_step: int


def _convolve(v: Variant, job: _Job, index: int, scratch: int) -> None:
    s, g = job.sampler, job.sampler.geometry
    image, tile = divmod(index, -(-g.outputs // job.tile))
    first = tile * job.tile
    count, place = min(job.tile, g.outputs - first), (image, first, 0)
    table, scratch = open_table(v, g, scratch, first, count)
    sums = floats_at(v, scratch)
    begin_sums(v, job.epilogue, place, sums, job.sums_step, count, job.channels)
    for group in range(job.channels // g.offset_channels):
        channel = group * g.offset_channels
        for tap in range(g.taps):
            locate(v, s, table, image, group, tap, first, count)
            plane, weights = at(s.image, image, 0, channel), job.weights + (tap * job.channels + channel)
            blend(for_rows(v), s, table, plane, g.offset_channels, count, sums + channel, job.sums_step, weights)
    end_sums(v, job.epilogue, place, sums, job.sums_step, count, job.channels)


@functools.lru_cache(256)
def _layout(p: Sampling, machine: Machine) -> tuple[Variant, Geometry, int, int]:
    v = sampling.fitted(plain(machine, p.dtype, rank=p.window.rank, depthwise=1), p.channels // p.offset_groups)
    tile = min(max(machine.l1_bytes // 2 // (p.channels // p.offset_groups * v.itemsize) // 16, 1), 4) * 16
    return v, sampling.geometry(v, p), tile, row_step(v, p.channels + v.lanes)


def tap_weights(v: Variant, g: Geometry, channels: int, weight: Array | None) -> Any:
    """[taps, channels]."""
    return np.ones((g.taps, channels), v.dtype) if weight is None else contiguous(v, weight.reshape(channels, -1).T)


class Depthwise(Kernel):
    name = "depthwise"

    def score(self, problem: Sampling) -> float | Declined:
        if isinstance(problem, DeformProblem) and not problem.groups == problem.channels == problem.out_channels:
            return Declined(f"needs one input and one output channel in each group, got {problem.groups} groups")
        return sampling.too_large(problem) or Score.SPECIALISED

    def run(
        self,
        p: Sampling,
        state: None,
        /,
        x: Array,
        offset: Array,
        weight: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        v, g, tile, sums_step = _layout(p, host())
        out = new_image(v, p.out_shape, p.channels_last)
        finish = epilogue(v, out, bias, residual, isinstance(p, DeformProblem) and p.relu)
        weights = tap_weights(v, g, p.channels, weight)
        job = _Job(sampling.sampler(v, p, g, x, offset, mask), weights, finish, p.channels, tile, sums_step)
        scratch = sampling.table_bytes(v, tile) + tile * sums_step * v.itemsize
        launch(_convolve, v, job, p.batch * -(-g.outputs // tile), sampling.work(p, g), scratch)
        return out.astype(p.dtype, copy=False)


register_kernel(keys.DEFORM.op, Depthwise(), dtypes=FLOATS)
register_kernel(keys.AGGREGATE.op, Depthwise(), dtypes=FLOATS)
