"""Sparse pooling. Both passes gather, so neither needs an atomic.

A program owns a tile of rows and channels. The backward pass first pools again to note each output's *share*:
the winning tap of a maximum, or the count behind an average. Then every input collects from its readers.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.jit import tables
from oddconv.kernels.gpu.jit.launch import Size, Tile, blocks, device_function, kernel, launch, split, tile
from oddconv.kernels.gpu.jit.tables import entries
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
def _pool(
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


def _over_rows(function: Any, count: int, p: SparsePoolProblem, *tensors: Tensor | None) -> None:
    lanes = tile(p.channels, 8, 64)
    rows = 1024 // lanes
    settings = (p.rows, p.out_rows, p.mode == "max", p.taps, p.channels, rows, lanes)
    launch(function, blocks(count, rows) * blocks(p.channels, lanes), *tensors, *settings)


def forward(p: SparsePoolProblem, features: Tensor, table: Tensor) -> Tensor:
    out = features.new_empty(p.out_shape, dtype=stored_dtype(p))
    _over_rows(_pool, p.out_rows, p, features.contiguous(), table.contiguous(), out, None)
    return out


def backward(
    p: SparsePoolProblem, grad: Tensor, features: Tensor, table: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    shares = features.new_empty(p.out_shape, dtype=torch.int32)
    _over_rows(_pool, p.out_rows, p, features.contiguous(), table.contiguous(), None, shares)
    features_grad = features.new_empty(features.shape, dtype=stored_dtype(p))
    _over_rows(_collect, p.rows, p, grad.contiguous(), shares, *tables.reverse(table, p.rows), features_grad)
    return dict.fromkeys(wrt, features_grad)
