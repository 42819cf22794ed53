"""Deformable convolution, forward: blend a tile's samples into a small buffer, and multiply them at once.

A task owns a tile of one image's outputs, for one group of channels. It samples a few taps side by side,
enough to give the tile product a long inner loop, and adds their product with the packed weights to the
tile's sums. Samples and sums stay in the second-level cache, and there is no column buffer.
"""

import functools
from typing import Any, NamedTuple

from oddconv.dispatch.kernel import Constants, Declined, Kernel, Score
from oddconv.dispatch.options import thread_count
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.cpu import sampling
from oddconv.kernels.cpu.arrays import epilogue, new_image, pack
from oddconv.kernels.cpu.machine import Machine, host
from oddconv.kernels.cpu.matrix import Epilogue, at, begin_sums, end_sums
from oddconv.kernels.cpu.native import Floats, Variant, address, floats_at, for_rows, int64s_at
from oddconv.kernels.cpu.sampling import Geometry, Sampler, blend, locate, open_table
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import Panels, list_rows, multiply, round_up, row_step, tiled
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.deform import DeformProblem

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


def _convolve(v: Variant, job: _Job, index: int, scratch: int) -> None:
    s, g, z = job.sampler, job.sampler.geometry, job.tiling
    index, tile = divmod(index, -(-g.outputs // z.tile))
    index, part = divmod(index, -(-z.out_channels // z.part))
    image, group, first, column = index // z.groups, index % z.groups, tile * z.tile, part * z.part
    count, columns = min(z.tile, g.outputs - first), min(z.part, z.out_channels - column)
    place, panels = (image, first, group * z.out_channels + column), -(-columns // v.width)
    table, scratch = open_table(v, g, scratch, first, count)
    samples = floats_at(v, scratch)
    sums = samples + z.tile * z.samples_step
    sample_rows = int64s_at(address(sums + z.tile * z.sums_step))
    sum_rows = sample_rows + (z.tile + v.rows)
    list_rows(v, sample_rows, samples, z.samples_step, count)
    list_rows(v, sum_rows, sums, z.sums_step, count)
    for i in range(count, count + v.rows):  # stale memory could hold denormals, which are slow
        sample_rows[i] = sample_rows[0]
    begin_sums(v, job.epilogue, place, sums, z.sums_step, count, columns)
    panel_size, depth = g.taps * z.channels * v.width, 0
    weights = job.weights + (group * -(-z.out_channels // v.width) + column // v.width) * panel_size
    for tap in range(g.taps):
        channel, end = group * z.channels, (group + 1) * z.channels
        while channel < end:
            offset_group = channel // g.offset_channels
            run = min(end, (offset_group + 1) * g.offset_channels) - channel
            locate(v, s, table, image, offset_group, tap, first, count)
            plane = at(s.image, image, 0, channel)
            blend(for_rows(v), s, table, plane, run, count, samples + depth, z.samples_step, weights)
            channel, depth = channel + run, depth + run
        if depth == z.taps * z.channels or tap == g.taps - 1:
            multiply(v, sample_rows, 1, Panels(weights, v.width, panel_size, panels), depth, sum_rows, count, z.cached)
            weights, depth = weights + depth * v.width, 0
    end_sums(v, job.epilogue, place, sums, z.sums_step, count, columns)


@functools.lru_cache(256)
def _layout(p: DeformProblem, machine: Machine, threads: int) -> tuple[Variant, Geometry, _Tiling]:
    """No sum depends on where the tiles are cut, so they can be cut to suit the thread count."""
    channels, out_channels = p.channels // p.groups, p.out_channels // p.groups
    v = tiled(machine, p.dtype, out_channels, rank=p.window.rank)
    g = sampling.geometry(v, p)
    v = sampling.fitted(v, min(channels, g.offset_channels))
    taps = min(max(_DEPTH // channels, 1), g.taps)
    taps = -(-g.taps // -(-g.taps // taps))
    samples_step, sums_step = row_step(v, taps * channels + v.lanes), row_step(v, out_channels)
    largest = min(max(machine.l2_bytes // 2 // ((samples_step + sums_step) * v.itemsize), 48), 96)
    tiles, images, panels = -(-g.outputs // largest), max(p.batch * p.groups, 1), -(-out_channels // v.width)
    # Each tile reads all its weights. So threads that lack a tile share out the weights before tiles get shorter.
    part = -(-panels // max(threads // (tiles * images), 1)) * v.width
    rest = images * -(-out_channels // part)
    tile = round_up(-(-g.outputs // -(-round_up(tiles * rest, threads) // rest)), v.rows)
    sizes = p.groups, channels, out_channels, taps, tile, part
    return v, g, _Tiling(*sizes, samples_step, sums_step, machine.l1_bytes // 2)


def _packed(v: Variant, p: DeformProblem, weight: Array) -> Array:
    return pack(v, weight.reshape(p.groups, p.out_channels // p.groups, -1, p.window.taps).transpose(0, 3, 2, 1))


class Tiled(Kernel):
    name = "tiled"

    def score(self, problem: DeformProblem) -> float | Declined:
        return sampling.too_large(problem) or Score.TUNED

    def prepare(self, problem: DeformProblem, constants: Constants) -> Any:
        machine = host()
        if "weight" not in constants:
            return machine, None
        v = _layout(problem, machine, 1)[0]
        return machine, constants.derived((self, v, problem.groups), lambda: _packed(v, problem, constants["weight"]))

    def run(
        self,
        p: DeformProblem,
        state: Any,
        /,
        x: Array,
        offset: Array,
        weight: Array,
        mask: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        machine, packed = state
        v, g, z = _layout(p, machine, thread_count())
        out = new_image(v, p.out_shape, p.channels_last)
        job = _Job(
            sampling.sampler(v, p, g, x, offset, mask),
            _packed(v, p, weight) if packed is None else packed,
            epilogue(v, out, bias, residual, p.relu),
            z,
        )
        buffers = z.tile * (z.samples_step + z.sums_step) * v.itemsize + 16 * (z.tile + v.rows)
        tasks = p.batch * p.groups * -(-z.out_channels // z.part) * -(-g.outputs // z.tile)
        launch(_convolve, v, job, tasks, p.work + sampling.work(p, g), sampling.table_bytes(v, z.tile) + buffers)
        return out.astype(p.dtype, copy=False)


register_kernel(keys.DEFORM.op, Tiled(), dtypes=FLOATS)
