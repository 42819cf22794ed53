"""The weights as the transposed kernels read them. They are few, so the epilogue's scale goes into a copy of them."""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.packing import by_tap, in_order
from oddconv.kernels.cpu.simd.tile import round_up
from oddconv.ops.transposed import TransposedProblem


class _Scale(NamedTuple):
    weights: Floats
    scale: Floats
    scaled: Floats
    channels: int
    taps: int


def _scale(v: Variant, job: _Scale, index: int) -> None:
    for channel in range(job.channels):
        for i in range(channel * job.taps, (channel + 1) * job.taps):
            job.scaled[i] = job.weights[i] * job.scale[channel]


def by_channel(program: Program[TransposedProblem], scale: View | None) -> View:
    """The weights as [output channels, taps], times `scale` if there is one."""
    channels = program.call.problem.out_shape[1]
    taps = program.call.problem.window.taps
    weight = in_order(program, "weight", channels_last=False)
    if scale is None:
        return View.dense(weight.start, (channels, taps), weight.dtype)
    scaled = program.temporary((channels, taps))
    job = _Scale(weights=weight, scale=scale, scaled=scaled, channels=channels, taps=taps)
    program.launch(_scale, Variant(program.v.dtype), job, tasks=1, work=0)
    return scaled


def channels_innermost(program: Program[TransposedProblem], scale: View | None) -> View:
    """The weights as [taps, output channels rounded up to whole vectors], times `scale` if there is one."""
    p = program.call.problem
    shape = (p.window.taps, round_up(p.out_shape[1], program.v.lanes))
    if scale is None:
        return program.derived("weight", by_tap, shape, lambda once, out: by_tap(once, by_channel(once, None), out))
    by_tap(program, by_channel(program, scale), packed := program.temporary(shape))
    return packed
