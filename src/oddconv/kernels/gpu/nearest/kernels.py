"""The k nearest points in Triton. A program owns a tile of queries, and goes through the points of their samples.

points [n, 3], queries [m, 3], counts and query_counts [samples], all contiguous -> rows and squared distances [m, k].

A pair's *key* has its distance's bits above its row, so keys are distinct, and rise in the order of the result. A query
keeps its lowest keys in slots, in no order. If k is more than the slots, each further pass finds the next keys.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.clouds.kernels import SEARCH_OPERANDS, distances_from, own_queries, positions, searcher
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, device_function, kernel
from oddconv.kernels.gpu.tensors import allocator, stored_dtype
from oddconv.ops.points import SearchProblem

_SLOTS = tl.constexpr(32)  # one for each thread
_EMPTY = tl.constexpr(0x7F800000 << 32)  # the first key whose distance is infinity
_NONE = tl.constexpr((0x7F800000 << 32) + 0x7FFFFFFF)  # one such key that is above every slot's


@device_function
def _admit(kept: Tile, worst: Tile, keys: Tile) -> tuple[Tile, Tile]:
    """Let the lowest of each query's `keys` replace its `worst` slot, for as long as one of them is lower."""
    while tl.max(tl.max((keys < worst[:, None]).to(tl.int32), 0), 0) > 0:
        best = tl.min(keys, 1)
        kept = tl.where(kept == worst[:, None], tl.minimum(best, worst)[:, None], kept)
        keys = tl.where(keys == best[:, None], _NONE, keys)
        worst = tl.max(kept, 1)
    return kept, worst


@kernel(*SEARCH_OPERANDS)
def _search(
    points: Tile, queries: Tile, counts: Tile, query_counts: Tile, valid: Tile, out: Tile, squares: Tile,
    rows: Size, query_rows: Size, samples: Size, k: Size, QUERIES: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    query, live, begin, end = own_queries(counts, query_counts, valid, rows, query_rows, samples, QUERIES)
    centres = positions(queries, query[:, None], live[:, None])
    start = tl.min(begin, 0)
    stop = tl.max(end, 0)
    slot = tl.arange(0, _SLOTS)[None, :] + tl.zeros((QUERIES, _SLOTS), tl.int64)
    stored = tl.full((QUERIES,), -1, tl.int64)  # the last key of the result so far
    for done in range(0, k, _SLOTS):
        wanted = tl.minimum(k - done, _SLOTS)
        kept = tl.where(slot < wanted, slot + _EMPTY, -1)
        worst = tl.max(kept, 1)
        for first in range(start, stop, POINTS):
            row, distances = distances_from(points, first, centres, begin, end, stop, POINTS)
            keys = (distances.to(tl.int32, bitcast=True).to(tl.int64) << 32) | row
            # A NaN's key is negative, or above `_EMPTY`.
            kept, worst = _admit(kept, worst, tl.where((keys > stored[:, None]) & (keys < _EMPTY), keys, _NONE))
        for place in range(wanted):
            stored = tl.min(tl.where(kept > stored[:, None], kept, _NONE), 1)
            at = query * k + done + place
            tl.store(out + at, tl.where(stored < _EMPTY, stored.to(tl.int32), -1), live)
            tl.store(squares + at, (stored >> 32).to(tl.int32).to(tl.float32, bitcast=True), live)


class Forward(Bound[SearchProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        """One kernel serves every size."""

    def reshape(self, call: Call[SearchProblem]) -> Run:
        p = call.problem
        search = searcher(call, _search)
        empty_rows = allocator(call, p.out_shape, torch.int64)
        empty_squares = allocator(call, p.out_shape, stored_dtype(p))

        def run(operands: Operands) -> tuple[Tensor, Tensor]:
            out = empty_rows()
            squares = empty_squares()
            search(operands, out=out, squares=squares)
            return out, squares

        return run
