"""Gathering rows in Triton. A program owns a tile of rows and channels.

features [n, C], rows [m, k], weights [m, k], all contiguous -> out [m, k, C], or [m, C] with weights.

An *entry* is a place in the flattened rows. For the features' gradient the entries are sorted by their row, so that
each feature sums a run of them, with no atomics. Padding often sends a great many to one row. So the runs are cut into
*pieces* at every multiple of `_PIECE`, the pieces are summed, and then each feature's pieces.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.clouds.fallback import check_size
from oddconv.kernels.gpu.common.row_tiles import RowTiles, cells, own_tile
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.gather.fallback import checked_rows
from oddconv.kernels.gpu.launching import Configured, Size, Tile, TritonKernel, blocks, kernel
from oddconv.kernels.gpu.tensors import allocator, reader, stored_dtype
from oddconv.ops.points import GatherProblem

_PIECE = 128


@kernel("weights")
def _forward(
    features: Tile, rows: Tile, weights: Tile, out: Tile, outputs: Size, k: Size,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """An output is a query if there are weights, and else an entry."""
    output, channel = own_tile(CHANNELS, ROWS, LANES)
    live = output < outputs
    if weights is None:
        row = tl.load(rows + output, live, -1)
        at, present = cells(row, row >= 0, channel, CHANNELS)
        values = tl.load(features + at, present, 0.0)
    else:
        values = tl.zeros((ROWS, LANES), tl.float32)
        for column in range(k):
            row = tl.load(rows + output * k + column, live, -1)
            weight = tl.load(weights + output * k + column, row >= 0, 0.0).to(tl.float32)
            at, present = cells(row, row >= 0, channel, CHANNELS)
            values += weight[:, None] * tl.load(features + at, present, 0.0).to(tl.float32)
    at, stored = cells(output, live, channel, CHANNELS)
    tl.store(out + at, values, stored)


@kernel("weights")
def _sum_runs(
    terms: Tile, starts: Tile, entries: Tile, weights: Tile, sums: Tile, runs: Size, k: Size,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the rows of `terms` from each of `starts` [runs + 1] to the next.

    If `entries` are given, the runs are of those, and `terms` is the output's gradient.
    """
    run, channel = own_tile(CHANNELS, ROWS, LANES)
    begin = tl.load(starts + run, run < runs, 0)
    length = tl.load(starts + run + 1, run < runs, 0) - begin
    total = tl.zeros((ROWS, LANES), tl.float32)
    for step in range(tl.max(length, 0)):
        live = step < length
        term = begin + step
        if entries is not None:
            term = tl.load(entries + term, live, 0).to(tl.int32)
        at, present = cells(term if weights is None else term // k, live, channel, CHANNELS)
        values = tl.load(terms + at, present, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + term, live, 0.0).to(tl.float32)[:, None]
        total += values
    at, stored = cells(run, run < runs, channel, CHANNELS)
    tl.store(sums + at, total, stored)


@kernel()
def _weights_grad(
    grad: Tile, features: Tile, rows: Tile, out: Tile, entries: Size, k: Size,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of entries, with all their channels."""
    entry = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows + entry, entry < entries, -1)
    products = tl.zeros((ROWS, LANES), tl.float32)
    for first in range(0, CHANNELS, LANES):
        channel = first + tl.arange(0, LANES)
        at, present = cells(row, row >= 0, channel, CHANNELS)
        values = tl.load(features + at, present, 0.0).to(tl.float32)
        at, present = cells(entry // k, row >= 0, channel, CHANNELS)
        products += values * tl.load(grad + at, present, 0.0).to(tl.float32)
    tl.store(out + entry, tl.sum(products, 1), entry < entries)


def _configured(function: TritonKernel, tiles: RowTiles) -> Configured:
    return function.configure(CHANNELS=tiles.channels, ROWS=tiles.rows, LANES=tiles.lanes)


def _pieces(p: GatherProblem, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entries in order of their rows, where each piece starts among them, and each feature's first piece.

    A piece's number is its row plus the cuts before it, so the host knows how many there can be. Some are empty.
    """
    count = p.rows + rows.numel() // _PIECE
    check_size("features", count)
    numbers = torch.arange(max(count + 1, rows.numel()), dtype=torch.int32, device=rows.device)
    ordered, entries = rows.flatten().int().sort(stable=True)
    features = numbers[: p.rows + 1]
    starts = torch.searchsorted(ordered, features, out_int32=True)
    pieces = ordered + numbers[: len(ordered)] // _PIECE
    piece_starts = torch.searchsorted(pieces, numbers[: count + 1], out_int32=True)
    return entries, piece_starts.maximum(starts[:1]), features + starts // _PIECE  # no piece keeps an entry of -1


class Forward(Bound[GatherProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        """Tiles follow from the channels, which only a call has."""

    def reshape(self, call: Call[GatherProblem]) -> Run:
        p = call.problem
        check_size("the flattened rows", p.queries * p.k)
        features = reader(call, "features")
        weights = reader(call, "weights")
        tiles = RowTiles.of(p.channels)
        forward = _configured(_forward, tiles)
        outputs = p.queries if p.weighted else p.queries * p.k
        empty = allocator(call, p.out_shape, stored_dtype(p))

        def run(operands: Operands) -> Tensor:
            out = empty()
            forward.enqueue(
                tiles.programs(outputs),
                features=features(operands),
                rows=checked_rows(p, operands["rows"]),
                weights=weights(operands),
                out=out,
                outputs=outputs,
                k=p.k,
            )
            return out

        return run


class Backward(Forward):
    def reshape(self, call: Call[GatherProblem]) -> Run:
        p = call.problem
        check_size("the flattened rows", p.queries * p.k)
        read_grad = reader(call, "grad")
        features = reader(call, "features")
        weights = reader(call, "weights")
        tiles = RowTiles.of(p.channels)
        sum_runs = _configured(_sum_runs, tiles)
        weights_grad = _configured(_weights_grad, tiles)

        def summed(terms: Tensor, starts: Tensor, dtype: torch.dtype, **listed: Tensor | None) -> Tensor:
            runs = len(starts) - 1
            sums = terms.new_empty(runs, p.channels, dtype=dtype)
            sum_runs.enqueue(tiles.programs(runs), listed, terms=terms, starts=starts, sums=sums, runs=runs, k=p.k)
            return sums

        def run(operands: Operands) -> dict[str, Tensor]:
            rows = checked_rows(p, operands["rows"])
            grad = read_grad(operands)
            grads = {}
            if "features" in call.wanted:
                entries, piece_starts, first_pieces = _pieces(p, rows)
                pieces = summed(grad, piece_starts, torch.float32, entries=entries, weights=weights(operands))
                grads["features"] = summed(pieces, first_pieces, stored_dtype(p), entries=None, weights=None)
            if "weights" in call.wanted:
                grads["weights"] = rows.new_empty(rows.shape, dtype=torch.float32)
                weights_grad.enqueue(
                    blocks(rows.numel(), tiles.rows),
                    grad=grad,
                    features=features(operands),
                    rows=rows,
                    out=grads["weights"],
                    entries=rows.numel(),
                    k=p.k,
                )
            return grads

        return run
