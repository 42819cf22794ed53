"""Sparse pooling in Triton. Both passes gather, so neither needs an atomic.

features [rows, C] and table [taps, out_rows] of input rows or -1 -> out [out_rows, C].

A program owns a tile of rows and channels. The backward pass first pools again to note each output's *share*:
the winning tap of a maximum, or the count behind an average. Then every input collects from its readers.
"""

import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.common.row_tiles import RowTiles, cells, own_tile
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import (
    Configured,
    Size,
    Tile,
    TritonKernel,
    kernel,
)
from oddconv.kernels.gpu.rulebook import tables
from oddconv.kernels.gpu.rulebook.tables import entries
from oddconv.ops.sparse_pool import SparsePoolProblem


@kernel()
def _reduce(
    features: Tile, table: Tile, out: Tile, shares: Tile, rows: Size, out_rows: Size,
    MAXIMUM: tl.constexpr, AVERAGE: tl.constexpr,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Pool one tile of outputs. If `shares` is given, store each output's winning tap or count there instead."""
    output, channel = own_tile(CHANNELS, ROWS, LANES)
    pooled = tl.zeros((ROWS, LANES), tl.float32)
    share = tl.full((ROWS, LANES), -1 if MAXIMUM else 0, tl.int32)
    for tap in range(TAPS):
        source = entries(table, tap, output, output < out_rows, out_rows, rows)
        at, present = cells(source, source >= 0, channel, CHANNELS)
        values = tl.load(features + at, present, 0.0).to(tl.float32)
        if MAXIMUM:  # a tie goes to the first tap, and a NaN beats any number
            better = present & ((share < 0) | (values > pooled) | ((values != values) & (pooled == pooled)))
            pooled = tl.where(better, values, pooled)
            share = tl.where(better, tap, share)
        else:
            pooled = pooled + values
            share = share + present.to(tl.int32)
    at, stored = cells(output, output < out_rows, channel, CHANNELS)
    if shares is not None:
        tl.store(shares + at, share, stored)
    else:
        tl.store(out + at, tl.div_rn(pooled, tl.maximum(share, 1).to(tl.float32)) if AVERAGE else pooled, stored)


@kernel()
def _collect(
    grad: Tile, shares: Tile, reverse: Tile, successors: Tile, features_grad: Tile, rows: Size, out_rows: Size,
    MAXIMUM: tl.constexpr, AVERAGE: tl.constexpr,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Sum, for one tile of input rows, the gradients of the outputs that read them, through the reverse table."""
    row, channel = own_tile(CHANNELS, ROWS, LANES)
    sums = tl.zeros((ROWS, LANES), tl.float32)
    for tap in range(TAPS):
        reader = entries(reverse, tap, row, row < rows, rows, out_rows)
        while tl.max(reader, 0) >= 0:
            at, present = cells(reader, reader >= 0, channel, CHANNELS)
            grads = tl.load(grad + at, present, 0.0).to(tl.float32)
            share = tl.load(shares + at, present, 1)
            if MAXIMUM:
                grads = tl.where(share == tap, grads, 0.0)
            sums += tl.div_rn(grads, share.to(tl.float32)) if AVERAGE else grads
            if successors is None:
                reader = tl.full((ROWS,), -1, tl.int32)
            else:
                reader = entries(successors, tap, reader, reader >= 0, out_rows, out_rows)
    at, stored = cells(row, row < rows, channel, CHANNELS)
    tl.store(features_grad + at, sums, stored)


class Forward(Bound[SparsePoolProblem]):
    def __init__(self, spec: SparsePoolProblem, target: Target) -> None:
        self._spec = spec
        self._tiles = RowTiles.of(spec.channels)
        self._reduce = self._configured(_reduce)

    def _configured(self, function: TritonKernel) -> Configured:
        p = self._spec
        return function.configure(
            MAXIMUM=p.mode == "max",
            AVERAGE=p.mode == "average",
            TAPS=p.taps,
            CHANNELS=p.channels,
            ROWS=self._tiles.rows,
            LANES=self._tiles.lanes,
        )

    def _pool(self, operands: Operands, shares: bool) -> Tensor:
        """The pooled rows or, with `shares`, each output's winning tap or count of neighbours."""
        features = operands["features"].contiguous()
        table = tables.dense(operands["table"])
        out = (table if shares else features).new_empty(table.shape[1], self._spec.channels)
        self._reduce.enqueue(
            self._tiles.programs(len(out)),
            features=features,
            table=table,
            out=None if shares else out,
            shares=out if shares else None,
            rows=len(features),
            out_rows=len(out),
        )
        return out

    def reshape(self, call: Call[SparsePoolProblem]) -> Run:
        return lambda operands: self._pool(operands, shares=False)


class Backward(Forward):
    def reshape(self, call: Call[SparsePoolProblem]) -> Run:
        collect = self._configured(_collect)

        def run(operands: Operands) -> dict[str, Tensor]:
            shares = self._pool(operands, shares=True)
            features = operands["features"]
            features_grad = features.new_empty(features.shape)
            reverse = tables.reverse(operands["table"], len(features))
            collect.enqueue(
                self._tiles.programs(len(features)),
                grad=operands["grad"].contiguous(),
                shares=shares,
                reverse=reverse.table.array,
                successors=reverse.successors,
                features_grad=features_grad,
                rows=len(features),
                out_rows=len(shares),
            )
            return dict.fromkeys(call.wanted, features_grad)

        return run
