"""Sparse convolution, backward.

The features' gradient is the forward kernel on pairs sorted by input. For the weights', a task takes a run
of one tap's pairs, gathers both sides a few rows at a time, and multiplies them into a partial sum of its own.
The runs depend on the rulebook alone, and their sums are added in order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant
from oddconv.kernels.cpu.rulebook.pairs import Pairs, by_input, entries, late_pairs
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, pad_row
from oddconv.kernels.cpu.simd.packing import channel_sums, pack, pixels
from oddconv.kernels.cpu.simd.tile import Panels, list_rows, multiply, round_up, row_step, tiled
from oddconv.kernels.cpu.sparse_conv.forward import Product, by_group
from oddconv.ops.checks import Array
from oddconv.ops.rulebook import check_row_count
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem

_GATHERED = 64  # pairs multiplied at a time
_SHORTEST_RUN = 4096
_EXTRA_RUNS = 32  # beyond one for each tap


class _Job(NamedTuple):
    pairs: Pairs
    runs: Int64s  # [runs, 2]: where each starts and ends in the pairs
    features: Pixels
    grad: Pixels
    partial: Floats  # [runs, groups, padded channels, padded outputs]
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    inputs_step: int
    grads_step: int
    cached: int


class _Scratch(NamedTuple):
    inputs: Floats  # [_GATHERED, inputs_step]
    grads: Floats  # [_GATHERED, grads_step]
    columns: Int64s
    sum_rows: Int64s


def _weights(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    run, group = divmod(index, job.groups)
    rows, panels = -(-job.channels // v.rows) * v.rows, -(-job.out_channels // v.width)
    (inputs, grads, columns, sum_rows), sums = scratch, job.partial + index * rows * panels * v.width
    clear(v, inputs, _GATHERED * job.inputs_step)
    clear(v, grads, _GATHERED * job.grads_step)
    clear(v, sums, rows * panels * v.width)
    list_rows(v, columns, inputs, 1, rows)
    list_rows(v, sum_rows, sums, panels * v.width, rows)
    end = job.runs[2 * run + 1]
    for first in range(job.runs[2 * run], end, _GATHERED):
        count = min(_GATHERED, end - first)
        for i in range(count):
            row = at(job.features, 0, job.pairs.inputs[first + i], group * job.channels)
            pad_row(v, row, inputs + i * job.inputs_step, job.channels)
            row = at(job.grad, 0, job.pairs.outputs[first + i], group * job.out_channels)
            pad_row(v, row, grads + i * job.grads_step, job.out_channels)
        b = Panels(grads, job.grads_step, v.width, panels)
        multiply(v, columns, job.inputs_step, b, count, sum_rows, rows, job.cached)


def _runs(pairs: Pairs) -> tuple[list[int], Array]:
    """Each run's tap, and where it starts and ends. The longest come first, so that the threads finish together."""
    counts, out_rows = pairs.starts[:, pairs.tiles].tolist(), pairs.inputs.shape[1]
    length = max(_SHORTEST_RUN, sum(counts) // _EXTRA_RUNS)
    runs = [(tap, i, min(i + length, count)) for tap, count in enumerate(counts) for i in range(0, count, length)]
    runs.sort(key=lambda run: run[1] - run[2])
    bounds = np.array([(tap * out_rows + i, tap * out_rows + j) for tap, i, j in runs], np.int64)
    return [run[0] for run in runs], bounds.reshape(-1, 2)


class Tiled(Bound):
    name = "tiled"

    def __init__(self, spec: SparseConvProblem, target: None) -> None:
        self._channels, self._out_channels = spec.channels // spec.groups, spec.out_channels // spec.groups
        self._product = Product(spec, self._out_channels, self._channels)
        self._v, self._cached = tiled(host(), spec.dtype, self._out_channels), host().l1_bytes // 2

    def _features_grad(self, call: Call) -> Callable[[Operands, Pairs], Array]:
        p, product, program = call.problem, self._product, Program(call, self._product.v)
        pack(program, by_group(program).transpose(0, 1, 3, 2), weights := program.temporary(product.packed_shape))
        product.record(program, "grad", weights, backwards=True)

        def run(operands: Operands, pairs: Pairs) -> Array:
            rows, out_rows = operands["features"].shape[0], operands["grad"].shape[0]
            out = buffers.empty((rows, p.channels), product.v.dtype)
            program(
                operands,
                **pairs._asdict(),
                entries=entries(operands["table"], call.frame),
                rows=rows,
                out_rows=out_rows,
                out=out,
                tile=product.longest_tile,
                tasks=-(-rows // product.longest_tile) * p.groups,
                work=out_rows * product.row_work,
            )
            return out.astype(p.dtype, copy=False)

        return run

    def _weight_grad(self, call: Call) -> Callable[[Operands, Pairs], Array]:
        p, v, program = call.problem, self._v, Program(call, self._v)
        channels, out_channels, rows = self._channels, self._out_channels, round_up(self._channels, v.rows)
        job = _Job(
            pairs=late_pairs(program),
            runs=program.late("runs"),
            features=pixels(program.operand("features", 2, unit_step=True)),
            grad=pixels(program.operand("grad", 2, unit_step=True)),
            partial=program.late("partial"),
            groups=p.groups,
            channels=channels,
            out_channels=out_channels,
            inputs_step=row_step(v, rows),
            grads_step=row_step(v, out_channels),
            cached=self._cached,
        )
        scratch = _Scratch(
            inputs=_GATHERED * job.inputs_step,
            grads=_GATHERED * job.grads_step,
            columns=rows + v.rows,
            sum_rows=rows + v.rows,
        )
        program.launch(_weights, v, job, tasks=program.late("tasks"), work=program.late("work"), scratch=scratch)

        def run(operands: Operands, pairs: Pairs) -> Array:
            taps, runs = operands["table"].derived(("runs of pairs", len(operands["features"])), lambda: _runs(pairs))
            partial = buffers.empty((len(runs), p.groups, rows, round_up(out_channels, v.width)), v.dtype)
            work = int(np.diff(runs).sum()) * (channels + 16) * p.out_channels
            program(operands, **pairs._asdict(), runs=runs, partial=partial, tasks=len(runs) * p.groups, work=work)
            total = np.zeros((p.taps, channels, p.groups, out_channels), v.dtype)
            for tap, part in zip(taps, partial[:, :, :channels, :out_channels].swapaxes(1, 2), strict=True):
                total[tap] += part
            return total.reshape(p.taps, channels, p.out_channels)

        return run

    def reshape(self, call: Call) -> Run:
        makers = {"features": self._features_grad, "weight": self._weight_grad}
        steps = {name: make(call) for name, make in makers.items() if name in call.wanted}

        def run(operands: Operands) -> dict[str, Array]:
            rows = check_row_count(operands["features"].shape[0])
            grads = {name: step(operands, by_input(operands["table"], rows, call)) for name, step in steps.items()}
            if "bias" in call.wanted:
                grads["bias"] = channel_sums(call.frame.native(operands["grad"]).T[None], self._v.dtype)
            return grads

        return run


serve(SPARSE_CONV.gradient, Tiled)
