"""The logistic function, for the masks of deformable nodes: logits [rows, count] -> out [rows, count].

It has its own exponential, since tasks call no libm. Results are within a few units in the last place, except that
those near or below the smallest normal number are 0: denormals would slow the convolution down. NaN stays NaN.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from oddconv.base.checks import Array
from oddconv.dispatch.options import team
from oddconv.kernels.cpu.compiler.native import I32, Floats, Variant, intrinsic
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.machine import Machine, host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import emit_splat, floor, fma, load_part, splat, store_part, where

_TASK_SIZE = 4096  # elements
_WORK = 32  # multiply-adds in the time of one element
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693359375  # has so few bits that its product with an exponent is exact
_LN2_LOW = -2.121944400546905827679e-4


class _Job(NamedTuple):
    logits: Floats
    row_step: int
    row_size: int
    out: Floats


@intrinsic
def _power_of_two(exponent: Any) -> Any:
    """2 ** exponent, for floats that are whole and give a normal number."""
    bits = exponent.dtype.bitwidth
    bias, fraction_bits = (127, 23) if bits == 32 else (1023, 52)
    lanes = exponent.lanes
    word = ir.IntType(bits)

    def emit(builder: Any, value: Any) -> Any:
        whole = builder.sext(builder.fptosi(value, ir.VectorType(I32, lanes)), ir.VectorType(word, lanes))
        biased = builder.add(whole, emit_splat(builder, word(bias), lanes))
        return builder.bitcast(builder.shl(biased, emit_splat(builder, word(fraction_bits), lanes)), value.type)

    return exponent, emit


@inline
def _decay(v: Variant, x: Any) -> Any:
    """exp(-|x|), as 2 ** k times a Taylor series of what is left. It is 0 for NaN."""
    zero = splat(v, 0)
    one = splat(v, 1)
    power = where(x < zero, x, zero - x)
    normal = power >= splat(v, -87 if v.itemsize == 4 else -708)
    power = where(normal, power, zero)
    k = floor(fma(power, splat(v, _LOG2_E), splat(v, 0.5)))
    rest = fma(k, splat(v, -_LN2_LOW), fma(k, splat(v, -_LN2_HIGH), power))
    series = one
    for n in range(7 if v.itemsize == 4 else 13, 0, -1):
        series = fma(series, rest * splat(v, 1 / n), one)
    return where(normal, series * _power_of_two(k), zero)


def _sigmoid(v: Variant, job: _Job, index: int) -> None:
    row, part = divmod(index, -(-job.row_size // _TASK_SIZE))
    end = min((part + 1) * _TASK_SIZE, job.row_size)
    logits = job.logits + row * job.row_step
    out = job.out + row * job.row_size
    one = splat(v, 1)
    for i in range(part * _TASK_SIZE, end, v.lanes):
        x = load_part(v, logits + i, end - i)
        decay = _decay(v, x)
        value = where(x < splat(v, 0), decay, one) / (one + decay)
        store_part(v, out + i, where(x != x, x, value), end - i)


def record(plan: Plan, logits: View, out: View) -> None:
    """Record the sigmoid of `logits`, each of whose rows along the first axis is contiguous, into the dense `out`."""
    rows = logits.shape[0]
    row_size = math.prod(logits.shape[1:])
    plan.launch(
        _sigmoid,
        plain(host(), logits.dtype),
        _Job(logits=logits, row_step=logits.steps[0], row_size=row_size, out=out),
        tasks=rows * -(-row_size // _TASK_SIZE),
        work=rows * row_size * _WORK,
    )


@functools.cache
def _executor(machine: Machine, dtype: str) -> Executor:
    plan = Plan()
    shape = (1, plan.argument("size"))
    record(plan, View.dense(plan.argument("logits"), shape, dtype), View.dense(plan.argument("out"), shape, dtype))
    return Executor(plan)


def sigmoid(logits: Array) -> Array:
    """The sigmoid of an array: in float64 if it is of that dtype, and otherwise in float32."""
    dtype = "float64" if logits.dtype.type is np.float64 else "float32"
    out = np.array(logits, dtype, order="C")
    _executor(host(), dtype)(team(None), logits=out, out=out, size=out.size)
    return out
