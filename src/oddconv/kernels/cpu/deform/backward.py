"""Deformable convolution and aggregation, backward: cutting the work into tasks, and adding up their results.

grad [N, M, *out] and the operands of `forward` -> gradients in the shapes of x, offset, mask, weight and bias.

1. `windows.banding` cuts each image's outputs into bands, and measures which input pixels each band samples.
2. `backward_task.backward` runs for each band, block of channels and run of taps, and writes partial gradients.
3. `add_windows` sums the partial gradients of x, and `add_parts` the others, in a fixed order.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.deform import sampling
from oddconv.kernels.cpu.deform.backward_task import Job, Scratch, Tiling, backward
from oddconv.kernels.cpu.deform.depthwise import Depthwise, tap_weights
from oddconv.kernels.cpu.deform.sampling import Sampling
from oddconv.kernels.cpu.deform.windows import Blocks, add_windows, banding, late_windows, pixels_in
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.packing import in_either_order, in_order, pack, pixels, reorder
from oddconv.kernels.cpu.simd.sums import add_parts, sum_channels
from oddconv.kernels.cpu.simd.tile import plain, round_up, row_step, tiled
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DEFORM, DeformProblem
from oddconv.ops.images import ImageSpec

_BLOCK = 64  # channels
_TASKS = 32  # wanted, where the shapes allow it
_TASK_WORK = 1 << 20  # multiply-adds below which a task is not cut further
_SHORTEST_BAND = 32  # outputs
_USUAL_REACH = 16  # lines by which a window outgrows its band, for comparing the ways to cut


def _work(p: Sampling, g: sampling.Geometry) -> int:
    return 2 * (p.work + sampling.work(p, g))


class Tiled(Bound[DeformProblem | AggregateProblem]):
    name = "tiled"
    depthwise = False

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        return sampling.too_large(spec) or Score.TUNED

    def __init__(self, spec: ImageSpec, target: None) -> None:
        p = spec.layer
        self._machine = host()
        if self.depthwise:
            self._groups = 1
            self._channels = p.channels
            self._out_channels = p.channels
            self._v = plain(self._machine, p.dtype, rank=p.window.rank, depthwise=1)
        else:
            self._groups = p.groups
            self._channels = p.channels // p.groups
            self._out_channels = p.out_channels // p.groups
            self._v = tiled(self._machine, p.dtype, min(self._channels, _BLOCK), rank=p.window.rank)
        self._geometry = sampling.geometry(self._v, p)

    def _cuts(self, p: Sampling, tasks: int) -> tuple[int, int]:
        """How many bands of outputs and runs of taps give enough tasks, with the least memory for partial sums."""
        taps = self._geometry.taps
        size = math.prod(p.size)
        wanted = -(-min(_TASKS, _work(p, self._geometry) // _TASK_WORK) // max(tasks, 1))
        weights = taps * (1 if self.depthwise else self._out_channels)

        def cost(way: tuple[int, int]) -> tuple[int, int]:
            bands, cuts = way
            windows = min(size + (bands - 1) * _USUAL_REACH * size // p.size[0], bands * size)
            return max(wanted - bands * cuts, 0), bands * weights + cuts * (windows + size // 2)

        most = min(max(math.prod(p.out_size) // _SHORTEST_BAND, 1), _TASKS)
        return min(itertools.product([1 << n for n in range(most.bit_length())], range(1, taps + 1)), key=cost)

    def _tiling(self, p: Sampling) -> tuple[Blocks, Tiling, int]:
        """The blocks of channels, the tile sizes, and the largest number of bands in an image."""
        v = self._v
        machine = self._machine
        block = round_up(min(_BLOCK, self._channels), v.width)
        blocks = -(-self._channels // block)
        runs = min(p.batch, -(-_TASKS // (self._groups * blocks)))
        bands, cuts = self._cuts(p, runs * self._groups * blocks)
        grad_step = row_step(v, block if v.depthwise else self._out_channels)
        samples_step = row_step(v, (-(-self._geometry.taps // cuts) + 1) * block + v.lanes)
        fitting = machine.l2_bytes // 2 // ((grad_step + samples_step) * v.itemsize)
        band = -(-math.prod(p.out_size) // bands)
        c = Blocks(
            groups=self._groups,
            channels=self._channels,
            block=block,
            blocks=blocks,
            cuts=cuts,
            step=min(block, self._channels),
        )
        z = Tiling(
            batch=p.batch,
            runs=runs,
            out_channels=self._out_channels,
            tile=round_up(-(-band // -(-band // min(max(fitting, 24), 96))), v.rows),
            grad_step=grad_step,
            samples_step=samples_step,
            sums_step=round_up(self._out_channels, v.width),
            cached=machine.l1_bytes // 2,
        )
        return c, z, bands

    def _weights(self, program: Program[DeformProblem | AggregateProblem]) -> View:
        v = self._v
        taps = self._geometry.taps
        if v.depthwise:
            return tap_weights(program, taps)
        packed = program.temporary((self._groups, -(-self._channels // v.width), taps, self._out_channels, v.width))
        pack(program, program.operand("weight", 3, halves=True).split(0, self._groups).transpose(0, 3, 1, 2), packed)
        return packed

    def _grad(self, program: Program[DeformProblem | AggregateProblem], c: Blocks) -> View:
        """The output's gradient. If many tasks would each transpose the same tile of it, that is done once."""
        if not self.depthwise and c.blocks * c.cuts > 2:
            return in_order(program, "grad", channels_last=True, halves=True)
        return program.operand("grad", 3, halves=True)

    def _position_parts(
        self, program: Program[DeformProblem | AggregateProblem], c: Blocks, name: str
    ) -> tuple[View | None, View | None]:
        """Where the blocks write their parts of the offsets' or the mask's gradient, and where the sum belongs."""
        if name not in program.call.wanted:
            return None, None
        p = program.call.problem
        shape = program.call.layouts[name].shape
        owner = np.arange(p.channels).reshape(p.offset_groups, -1)
        owner = owner // c.channels * c.blocks + owner % c.channels // c.block
        sharing = owner[:, -1] - owner[:, 0] + 1  # the blocks in each offset group
        out = program.output(name, shape)
        if sharing.max() == 1:
            return out, None
        parts = program.temporary((int(sharing.max()), *shape))
        if sharing.min() < sharing.max():
            add_parts(program, replace(parts, shape=(0, *parts.shape)), parts)  # which clears them
        return parts, out

    def _record(
        self, program: Program[DeformProblem | AggregateProblem], c: Blocks, z: Tiling, bands: int, weight_parts: int
    ) -> None:
        """Record the launches. Each call must pass the fields of `Windows`, and `tasks`."""
        p = program.call.problem
        v = self._v
        g = self._geometry
        wanted = program.call.wanted
        outputs = math.prod(p.out_size)
        points = p.offset_groups * g.taps
        (offset, offset_sum), (mask, mask_sum) = (self._position_parts(program, c, name) for name in ("offset", "mask"))
        offset_grad = pixels(None)
        axis_step = 0
        if offset is not None:
            by_axis = View.dense(offset.start, (2, points, p.window.rank, outputs), v.dtype)
            offset_grad, axis_step = sampling.offsets(p, by_axis)
        rows = g.taps if self.depthwise else g.taps * c.channels
        weight = (
            program.temporary((max(z.runs * bands, 1), c.groups, rows, z.sums_step)) if "weight" in wanted else None
        )
        job = Job(
            sampler=sampling.sampler(program, g),
            grad=pixels(self._grad(program, c)),
            weights=self._weights(program) if wanted & {"x", "offset", "mask"} else None,
            blocks=c,
            tiling=z,
            windows=late_windows(program),
            offset_grad=offset_grad,
            axis_step=axis_step,
            mask_grad=pixels(mask and View.dense(mask.start, (2, points, outputs), v.dtype)),
            weight_grad=weight,
        )
        table = sampling.table(v, z.tile)
        scratch = Scratch(
            table=table,
            grad=z.tile * z.grad_step,
            samples=z.tile * z.samples_step,
            dots=v.corners * table.step,
            waste=c.block + z.sums_step,
            reads=z.tile + v.rows,
            writes=z.tile + g.taps * c.block + v.rows,
        )
        program.launch(backward, v, job, tasks=program.late("tasks"), work=_work(p, g), scratch=scratch)
        if "x" in wanted:
            add_windows(program, c, program.output("x", (p.batch, p.channels, *p.size), p.channels_last, halves=True))
        for parts, out in ((offset, offset_sum), (mask, mask_sum)):
            if parts is not None and out is not None:
                add_parts(program, parts, out)
        if weight is not None:
            self._finish_weight(program, weight, weight_parts)

    def _finish_weight(self, program: Program[DeformProblem | AggregateProblem], parts: View, count: int) -> None:
        """Sum the partial gradients [groups, inputs and taps, padded outputs] into the weight's own layout."""
        if parts.shape[0] > 1 or not program.call.problem.batch:
            add_parts(program, parts, parts, count)
        _, groups, rows, _ = parts.shape
        sums = replace(View.dense(parts.start, parts.shape[1:], parts.dtype), shape=(groups, rows, self._out_channels))
        out = program.output("weight", program.call.layouts["weight"].shape)
        reorder(program, sums.transpose(0, 2, 1), View.dense(out.start, (groups, self._out_channels, rows), out.dtype))

    def reshape(self, call: Call[DeformProblem | AggregateProblem]) -> Run:
        program = Program(call, self._v)
        c, z, most = self._tiling(call.problem)
        if "bias" in call.wanted:
            sum_channels(program, in_either_order(program, "grad"))
        if not call.wanted - {"bias"}:
            return program
        self._record(program, c, z, most, program.late("parts"))
        banded = banding(call, self._v, self._geometry, c, most)
        columns = c.cuts * c.groups * c.blocks

        def run(operands: Operands) -> dict[str, Array]:
            bands = banded(operands)
            count = bands.shape[1]
            size = pixels_in(bands)
            sums = buffers.empty((columns, size, c.step), self._v.dtype) if "x" in call.wanted else None
            parts = z.runs * count
            return program(
                operands, bands=bands, count=count, sums=sums, pixels=size, parts=parts, tasks=parts * columns
            )

        return run


class TiledDepthwise(Tiled):
    name = "depthwise"
    depthwise = True
    score = staticmethod(Depthwise.score)


serve(DEFORM.gradient, Tiled)
serve(DEFORM.gradient, TiledDepthwise)
