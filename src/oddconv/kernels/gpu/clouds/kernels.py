"""Samples and distances in Triton.

Each program works out its rows from the counts, which saves the host a score of small launches. If the counts do not
add up, the program gets no points, and clears a flag that the device then asserts. A kernel that takes distances must
be configured with `fused=False`.
"""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.gpu.assertions import require
from oddconv.kernels.gpu.clouds.fallback import bad_counts, check_size
from oddconv.kernels.gpu.launching import Tile, Tiles, TritonKernel, blocks, device_function
from oddconv.kernels.gpu.tensors import reader
from oddconv.ops.points import SearchProblem

INFINITY = tl.constexpr(float("inf"))
SEARCH_OPERANDS = ("points", "queries", "counts", "query_counts")
_COUNTS = tl.constexpr(32)  # read at a time
# A search's program is one warp, so that its many reductions need no barrier. A thread holds 32 pairs.
_QUERIES = 8
_POINTS = 128


@device_function
def _counts_from(counts: Tile, first: Tile, samples: Tile) -> Tiles:
    """Some samples, and their counts."""
    sample = first + tl.arange(0, _COUNTS)
    return sample, tl.load(counts + sample, sample < samples, 0).to(tl.int64)


@device_function
def adds_up(counts: Tile, samples: Tile, rows: Tile, valid: Tile) -> Tile:
    """Whether the counts are possible for so many rows. If not, the flag `valid` is cleared."""
    totals = tl.zeros((_COUNTS,), tl.int64)
    for first in range(0, samples, _COUNTS):
        _, count = _counts_from(counts, first, samples)
        totals += tl.where((count >= 0) & (count <= rows), count, rows.to(tl.int64) + 1)
    total = tl.sum(totals, 0)
    tl.store(valid, 0, total != rows)
    return total == rows


@device_function
def spans(counts: Tile, samples: Tile, sample: Tile) -> Tiles:
    """The first row and the end of each of a tile of samples. One past the last sample has no rows."""
    begin = tl.zeros(sample.shape, tl.int64)
    end = tl.zeros(sample.shape, tl.int64)
    for first in range(0, samples, _COUNTS):
        other, count = _counts_from(counts, first, samples)
        begin += tl.sum(tl.where(other[None, :] < sample[:, None], count[None, :], 0), 1)
        end += tl.sum(tl.where(other[None, :] <= sample[:, None], count[None, :], 0), 1)
    return begin, end


@device_function
def _samples_of(counts: Tile, samples: Tile, row: Tile) -> Tile:
    """For each row, how many samples end before it."""
    sample = tl.zeros(row.shape, tl.int32)
    before = tl.full((), 0, tl.int64)
    for first in range(0, samples, _COUNTS):
        _, count = _counts_from(counts, first, samples)
        sample += tl.sum((before + tl.cumsum(count, 0)[None, :] <= row[:, None]).to(tl.int32), 1)
        before += tl.sum(count, 0)
    return sample


@device_function
def positions(points: Tile, row: Tile, exists: Tile) -> Tiles:
    """(x, y, z) in float32. A row that does not exist is at infinity, and so at no finite distance from anything."""
    point = points + 3 * row.to(tl.int64)
    x = tl.load(point, exists, INFINITY).to(tl.float32)
    y = tl.load(point + 1, exists, INFINITY).to(tl.float32)
    z = tl.load(point + 2, exists, INFINITY).to(tl.float32)
    return x, y, z


@device_function
def squared_distances(one: Tiles, other: Tiles) -> Tile:
    dx = one[0] - other[0]
    dy = one[1] - other[1]
    dz = one[2] - other[2]
    return (dx * dx + dy * dy) + dz * dz


@device_function
def own_queries(
    counts: Tile, query_counts: Tile, valid: Tile, rows: Tile, query_rows: Tile, samples: Tile, QUERIES: tl.constexpr
) -> Tiles:
    """This program's queries [QUERIES], whether each exists, and the first row and the end of its sample's points."""
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    live = query < query_rows
    sound = adds_up(counts, samples, rows, valid) & adds_up(query_counts, samples, query_rows, valid)
    begin, end = spans(counts, samples, _samples_of(query_counts, samples, query))
    return query, live, tl.where(live & sound, begin, rows), tl.where(live & sound, end, 0)


@device_function
def distances_from(
    points: Tile, first: Tile, centres: Tiles, begin: Tile, end: Tile, stop: Tile, POINTS: tl.constexpr
) -> Tiles:
    """The rows [1, POINTS] from `first`, and their squared distances [queries, POINTS] to the `centres`.

    No row from `stop` on is read. For a row outside a query's `begin` and `end`, the distance is infinity.
    """
    row = first + tl.arange(0, POINTS)[None, :].to(tl.int64)
    distances = squared_distances(positions(points, row, row < stop), centres)
    short = row.to(tl.int32)
    own = (short >= begin.to(tl.int32)[:, None]) & (short < end.to(tl.int32)[:, None])
    return row, tl.where(own, distances, INFINITY)


def counts_reader(call: Call, name: str, owner: str) -> Callable[[Operands], Tensor]:
    """`reader` for a cloud's counts. If they are left out, it gives those of one sample."""
    rows = call.layouts[owner].shape[0]
    check_size(owner, rows)
    if name in call.layouts:
        return reader(call, name)
    return lambda operands: operands[owner].new_full((1,), rows, dtype=torch.int64)


def searcher(call: Call[SearchProblem], search: TritonKernel) -> Callable[..., None]:
    """A function that launches a search, given the operands and by name the arguments that are the kernel's own."""
    p = call.problem
    readers = {
        "points": reader(call, "points"),
        "queries": reader(call, "queries"),
        "counts": counts_reader(call, "counts", "points"),
        "query_counts": counts_reader(call, "query_counts", "queries"),
    }
    sizes = {"rows": p.rows, "query_rows": p.queries, "samples": p.samples, "k": p.k}
    configured = search.configure(warps=1, fused=False, QUERIES=_QUERIES, POINTS=_POINTS)
    programs = max(blocks(p.queries, _QUERIES), 1)  # the counts are checked even if there is no query
    message = f"{bad_counts('counts', 'points', p.rows)}; {bad_counts('query_counts', 'queries', p.queries)}"

    def launch(operands: Operands, **own: object) -> None:
        valid = operands["points"].new_ones((), dtype=torch.int32)
        configured.enqueue(programs, {name: read(operands) for name, read in readers.items()}, sizes, own, valid=valid)
        require(valid, message)

    return launch
