"""Farthest-point sampling in Triton. A program owns a sample, and goes through its points once for each pick.

points [n, 3], counts [samples], both contiguous -> rows [sum of picks].

A point's *gap* is its squared distance to the nearest pick. Each lane notes the widest gap that it meets, so the lanes
are compared only once for a pick.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.assertions import require
from oddconv.kernels.gpu.clouds.fallback import bad_counts
from oddconv.kernels.gpu.clouds.kernels import INFINITY, adds_up, counts_reader, positions, spans, squared_distances
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, device_function, kernel
from oddconv.kernels.gpu.tensors import allocator, reader
from oddconv.ops.points import FarthestProblem

_BLOCK = 4096
_WARPS = 16  # the most that AMD's cards allow


@device_function
def _own_span(counts: Tile, samples: Tile) -> tuple[Tile, Tile]:
    begin, end = spans(counts, samples, tl.program_id(0) + tl.arange(0, 1))
    return tl.sum(begin, 0), tl.sum(end, 0)


@kernel("points", "counts")
def _pick(
    points: Tile, counts: Tile, picks: Tile, valid: Tile, gaps: Tile, out: Tile, rows: Size, samples: Size,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`picks` has a number for each sample, and `gaps` [n] is scratch."""
    begin, end = _own_span(counts, samples)
    end = tl.where(adds_up(counts, samples, rows, valid), end, begin)
    lane = tl.arange(0, BLOCK).to(tl.int64)
    for first in range(begin, end, BLOCK):
        row = first + lane
        x, y, z = positions(points, row, row < end)
        finite = (tl.abs(x) < INFINITY) & (tl.abs(y) < INFINITY) & (tl.abs(z) < INFINITY)
        tl.store(gaps + row, tl.where(finite, INFINITY, 0.0), row < end)

    pick = tl.full((), -1, tl.int32)
    first_place, end_place = _own_span(picks, samples)
    for place in range(first_place, end_place):
        tl.debug_barrier()  # another thread may have stored the gaps that this one loads
        centre = positions(points, pick, pick >= 0)
        widest = tl.zeros((BLOCK,), tl.float32)
        widest_row = tl.full((BLOCK,), -1, tl.int32)
        for first in range(begin, end, BLOCK):
            row = first + lane
            gap = tl.load(gaps + row, row < end, 0.0)
            distances = squared_distances(positions(points, row, row < end), centre)
            nearer = distances < gap
            tl.store(gaps + row, distances, nearer)
            gap = tl.where(nearer, distances, gap)
            widest_row = tl.where(gap > widest, row.to(tl.int32), widest_row)
            widest = tl.maximum(gap, widest)
        pick = tl.min(tl.where(widest == tl.max(widest, 0), widest_row, rows), 0)  # -1 once every gap is 0
        tl.store(out + place, pick)


class Forward(Bound[FarthestProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        self._pick = _pick.configure(warps=_WARPS, fused=False, BLOCK=_BLOCK)

    def reshape(self, call: Call[FarthestProblem]) -> Run:
        p = call.problem
        points = reader(call, "points")
        counts = counts_reader(call, "counts", "points")
        empty_picks = allocator(call, (p.samples,), torch.int64)
        empty_gaps = allocator(call, (p.rows,), torch.float32)
        empty = allocator(call, p.out_shape, torch.int64)
        changes = [(i, count) for i, count in enumerate(p.picks) if i == 0 or count != p.picks[i - 1]]
        message = bad_counts("counts", "points", p.rows)

        def run(operands: Operands) -> Tensor:
            picks = empty_picks()
            for sample, count in changes:  # a copy from the host would wait, and no CUDA graph could hold it
                picks[sample:].fill_(count)
            valid = picks.new_ones((), dtype=torch.int32)
            out = empty()
            self._pick.enqueue(
                max(p.samples, 1),  # the counts are checked even if there are none
                points=points(operands),
                counts=counts(operands),
                picks=picks,
                valid=valid,
                gaps=empty_gaps(),
                out=out,
                rows=p.rows,
                samples=p.samples,
            )
            require(valid, message)
            return out

        return run
