"""Sparse pooling, forward and backward.

Forward, a task owns a tile of outputs and folds each tap's rows into it. Backward, the same pass notes which
tap won each channel (or how many took part), and then a task owns a tile of inputs and collects their shares.
"""

from typing import Any, NamedTuple

from oddconv.dispatch.kernel import Kernel
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.arrays import row_major
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.matrix import Pixels, at, clear, copy_matrix
from oddconv.kernels.cpu.native import Floats, Variant, address, floats_at, lowest_bit
from oddconv.kernels.cpu.pairs import Pairs, Table, by_input, present, table_of
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain, round_up
from oddconv.kernels.cpu.vector import load, load_first, splat, store, where
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.sparse_pool import SparsePoolProblem

_TILE_BITS = 6
_TILE = 1 << _TILE_BITS  # one word of `present`


class _Pool(NamedTuple):
    table: Table
    features: Pixels
    average: int
    channels: int
    step: int  # the channels, in whole vectors
    out: Floats  # [out_rows, channels], or null
    notes: Floats  # [out_rows, step], or null: the winning tap, or the number of taps


@inline
def _fold(v: Variant, job: _Pool, row: Floats, tap: int, pooled: Floats, notes: Floats, is_first: bool) -> None:
    for j in range(0, job.channels, v.lanes):
        new, old, note = load_first(v, row + j, job.channels - j), load(v, pooled + j), splat(v, tap)
        if job.average:
            new, note = old + new, load(v, notes + j) + splat(v, 1)
        elif not is_first:
            keep = (old >= new) | (old != old)  # NaN wins, as in dense pooling
            new, note = where(keep, old, new), where(keep, load(v, notes + j), note)
        store(pooled + j, new)
        store(notes + j, note)


def _pool(v: Variant, job: _Pool, index: int, scratch: int) -> None:
    t, first, pooled = job.table, index * _TILE, floats_at(v, scratch)
    count, seen = min(_TILE, t.out_rows - first), 0
    notes = job.notes + first * job.step if address(job.notes) else pooled + _TILE * job.step
    clear(v, pooled, count * job.step)
    clear(v, notes, count * job.step)
    for tap in range(t.taps):
        entries = t.entries + (tap * t.out_rows + first)
        left = found = present(v, entries, count, t.rows)
        while left:
            i = lowest_bit(left)
            row = at(job.features, 0, entries[i], 0)
            _fold(v, job, row, tap, pooled + i * job.step, notes + i * job.step, seen >> i & 1 == 0)
            left &= left - 1
        seen |= found
    if address(job.out):
        if job.average:
            for j in range(0, count * job.step, v.lanes):
                taps, one = load(v, notes + j), splat(v, 1)
                store(pooled + j, load(v, pooled + j) / where(taps < one, one, taps))
        copy_matrix(v, pooled, job.step, 1, job.out + first * job.channels, job.channels, count, job.channels)


class _Spread(NamedTuple):
    pool: _Pool
    pairs: Pairs
    grad: Pixels
    features_grad: Floats


def _spread(v: Variant, job: _Spread, tile: int, scratch: int) -> None:
    t, p, step, channels = job.pool.table, job.pairs, job.pool.step, job.pool.channels
    first, sums = tile * _TILE, floats_at(v, scratch)
    clear(v, sums, _TILE * step)
    for tap in range(t.taps):
        starts = p.starts + (tap * (p.tiles + 2) + tile)
        for i in range(tap * t.out_rows + starts[0], tap * t.out_rows + starts[1]):
            row, notes = sums + (p.inputs[i] - first) * step, job.pool.notes + p.outputs[i] * step
            for j in range(0, channels, v.lanes):
                grad, note = load_first(v, at(job.grad, 0, p.outputs[i], j), channels - j), load(v, notes + j)
                share = grad / note if job.pool.average else where(note != splat(v, tap), splat(v, 0), grad)
                store(row + j, load(v, row + j) + share)
    copy_matrix(v, sums, step, 1, job.features_grad + first * channels, channels, min(_TILE, t.rows - first), channels)


def _pooled(v: Variant, p: SparsePoolProblem, features: Array, table: Array, backward: bool) -> _Pool:
    step = round_up(p.channels, v.lanes)
    results = (None, aligned((p.out_rows, step), v.dtype)) if backward else (aligned(p.out_shape, v.dtype), None)
    job = _Pool(table_of(table, p.rows), row_major(v, features), p.mode == "average", p.channels, step, *results)
    launch(_pool, v, job, -(-p.out_rows // _TILE), p.work, 2 * _TILE * step * v.itemsize)
    return job


class Tiled(Kernel):
    name = "tiled"

    def run(self, p: SparsePoolProblem, state: None, /, features: Array, table: Array) -> Any:
        return _pooled(plain(host(), p.dtype), p, features, table, backward=False).out.astype(p.dtype, copy=False)


class TiledGrad(Kernel):
    name = "tiled"

    def run(
        self, p: SparsePoolProblem, state: None, /, wrt: frozenset[str], grad: Array, features: Array, table: Array
    ) -> dict[str, Array]:
        if not wrt:
            return {}
        v = plain(host(), p.dtype)
        pool, out = _pooled(v, p, features, table, backward=True), aligned((p.rows, p.channels), v.dtype)
        job = _Spread(pool, by_input(pool.table, _TILE_BITS), row_major(v, grad), out)
        launch(_spread, v, job, job.pairs.tiles, p.work, _TILE * pool.step * v.itemsize)
        return {"features": out.astype(p.dtype, copy=False)}


register_kernel(keys.SPARSE_POOL.op, Tiled(), layout="coo", dtypes=FLOATS)
register_kernel(keys.SPARSE_POOL_GRAD.op, TiledGrad(), layout="coo", dtypes=FLOATS)
