"""Sparse convolution, backward.

The features' gradient is the forward kernel on pairs sorted by input. For the weights', a task takes a run
of one tap's pairs, gathers both sides a few rows at a time, and multiplies them into a partial sum of its own.
The runs depend on the rulebook alone, and their sums are added in order.
"""

from typing import NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Kernel
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.arrays import channel_sums, epilogue, pack, row_major
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.matrix import Pixels, at, clear, pad_row
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, floats_at, int64s_at
from oddconv.kernels.cpu.pairs import Pairs, by_input, table_of
from oddconv.kernels.cpu.sparse_forward import by_group, convolve, tile_bits
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import Panels, list_rows, multiply, round_up, row_step, tiled
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.sparse_conv import SparseConvProblem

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


def _weights(v: Variant, job: _Job, index: int, scratch: int) -> None:
    run, group = divmod(index, job.groups)
    rows, panels = -(-job.channels // v.rows) * v.rows, -(-job.out_channels // v.width)
    inputs = floats_at(v, scratch)
    grads = inputs + _GATHERED * job.inputs_step
    columns = int64s_at(address(grads + _GATHERED * job.grads_step))
    sum_rows, sums = columns + (rows + v.rows), job.partial + index * rows * panels * v.width
    clear(v, inputs, _GATHERED * (job.inputs_step + job.grads_step))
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


def _weight_grad(p: SparseConvProblem, grad: Array, features: Array, pairs: Pairs) -> Array:
    channels, out_channels = p.channels // p.groups, p.out_channels // p.groups
    v, counts = tiled(host(), p.dtype, out_channels), pairs.starts[:, pairs.tiles].tolist()
    length = max(_SHORTEST_RUN, sum(counts) // _EXTRA_RUNS)
    runs = [(tap, i, min(i + length, count)) for tap, count in enumerate(counts) for i in range(0, count, length)]
    runs.sort(key=lambda run: run[1] - run[2])  # longest first, so that the threads finish together
    bounds = np.array([(tap * p.out_rows + i, tap * p.out_rows + j) for tap, i, j in runs], np.int64)
    rows = round_up(channels, v.rows)
    partial = aligned((len(runs), p.groups, rows, round_up(out_channels, v.width)), v.dtype)
    steps = row_step(v, rows), row_step(v, out_channels)
    sides = row_major(v, features), row_major(v, grad)
    job = _Job(pairs, bounds, *sides, partial, p.groups, channels, out_channels, *steps, host().l1_bytes // 2)
    scratch = _GATHERED * sum(steps) * v.itemsize + 16 * (rows + v.rows)
    launch(_weights, v, job, len(runs) * p.groups, sum(counts) * (channels + 16) * p.out_channels, scratch)
    total = np.zeros((p.taps, channels, p.out_channels), v.dtype)
    grouped = by_group(p, total)
    for (tap, _, _), part in zip(runs, partial[:, :, :channels, :out_channels], strict=True):
        grouped[:, tap] += part
    return total


class Tiled(Kernel):
    name = "tiled"

    def run(
        self,
        p: SparseConvProblem,
        state: None,
        /,
        wrt: frozenset[str],
        grad: Array,
        features: Array,
        weight: Array,
        table: Array,
    ) -> dict[str, Array]:
        v = tiled(host(), p.dtype, p.channels // p.groups)
        grad = row_major(v, grad).data
        grads = {"bias": channel_sums(v, grad.T[None])} if "bias" in wrt else {}
        if wrt <= {"bias"}:
            return grads
        entries = table_of(table, p.rows)
        pairs = by_input(entries, tile_bits(host(), v, p.channels // p.groups))
        if "features" in wrt:
            out, packed = aligned((p.rows, p.channels), v.dtype), pack(v, by_group(p, weight).swapaxes(2, 3))
            finish = epilogue(v, out.T[None], None, None, False)
            convolve(v, grad, packed, entries, pairs, 1 << pairs.tile_bits, out, finish)
            grads["features"] = out.astype(p.dtype, copy=False)
        if "weight" in wrt:
            grads["weight"] = _weight_grad(p, grad, features, pairs)
        return grads


register_kernel(keys.SPARSE_CONV_GRAD.op, Tiled(), layout="coo", dtypes=FLOATS)
