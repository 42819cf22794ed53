"""Samples and distances in plain PyTorch. The host never learns the counts, so no shape depends on them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.kernels.gpu.assertions import require
from oddconv.kernels.gpu.tensors import summed_dtype
from oddconv.ops.points import SearchProblem
from oddconv.ops.points.clouds import BAD_COUNTS, MOST_POINTS

_PAIRS = 1 << 22  # at a time, or one query's if that has more


def check_size(name: str, rows: int) -> None:
    """Kernels count rows in 32 bits."""
    if rows > MOST_POINTS:
        raise ValueError(f"{name} must have fewer than 2**31 - 1 rows, got {rows}")


def bad_counts(name: str, owner: str, rows: int) -> str:
    return BAD_COUNTS.format(name=name, owner=owner).format(rows)


def samples_of(name: str, counts: Tensor | None, owner: str, cloud: Tensor) -> Tensor:
    """[n]: the sample of each row of a cloud. Whatever the counts are, it is at most the number of samples."""
    rows = len(cloud)
    check_size(owner, rows)
    if counts is None:
        return cloud.new_zeros(rows, dtype=torch.int64)
    possible = counts.clamp(0, rows)
    require((possible == counts).all() & (possible.sum() == rows), bad_counts(name, owner, rows))
    return torch.searchsorted(possible.cumsum(0), torch.arange(rows, device=cloud.device), right=True)


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """Between positions [..., 3] that broadcast. Each step is an op of its own, so each is rounded."""
    x, y, z = (points[..., axis] - centres[..., axis] for axis in range(3))
    return x.mul_(x).add_(y.mul_(y)).add_(z.mul_(z))


def distances_in_blocks(
    p: SearchProblem, points: Tensor, queries: Tensor, counts: Tensor | None, query_counts: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Some queries, and their squared distances [those, n]. Infinity stands for NaN, and for another sample's point."""
    owners = samples_of("counts", counts, "points", points)
    askers = samples_of("query_counts", query_counts, "queries", queries)
    points = points.to(summed_dtype(p))
    queries = queries.to(summed_dtype(p))
    step = max(_PAIRS // max(p.rows, 1), 1)
    for first in range(0, p.queries if p.rows else 0, step):
        block = slice(first, first + step)
        distances = squared_distances(points, queries[block, None])
        yield block, distances.masked_fill_(distances.isnan() | (askers[block, None] != owners), torch.inf)
