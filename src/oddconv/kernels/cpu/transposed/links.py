"""The lists by which the channels-last transposed kernels gather: along each axis, what reaches each place.

Forward, a place is an output, and its links are to inputs in rising order. Backward it is the other way round. A task
makes the lists: once if the image's size is known, and otherwise in every call.
"""

import functools
from typing import NamedTuple

import numpy as np

from oddconv.base.sizes import Size, least
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Int64s, Variant
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.ops.transposed import TransposedProblem


class Links(NamedTuple):
    """Along one axis: for each place, its links to the other side. Offsets are in elements.

    From `begin` to `end`, a place has the links of the place one `period` back, moved on by `shift`.
    """

    starts: Int64s  # [places + 1]
    others: Int64s
    taps: Int64s
    places: int
    begin: int
    end: int
    period: int
    shift: int


class _Job(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    pad: int
    backward: int
    step: int  # from one place of the other side to the next
    tap_step: int
    starts: Int64s  # [places + 2]
    others: Int64s  # [inputs * kernel]
    taps: Int64s  # likewise


def _list(v: Variant, job: _Job, index: int) -> None:
    """A counting sort of the (input, tap) pairs by their place. One pass counts, and the next deals them out."""
    places = job.inputs if job.backward else job.outputs
    for place in range(places + 2):
        job.starts[place] = 0
    for dealing in range(2):
        for source in range(job.inputs):
            for tap in range(job.kernel):
                target = source * job.stride - job.pad + tap * job.dilation
                if 0 <= target < job.outputs:
                    cursor = job.starts + ((source if job.backward else target) + 2 - dealing)
                    if dealing:
                        job.others[cursor[0]] = (target if job.backward else source) * job.step
                        job.taps[cursor[0]] = tap * job.tap_step
                    cursor[0] += 1
        for place in range(0 if dealing else places + 1):
            job.starts[place + 1] += job.starts[place]


def _launch(plan: Plan, job: _Job) -> None:
    plan.launch(_list, Variant(), job, tasks=1, work=0)


@functools.cache
def _lister() -> Executor:
    plan = Plan()
    _launch(plan, _Job(*map(plan.argument, _Job._fields)))
    return Executor(plan)


def links(plan: Plan, p: TransposedProblem, padded: int, backward: bool) -> tuple[Links, Links]:
    """The links of the rows and of the columns, for weights [taps, `padded`]."""
    channels = p.out_shape[1]
    width = p.out_size[1] if backward else p.size[1]
    rows = _along(plan, p, 0, width * channels, p.window.kernel[1] * padded, backward)
    return rows, _along(plan, p, 1, channels, padded, backward)


def _along(plan: Plan, p: TransposedProblem, axis: int, step: int, tap_step: int, backward: bool) -> Links:
    w = p.window
    stride = w.stride[axis]
    pad = w.pad_begin[axis]
    reach = w.span[axis] - 1
    inputs = p.size[axis]
    outputs = p.out_size[axis]
    places = inputs if backward else outputs
    free = isinstance(inputs * step, Size)
    lengths = (places + 2, inputs * w.kernel[axis], inputs * w.kernel[axis])
    starts, others, taps = (plan.temporary((n,), "int64") if free else np.zeros(n, np.int64) for n in lengths)
    job = _Job(
        inputs=inputs,
        outputs=outputs,
        kernel=w.kernel[axis],
        stride=stride,
        dilation=w.dilation[axis],
        pad=pad,
        backward=backward,
        step=step,
        tap_step=tap_step,
        starts=starts,
        others=others,
        taps=taps,
    )
    if free:
        _launch(plan, job)
    else:
        _lister()(Team(1, False, None), **job._asdict())
    if backward:  # the places none of whose taps falls outside the other side
        begin = -(-pad // stride)
        end = -((reach - pad - outputs) // stride)
        period = 1
        shift = stride * step
    else:
        begin = reach - pad - stride + 1
        end = inputs * stride - pad
        period = stride
        shift = step
    return Links(starts, others, taps, places, begin, least(end, places), period, shift)
