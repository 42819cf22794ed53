"""The first k points within a radius in Triton.

points [n, 3], queries [m, 3], counts and query_counts [samples], all contiguous -> rows [m, k].

A program owns a tile of queries, and goes through the points of their samples until each query has k.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.clouds.kernels import SEARCH_OPERANDS, distances_from, own_queries, positions, searcher
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, kernel
from oddconv.ops.points import SearchProblem


@kernel(*SEARCH_OPERANDS)
def _search(
    points: Tile, queries: Tile, counts: Tile, query_counts: Tile, valid: Tile, out: Tile, low: Tile, high: Tile,
    rows: Size, query_rows: Size, samples: Size, k: Size, QUERIES: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` comes filled with -1. `low` and `high` are the problem's limits."""
    query, live, begin, end = own_queries(counts, query_counts, valid, rows, query_rows, samples, QUERIES)
    centres = positions(queries, query[:, None], live[:, None])
    found = tl.zeros((QUERIES,), tl.int32)
    first = tl.min(begin, 0)
    stop = tl.max(end, 0)
    while first < stop:
        row, distances = distances_from(points, first, centres, begin, end, stop, POINTS)
        inside = (distances < high) & ((distances >= low) | (distances == 0))
        hits = inside.to(tl.int32)
        if tl.max(tl.max(hits, 0), 0) > 0:  # most tiles have none
            place = found[:, None] + tl.cumsum(hits, 1) - 1
            tl.store(out + query[:, None] * k + place, row, inside & (place < k))
            found += tl.sum(hits, 1)
            end = tl.where(found < k, end, 0)
            stop = tl.max(end, 0)
        first += POINTS


class Forward(Bound[SearchProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        """One kernel serves every size."""

    def reshape(self, call: Call[SearchProblem]) -> Run:
        p = call.problem
        search = searcher(call, _search)
        low, high = p.limits.tolist()

        def run(operands: Operands) -> Tensor:
            out: Tensor = operands["points"].new_full(p.out_shape, -1, dtype=torch.int64)
            search(operands, out=out, low=low, high=high)
            return out

        return run
