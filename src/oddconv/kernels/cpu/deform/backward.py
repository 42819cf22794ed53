"""Deformable convolution and aggregation, backward: cutting the work up, and adding the parts together."""

import math
from dataclasses import replace

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.deform import sampling
from oddconv.kernels.cpu.deform.backward_task import Job, Scratch, Tiling, backward
from oddconv.kernels.cpu.deform.depthwise import Depthwise, tap_weights
from oddconv.kernels.cpu.deform.sampling import Sampling
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.packing import channel_sums, pack, pixels, reorder, summed
from oddconv.kernels.cpu.simd.tile import plain, round_up, row_step, tiled
from oddconv.ops.checks import Array, Shape
from oddconv.ops.deform import DEFORM
from oddconv.ops.images import ImageSpec

_TASKS = 32  # wanted, where the shapes allow it


class Tiled(Bound):
    name = "tiled"
    depthwise = False

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        return sampling.too_large(spec) or Score.TUNED

    def __init__(self, spec: ImageSpec, target: None) -> None:
        p, self._machine = spec.layer, host()
        if self.depthwise:
            self._groups, self._channels, self._out_channels = 1, p.channels, p.channels
            self._v = plain(self._machine, p.dtype, rank=p.window.rank, depthwise=1)
        else:
            self._groups, self._channels = p.groups, p.channels // p.groups
            self._out_channels = p.out_channels // p.groups
            self._v = tiled(self._machine, p.dtype, min(self._channels, 32), rank=p.window.rank)
        self._geometry = sampling.geometry(self._v, p)

    def _tiling(self, p: Sampling) -> Tiling:
        v, machine = self._v, self._machine
        wide = p.batch * p.channels >= 64 * _TASKS // 2  # wider blocks repeat less work, but make fewer tasks
        block = round_up(min(64 if wide else 32, self._channels), v.width)
        blocks = -(-self._channels // block)
        grad_step = row_step(v, block if v.depthwise else self._out_channels)
        samples_step = row_step(v, (self._geometry.taps + 1) * block + v.lanes)
        fitting = machine.l2_bytes // 2 // ((grad_step + samples_step) * v.itemsize)
        return Tiling(
            batch=p.batch,
            runs=min(p.batch, -(-_TASKS // (self._groups * blocks))),
            groups=self._groups,
            channels=self._channels,
            out_channels=self._out_channels,
            block=block,
            blocks=blocks,
            tile=round_up(min(max(fitting, 24), 96), v.rows),
            grad_step=grad_step,
            samples_step=samples_step,
            sums_step=round_up(self._out_channels, v.width),
            cached=machine.l1_bytes // 2,
        )

    def _weights(self, program: Program, z: Tiling) -> View:
        v, taps = self._v, self._geometry.taps
        if v.depthwise:
            return tap_weights(program, taps)
        packed = program.temporary((z.groups, -(-z.channels // v.width), taps, z.out_channels, v.width))
        pack(program, program.operand("weight", 3).split(0, z.groups).transpose(0, 3, 1, 2), packed)
        return packed

    def _program(self, call: Call, z: Tiling, parts: dict[str, Shape]) -> Program:
        """It returns the image's gradient if that is wanted, and is given an array for each of `parts`."""
        p, v, g, program, wrt = call.problem, self._v, self._geometry, Program(call, self._v), call.wanted
        outputs, points = math.prod(p.out_size), p.offset_groups * g.taps
        x_grad = x_sums = program.output((p.batch, p.channels, *p.size), p.channels_last) if "x" in wrt else None
        if x_grad is not None and not p.channels_last:
            x_sums = program.temporary(x_grad.shape, channels_last=True)
        offset_grad, axis_step, mask_grad = pixels(None), 0, None
        if "offset" in parts:
            by_axis = View.dense(program.late("offset"), (2, points, p.window.rank, outputs), v.itemsize)
            offset_grad, axis_step = sampling.offsets(p, by_axis)
        if "mask" in parts:
            mask_grad = View.dense(program.late("mask"), (2, points, outputs), v.itemsize)
        job = Job(
            sampler=sampling.sampler(program, g),
            grad=pixels(program.operand("grad", 3)),
            weights=self._weights(program, z) if wrt & {"x", "offset", "mask"} else None,
            tiling=z,
            pixels=math.prod(p.size),
            x_grad=pixels(x_sums),
            offset_grad=offset_grad,
            axis_step=axis_step,
            mask_grad=pixels(mask_grad),
            weight_grad=program.late("weight") if "weight" in parts else None,
        )
        table, listed = sampling.table(v, z.tile), z.tile + g.taps * z.block + v.rows
        scratch = Scratch(
            table=table,
            grad=z.tile * z.grad_step,
            samples=z.tile * z.samples_step,
            dots=v.corners * table.step,
            waste=z.block + z.sums_step,
            reads=listed,
            writes=listed,
        )
        work = 2 * (p.work + sampling.work(p, g))
        program.launch(backward, v, job, tasks=z.runs * z.groups * z.blocks, work=work, scratch=scratch)
        if x_grad is not None and x_sums is not None and x_sums is not x_grad:
            reorder(program, x_sums, x_grad)
        return program

    def _parts(self, call: Call, z: Tiling) -> dict[str, Shape]:
        """The shape of each wanted gradient that comes in parts, with the parts first."""
        p, taps = call.problem, self._geometry.taps
        owner = np.arange(p.channels).reshape(p.offset_groups, -1)
        owner = owner // z.channels * z.blocks + owner % z.channels // z.block
        sharing = int((owner[:, -1] - owner[:, 0]).max()) + 1  # the most blocks in one offset group
        shapes = {name: (sharing, *layout.shape) for name, layout in call.layouts.items()}
        shapes["weight"] = (z.runs, z.groups, taps if self.depthwise else taps * z.channels, z.sums_step)
        return {name: shapes[name] for name in ("offset", "mask", "weight") if name in call.wanted}

    def _transposer(self, call: Call, shape: Shape) -> Program:
        """From the weight's sums [groups, inputs and taps, padded outputs] to its own order."""
        program = Program(call, self._v)
        sums = View.dense(program.late("sums"), shape, self._v.itemsize).transpose(0, 2, 1)
        sums = replace(sums, shape=(shape[0], self._out_channels, shape[1]))
        reorder(program, sums, program.output(sums.shape))
        return program

    def reshape(self, call: Call) -> Run:
        z, dtype, wrt = self._tiling(call.problem), self._v.dtype, call.wanted
        parts = self._parts(call, z)
        program = self._program(call, z, parts) if wrt - {"bias"} else None
        transposer = self._transposer(call, parts["weight"][1:]) if "weight" in parts else None
        allocate = dict.fromkeys(parts, buffers.zeros) | ({} if self.depthwise else {"weight": buffers.empty})

        def run(operands: Operands) -> dict[str, Array]:
            grads = {name: allocate[name](shape, dtype) for name, shape in parts.items()}
            images = [] if program is None else program(operands, **grads)
            grads = {name: summed(values) for name, values in grads.items()}
            if transposer is not None:
                grads["weight"] = transposer({}, sums=grads["weight"])[0].reshape(call.layouts["weight"].shape)
            if images:
                grads["x"] = images[0].astype(call.problem.dtype, copy=False)
            if "bias" in wrt:
                grads["bias"] = channel_sums(call.frame.native(operands["grad"]), dtype)
            return grads

        return run


class TiledDepthwise(Tiled):
    name = "depthwise"
    depthwise = True
    score = staticmethod(Depthwise.score)


serve(DEFORM.gradient, Tiled)
serve(DEFORM.gradient, TiledDepthwise)
