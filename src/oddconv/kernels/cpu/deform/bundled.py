"""Deformable convolution with narrow groups, as in ResNeXt, forward and backward.

weight [M, C / groups, *kernel] -> block-diagonal [M, C / merged groups, *kernel] -> the `Tiled` kernels.

Neighbouring groups are merged into one with a block-diagonal weight, until they fill a vector. The zeros take
lanes that would have been idle, and each sample is located and blended once for all of them. Zero times
infinity would carry NaN into the other groups, so a result with NaN in it is computed again, group by group.
Forward, both ways round their sums alike.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oddconv.base.bundles import bundle_size
from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.frame import ARRAYS
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant
from oddconv.kernels.cpu.deform import backward, forward, sampling
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Write
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import epilogue
from oddconv.kernels.cpu.simd.matrix import Pixels, at
from oddconv.kernels.cpu.simd.packing import COPY_WORK, pixels
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import bits, load_part
from oddconv.ops.deform import DEFORM, DeformProblem
from oddconv.ops.images import ImageSpec

_WIDTH = 16  # channels
_SCANNED = 16384  # outputs in a task


def _merged(p: DeformProblem) -> DeformProblem:
    size = bundle_size(p.groups, p.channels // p.groups, p.out_channels // p.groups, _WIDTH)
    return replace(p, groups=p.groups // size)


class _Merge(NamedTuple):
    weight: Pixels  # its axes are the output channel, the tap and the input channel
    outputs: int  # channels in a group
    inputs: int  # likewise
    groups: int  # in a bundle
    taps: int
    merged: Floats  # [M, groups * inputs, taps]


def _merge(v: Variant, job: _Merge, index: int) -> None:
    """Write one output channel of the block-diagonal weight."""
    first = index // job.outputs % job.groups * job.inputs
    row = job.merged + index * job.groups * job.inputs * job.taps
    for i in range(job.groups * job.inputs * job.taps):
        row[i] = 0
    for channel in range(job.inputs):
        for tap in range(job.taps):
            row[(first + channel) * job.taps + tap] = at(job.weight, index, tap, channel)[0]


class _Scan(NamedTuple):
    values: Floats
    size: int
    found: Int64s


def _scan(v: Variant, job: _Scan, index: int) -> None:
    end = min((index + 1) * _SCANNED, job.size)
    lanes = 0
    for i in range(index * _SCANNED, end, v.lanes):
        value = load_part(v, job.values + i, end - i)
        lanes |= bits(value != value)
    if lanes:
        job.found[0] = 1


def _has_nan(program: Program[DeformProblem], values: View) -> int:
    """Record a search of a dense array, and return the size that is then 1 if it holds NaN, and otherwise 0."""
    size = math.prod(values.shape)
    found = program.plan.temporary((1,), "int64")
    program.plan.steps.append(Write(found.start, 0))
    job = _Scan(values=values, size=size, found=found)
    program.launch(_scan, plain(host(), program.v.dtype), job, tasks=-(-size // _SCANNED), work=size * COPY_WORK // 2)
    return program.plan.read(found)


class Bundled(Planned[DeformProblem]):
    name = "bundled"

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        if _merged(spec.layer).groups == spec.layer.groups:
            return Declined(f"needs groups of at most {_WIDTH // 2} channels, that can be merged evenly")
        return sampling.too_large(spec) or Score.TUNED + 10

    def __init__(self, spec: ImageSpec, target: None) -> None:
        layer = _merged(spec.layer)
        self._bundle = spec.layer.groups // layer.groups
        self._merged = forward.Tiled(spec._replace(layer=layer), target)
        self._apart = forward.Tiled(spec, target, self._merged.taps)

    def _pack(self, program: Program[DeformProblem], packed: View) -> None:
        weight = program.operand("weight", 3, halves=True)
        out_channels, inputs, taps = weight.shape
        merged = program.temporary((out_channels, self._bundle * inputs, taps))
        job = _Merge(
            weight=pixels(weight),
            outputs=out_channels // program.call.problem.groups,
            inputs=inputs,
            groups=self._bundle,
            taps=taps,
            merged=merged,
        )
        program.launch(_merge, Variant(merged.dtype), job, tasks=out_channels, work=math.prod(merged.shape) * COPY_WORK)
        self._merged.pack(program, packed, merged)

    def record(self, call: Call[DeformProblem]) -> Program[DeformProblem]:
        p = call.problem
        program = Program(call, self._merged.variant(call))
        sampler = sampling.sampler(program, self._merged.geometry)
        weights = program.derived("weight", Bundled, self._merged.packed_shape(call), self._pack)
        out = program.output("out", p.out_shape, p.channels_last, halves=True)
        ending = epilogue(program, out)
        self._merged.convolve(program, sampler, weights, ending)
        with program.plan.when(_has_nan(program, out)):
            weights = program.temporary(self._apart.packed_shape(call))
            self._apart.pack(program, weights)
            self._apart.convolve(program, sampler, weights, ending)
        return program


def _diagonal(p: DeformProblem, merged_weight: Array) -> Array:
    """The view [bundles, groups in each, outputs, inputs and taps] of the blocks that are not zero."""
    size = merged_weight.shape[1] * p.groups // p.channels
    blocks = merged_weight.reshape(p.groups // size, size, p.out_channels // p.groups, size, -1)
    view: Array = np.einsum("bgogi->bgoi", blocks)
    return view


class BundledGrad(Bound[DeformProblem]):
    name = "bundled"
    score = staticmethod(Bundled.score)

    def __init__(self, spec: ImageSpec, target: None) -> None:
        p = spec.layer
        merged = _merged(spec.layer)
        self._layer = p
        self._weight_shape = (p.out_channels, p.channels // merged.groups, *p.window.kernel)
        self._merged = backward.Tiled(spec._replace(layer=merged), target)
        self._apart = backward.Tiled(spec, target)

    def _block_diagonal(self, weight: Array) -> Array:
        merged = np.zeros(self._weight_shape, np.promote_types(self._layer.dtype, np.float32))
        blocks = _diagonal(self._layer, merged)
        blocks[...] = weight.reshape(blocks.shape)
        return merged

    def reshape(self, call: Call[DeformProblem]) -> Run:
        frame = call.frame
        example = self._block_diagonal(np.zeros(call.layouts["weight"].shape))
        layouts = {**call.layouts, "weight": ARRAYS.layout(example)}
        merged = self._merged.reshape(call._replace(problem=_merged(call.problem), layouts=layouts, constants=None))
        apart = functools.cache(lambda: self._apart.reshape(call._replace(constants=None)))

        def run(operands: Operands) -> dict[str, Array]:
            weight = self._block_diagonal(frame.native(operands["weight"]))
            grads: dict[str, Array] = merged({**operands, "weight": frame.own(weight)})
            if "weight" in grads:
                blocks = np.ascontiguousarray(_diagonal(self._layer, grads["weight"]))
                grads["weight"] = blocks.reshape(call.layouts["weight"].shape)
            finite = all(np.isfinite(frame.native(frame.own(grad))).all() for grad in grads.values())
            return grads if finite else apart()(operands)

        return run


serve(DEFORM, Bundled)
serve(DEFORM.gradient, BundledGrad)
