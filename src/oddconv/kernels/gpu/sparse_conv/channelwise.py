"""Channelwise (depthwise) sparse convolution in Triton. Every pass gathers, so none needs an atomic.

features [rows, C], weight [taps, 1, C] and table [taps, out_rows] of input rows or -1 -> out [out_rows, C].

A program owns a tile of rows and channels, and scales each tap's rows by that tap's weights. The features' gradient is
the same kernel on the reverse table. For the weight's, a program sums a share of one tap's pairs.
"""

from collections.abc import Mapping

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.common.epilogue import NO_EPILOGUE, PER_CHANNEL, normalised, per_channel, relu
from oddconv.kernels.gpu.common.row_tiles import RowTiles, cells, own_tile
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, blocks, device_function, kernel, split
from oddconv.kernels.gpu.rulebook import tables
from oddconv.kernels.gpu.rulebook.tables import entries
from oddconv.kernels.gpu.tensors import stored_dtype
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.table import Rulebook

_PROGRAMS = 2048  # several for each multiprocessor


@device_function
def _scaled(features: Tile, source: Tile, channel: Tile, factors: Tile, CHANNELS: tl.constexpr) -> Tile:
    """The gathered rows `source` times `factors`. The row -1 gives zeros, even where a factor is not finite."""
    at, present = cells(source, source >= 0, channel, CHANNELS)
    return tl.where(present, tl.load(features + at, present, 0.0).to(tl.float32) * factors, 0.0)


@kernel(*PER_CHANNEL)
def _scale_rows(
    features: Tile, weight: Tile, out: Tile, table: Tile, successors: Tile,
    bias: Tile, residual: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile,
    rows: Size, out_rows: Size,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    FLIP: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each tap's rows times that tap's weights for one tile, and apply the epilogue."""
    output, channel = own_tile(CHANNELS, ROWS, LANES)
    sums = tl.zeros((ROWS, LANES), tl.float32)
    for tap in range(TAPS):
        own = weight + tl.cast(TAPS - 1 - tap if FLIP else tap, tl.int64) * CHANNELS
        factors = tl.load(own + channel, channel < CHANNELS, 0.0).to(tl.float32)[None, :]
        source = entries(table, tap, output, output < out_rows, out_rows, rows)
        sums += _scaled(features, source, channel, factors, CHANNELS)
        if successors is not None:
            source = entries(successors, tap, source, source >= 0, rows, rows)
            while tl.max(source, 0) >= 0:
                sums += _scaled(features, source, channel, factors, CHANNELS)
                source = entries(successors, tap, source, source >= 0, rows, rows)
    sums = normalised(sums, (channel, channel < CHANNELS), bias, mean, variance, scale, shift, eps)
    at, stored = cells(output, output < out_rows, channel, CHANNELS)
    if residual is not None:
        sums += tl.load(residual + at, stored, 0.0).to(tl.float32)
    tl.store(out + at, relu(sums) if RELU else sums, stored)


@kernel()
def _sum_pairs(
    features: Tile, grad: Tile, table: Tile, partials: Tile, rows: Size, out_rows: Size, parts: Size,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One part of one tap's weight gradient: the sum of features times grad. `partials` is [parts, TAPS, CHANNELS]."""
    block, line = split(tl.program_id(0), (CHANNELS + LANES - 1) // LANES)
    tap, part = split(line, TAPS)
    channel = block * LANES + tl.arange(0, LANES)
    sums = tl.zeros((ROWS, LANES), tl.float32)
    for first in range(part * ROWS, out_rows, parts * ROWS):
        output = first + tl.arange(0, ROWS)
        source = entries(table, tap, output, output < out_rows, out_rows, rows)
        at, present = cells(output, source >= 0, channel, CHANNELS)
        sums += _scaled(features, source, channel, tl.load(grad + at, present, 0.0).to(tl.float32), CHANNELS)
    tl.store(partials + line.to(tl.int64) * CHANNELS + channel, tl.sum(sums, 0), channel < CHANNELS)


class Forward(Bound[SparseConvProblem]):
    def __init__(self, spec: SparseConvProblem, target: Target) -> None:
        tiles = RowTiles.of(spec.channels)
        self._spec = spec
        self._tiles = tiles
        self._sizes = {"TAPS": spec.taps, "CHANNELS": spec.channels, "ROWS": tiles.rows, "LANES": tiles.lanes}
        self._scale_rows = _scale_rows.configure(eps=float(spec.eps), RELU=spec.relu).fixing(self._sizes, NO_EPILOGUE)

    def _sums(
        self,
        features: Tensor,
        weight: Tensor,
        table: Rulebook,
        epilogue: Mapping[str, Tensor],
        *,
        residual: Tensor | None = None,
        successors: Tensor | None = None,
        flip: bool = False,
    ) -> Tensor:
        out = features.new_empty(table.array.shape[1], self._spec.channels)
        self._scale_rows.enqueue(
            self._tiles.programs(len(out)),
            epilogue,
            features=features,
            weight=weight.contiguous(),
            out=out,
            table=tables.dense(table),
            successors=successors,
            residual=None if residual is None else residual.contiguous(),
            rows=len(features),
            out_rows=len(out),
            FLIP=flip,
        )
        return out

    def reshape(self, call: Call[SparseConvProblem]) -> Run:
        epilogue = per_channel(call)
        return lambda operands: self._sums(
            operands["features"].contiguous(),
            operands["weight"],
            operands["table"],
            epilogue(operands),
            residual=operands.get("residual"),
        )


class Backward(Forward):
    def __init__(self, spec: SparseConvProblem, target: Target) -> None:
        super().__init__(spec, target)
        self._sum_pairs = _sum_pairs.configure().fixing(self._sizes)

    def reshape(self, call: Call[SparseConvProblem]) -> Run:
        wanted = call.wanted
        dtype = stored_dtype(self._spec)

        def run(operands: Operands) -> dict[str, Tensor]:
            grad = operands["grad"].to(dtype).contiguous()
            grads = {}
            features = operands["features"]
            table = operands["table"]
            if "features" in wanted:
                grads["features"] = self._features_grad(grad, operands["weight"], table, len(features))
            if "weight" in wanted:
                grads["weight"] = self._weight_grad(features.contiguous(), grad, table)
            if "bias" in wanted:
                grads["bias"] = grad.sum(0, dtype=torch.float32)
            return grads

        return run

    def _features_grad(self, grad: Tensor, weight: Tensor, table: Rulebook, rows: int) -> Tensor:
        (firsts, successors), flip = tables.way_back(table, rows)
        return self._sums(grad, weight, firsts, epilogue={}, successors=successors, flip=flip)

    def _weight_grad(self, features: Tensor, grad: Tensor, table: Rulebook) -> Tensor:
        p = self._spec
        tiles = self._tiles
        programs = p.taps * blocks(p.channels, tiles.lanes)  # for each part
        parts = min(blocks(_PROGRAMS, programs), blocks(len(grad), tiles.rows))
        partials = grad.new_empty((parts, p.taps, 1, p.channels), dtype=torch.float32)
        self._sum_pairs.enqueue(
            parts * programs,
            features=features,
            grad=grad,
            table=tables.dense(table),
            partials=partials,
            rows=len(features),
            out_rows=len(grad),
            parts=parts,
        )
        return partials.sum(0)
