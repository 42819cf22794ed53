"""Sparse pooling. Both passes gather, so neither needs an atomic.

A program owns a tile of rows and channels. The backward pass first pools again to note each output's *share*:
the winning tap of a maximum, or the count behind an average. Then every input collects from its readers.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.launching import (
    Configured,
    Size,
    Tile,
    TritonKernel,
    blocks,
    device_function,
    kernel,
    split,
    tile,
)
from oddconv.kernels.gpu.rulebook import tables
from oddconv.kernels.gpu.rulebook.tables import entries
from oddconv.kernels.gpu.tensors import stored_dtype
from oddconv.ops.sparse_pool import SparsePoolProblem


@device_function
def _own_tile(CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[Tile, Tile]:
    block, index = split(tl.program_id(0), (CHANNELS + LANES - 1) // LANES)
    return index * ROWS + tl.arange(0, ROWS), block * LANES + tl.arange(0, LANES)


@device_function
def _cells(row: Tile, exists: Tile, channel: Tile, CHANNELS: tl.constexpr) -> tuple[Tile, Tile]:
    return row.to(tl.int64)[:, None] * CHANNELS + channel[None, :], exists[:, None] & (channel < CHANNELS)[None, :]


@kernel()
def _reduce(
    features: Tile, table: Tile, out: Tile, shares: Tile, rows: Size, out_rows: Size,
    MAXIMUM: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    output, channel = _own_tile(CHANNELS, ROWS, LANES)
    pooled, share = tl.zeros((ROWS, LANES), tl.float32), tl.full((ROWS, LANES), -1 if MAXIMUM else 0, tl.int32)
    for tap in range(TAPS):
        source = entries(table, tap, output, output < out_rows, out_rows, rows)
        at, present = _cells(source, source >= 0, channel, CHANNELS)
        values = tl.load(features + at, present, 0.0).to(tl.float32)
        if MAXIMUM:  # a tie goes to the first tap, and a NaN beats any number
            better = present & ((share < 0) | (values > pooled) | ((values != values) & (pooled == pooled)))
            pooled, share = tl.where(better, values, pooled), tl.where(better, tap, share)
        else:
            pooled, share = pooled + values, share + present.to(tl.int32)
    at, stored = _cells(output, output < out_rows, channel, CHANNELS)
    if shares is not None:
        tl.store(shares + at, share, stored)
    else:
        tl.store(out + at, pooled if MAXIMUM else tl.div_rn(pooled, tl.maximum(share, 1).to(tl.float32)), stored)


@kernel()
def _collect(
    grad: Tile, shares: Tile, reverse: Tile, successors: Tile, features_grad: Tile, rows: Size, out_rows: Size,
    MAXIMUM: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = _own_tile(CHANNELS, ROWS, LANES)
    sums = tl.zeros((ROWS, LANES), tl.float32)
    for tap in range(TAPS):
        reader = entries(reverse, tap, row, row < rows, rows, out_rows)
        while tl.max(reader, 0) >= 0:
            at, present = _cells(reader, reader >= 0, channel, CHANNELS)
            grads, share = tl.load(grad + at, present, 0.0).to(tl.float32), tl.load(shares + at, present, 1)
            sums += tl.where(share == tap, grads, 0.0) if MAXIMUM else tl.div_rn(grads, share.to(tl.float32))
            if successors is None:
                reader = tl.full((ROWS,), -1, tl.int32)
            else:
                reader = entries(successors, tap, reader, reader >= 0, out_rows, out_rows)
    at, stored = _cells(row, row < rows, channel, CHANNELS)
    tl.store(features_grad + at, sums, stored)


class Plan(NamedTuple):
    rows: int  # in a tile
    channel_blocks: int
    reduce: Configured
    collect: Configured

    def programs(self, rows: int) -> int:
        return blocks(rows, self.rows) * self.channel_blocks


def plan_passes(p: SparsePoolProblem) -> Plan:
    lanes = tile(p.channels, 8, 64)
    rows = 1024 // lanes

    def configured(function: TritonKernel) -> Configured:
        return function.configure(MAXIMUM=p.mode == "max", TAPS=p.taps, CHANNELS=p.channels, ROWS=rows, LANES=lanes)

    return Plan(rows, blocks(p.channels, lanes), configured(_reduce), configured(_collect))


def _reduce_into(
    plan: Plan, p: SparsePoolProblem, features: Tensor, table: Tensor, out: Tensor | None, shares: Tensor | None
) -> None:
    plan.reduce.enqueue(
        plan.programs(p.out_rows),
        features=features.contiguous(),
        table=table.contiguous(),
        out=out,
        shares=shares,
        rows=p.rows,
        out_rows=p.out_rows,
    )


def forward(p: SparsePoolProblem, features: Tensor, table: Tensor) -> Tensor:
    out = features.new_empty(p.out_shape, dtype=stored_dtype(p))
    _reduce_into(plan_passes(p), p, features, table, out=out, shares=None)
    return out


def backward(
    p: SparsePoolProblem, grad: Tensor, features: Tensor, table: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    plan = plan_passes(p)
    shares = features.new_empty(p.out_shape, dtype=torch.int32)
    _reduce_into(plan, p, features, table, out=None, shares=shares)
    features_grad = features.new_empty(features.shape, dtype=stored_dtype(p))
    reverse = tables.reverse(table, p.rows)
    plan.collect.enqueue(
        plan.programs(p.rows),
        grad=grad.contiguous(),
        shares=shares,
        reverse=reverse.table,
        successors=reverse.successors,
        features_grad=features_grad,
        rows=p.rows,
        out_rows=p.out_rows,
    )
    return dict.fromkeys(wrt, features_grad)
