"""PointNet++'s operations with the order, padding and ties of its CUDA kernels, for OpenPCDet, mmcv and Pointcept.

In the batch layout points are [B, N, 3] and features [B, C, N]. In the stack layout they are [N, 3] and [N, C], sample
after sample, with each sample's count. A function whose first argument is `out` writes its result there, and a `_grad`
function adds to it.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.buffers import add, check_axes, check_integers, require, starts_of, store
from oddconv.ops.points.clouds import BAD_COUNTS
from oddconv.torch.points import farthest, gather, gather_op, nearest, within_shell
from oddconv.torch.widths import computing_dtype

MOST_THREADS = 1024


def threads_for(count: int) -> int:
    """The size of the CUDA block that samples `count` points: the largest power of two that they fill."""
    return min(MOST_THREADS, 1 << max(count.bit_length() - 1, 0))


@functools.cache
def _reduction_order(threads: int) -> tuple[int, ...]:
    """The threads of a block, from the one that wins every tie to the one that wins none."""
    return tuple(sorted(range(threads), key=lambda thread: f"{thread:010b}"[::-1]))


def tie_order(count: int, threads: int, device: torch.device) -> Tensor:
    """The rows of `count` points, in the order in which a block of `threads` prefers equally far ones. 0 is first."""
    rounds = torch.arange(0, count, threads)
    rows = (torch.tensor(_reduction_order(threads))[:, None] + rounds).flatten()
    return rows[rows < count].to(device)


def check_not_empty(count: int, picks: int) -> None:
    if picks and not count:
        raise ValueError(f"cannot pick {picks} points from a sample that has none")


def sample_batch(out: Tensor, points: Tensor) -> None:
    """Farthest-point sampling of `points` [B, N, 3] into `out` [B, M]. Once positions run out, point 0 repeats."""
    check_axes("points", points, "B, N, 3")
    check_axes("the output", out, "B, M")
    samples, count, _ = points.shape
    picks = out.shape[1]
    check_not_empty(count, samples * picks)
    order = tie_order(count, threads_for(count), points.device)
    rows = farthest(points[:, order].flatten(0, 1), picks, counts=[count] * samples)
    store(out, order[_from_own_sample(rows.view(samples, picks), count).clamp_(min=0)])


def sample_stack(points: Tensor, counts: Sequence[int], picks: Sequence[int], threads: int) -> Tensor:
    """Farthest-point sampling of `points` [N, 3]: rows of the whole array, int64 [sum of picks].

    `threads` decides ties. It is `MOST_THREADS` in OpenPCDet, and `threads_for(max(counts))` in Pointcept. Once a
    sample's positions run out, its first point repeats.
    """
    check_axes("points", points, "N, 3")
    if sum(counts) != len(points) or min(counts, default=0) < 0:
        raise ValueError(BAD_COUNTS.format(name="counts", owner="points").format(len(points)))
    if len(picks) != len(counts) or min(picks, default=0) < 0:
        raise ValueError(f"picks must have a number of at least 0 for each of {len(counts)} samples, got {list(picks)}")
    host = torch.device("cpu")
    orders = [torch.empty(0, dtype=torch.int64)]
    firsts = starts_of(torch.tensor(counts, dtype=torch.int64))
    for first, count, own_picks in zip(firsts.tolist(), counts, picks, strict=True):
        check_not_empty(count, own_picks)
        orders.append(tie_order(count, threads, host) + first)
    order = torch.cat(orders).to(points.device)
    spare = firsts.repeat_interleave(torch.tensor(picks, dtype=torch.int64)).to(points.device)
    rows = farthest(points[order], picks, counts=counts)
    return order[torch.where(rows < 0, spare, rows)]


def squared_lengths(offsets: Tensor) -> Tensor:
    """Those of `offsets` [n, 3], summed in the order of the kernels."""
    x, y, z = offsets.square().unbind(1)
    return x + y + z


def _from_own_sample(rows: Tensor, count: int) -> Tensor:
    """Rows [B, ...] of the whole array, counted from their own sample of `count` instead. -1 stays."""
    firsts = torch.arange(len(rows), device=rows.device).view(-1, *[1] * (rows.dim() - 1)) * count
    return (rows - firsts).clamp_(min=-1)


def _stacked(points: Tensor, queries: Tensor) -> tuple[list[int], list[int]]:
    """The counts of `points` [B, N, 3] and of `queries` [B, M, 3]."""
    check_axes("points", points, "B, N, 3")
    check_axes("queries", queries, f"{len(points)}, M, 3")
    return [points.shape[1]] * len(points), [queries.shape[1]] * len(points)


def _padded(out: Tensor, rows: Tensor) -> Tensor:
    """`rows` [..., K] with the first hit in the spare places, and the values of `out` where there is no hit."""
    expect_shape("the output", out.shape, rows.shape, "K places for each query")
    first = rows[..., :1]
    return torch.where(rows >= 0, rows, torch.where(first >= 0, first, out))


def ball_batch(out: Tensor, points: Tensor, queries: Tensor, radius: float, hollow: float = 0.0) -> None:
    """The ball query, into `out` [B, M, K]. Spare places repeat the first hit, and an empty ball's are left alone."""
    counts, query_counts = _stacked(points, queries)
    check_axes("the output", out, "B, M, K")
    rows = within_shell(points.flatten(0, 1), queries.flatten(0, 1), hollow, radius, out.shape[2], counts, query_counts)
    store(out, _padded(out, _from_own_sample(rows.unflatten(0, queries.shape[:2]), points.shape[1])))


def store_stack_balls(out: Tensor, rows: Tensor) -> None:
    """Write `rows` [M, K], whose spare places hold -1, as the stack layout does: an empty ball only starts with -1."""
    store(out, _padded(out, rows))
    out[:, 0] = rows[:, 0]


def _of_each_query(values: Tensor, query_counts: Tensor, queries: int) -> Tensor:
    """Each sample's value, for each of its queries: [queries, 1]."""
    return values.repeat_interleave(query_counts, output_size=queries)[:, None]


def ball_stack(
    out: Tensor, points: Tensor, counts: Tensor, queries: Tensor, query_counts: Tensor, radius: float
) -> None:
    """The ball query, into `out` [M, K]. Indices count from the sample, and an empty ball starts with -1."""
    check_axes("the output", out, "M, K")
    rows = within_shell(points, queries, 0.0, radius, out.shape[1], counts, query_counts)
    store_stack_balls(out, (rows - _of_each_query(starts_of(counts), query_counts, len(rows))).clamp_(min=-1))


def nearest_batch(out: Tensor, squares: Tensor, points: Tensor, queries: Tensor, spare: float = math.inf) -> None:
    """The K nearest points into `out` [B, M, K], with their squared distances. Spare places hold 0 and `spare`."""
    counts, query_counts = _stacked(points, queries)
    check_axes("the output", out, "B, M, K")
    rows, found = nearest(
        points.flatten(0, 1), queries.flatten(0, 1), out.shape[2], counts=counts, query_counts=query_counts
    )
    store(squares, found.masked_fill(rows < 0, spare).unflatten(0, queries.shape[:2]))
    store(out, _from_own_sample(rows.unflatten(0, queries.shape[:2]), points.shape[1]).clamp_(min=0))


def nearest_stack(
    out: Tensor, squares: Tensor, points: Tensor, counts: Tensor, queries: Tensor, query_counts: Tensor
) -> None:
    """The K nearest rows of the whole array into `out` [M, K]. Spare places hold the sample's first, and infinity."""
    check_axes("the output", out, "M, K")
    rows, found = nearest(points, queries, out.shape[1], counts=counts, query_counts=query_counts)
    store(squares, found)
    store(out, torch.where(rows < 0, _of_each_query(starts_of(counts), query_counts, len(rows)), rows))


def _summed_back(grad: Tensor, count: int, rows: Tensor, weights: Tensor | None) -> Tensor:
    """The gradient [count, C] of the features that `gather` read."""
    features = grad.new_zeros(count, grad.shape[-1])
    return gather_op.gradients(grad.detach(), {"features": features, "rows": rows, "weights": weights}, {})["features"]


def _batch_rows(indices: Tensor, features: Tensor) -> Tensor:
    """`indices` [B, M] or [B, M, K] into `features` [B, C, N], as rows [B * M, K] of the whole array."""
    check_axes("features", features, "B, C, N")
    check_axes("the indices", indices, f"{len(features)}, M" + ", K" * (indices.dim() > 2))
    check_integers(indices=indices)
    samples, _, count = features.shape
    require((indices >= 0) & (indices < count), f"an index must be from 0 to below a sample's {count} points", indices)
    firsts = torch.arange(samples, device=indices.device)[:, None, None] * count
    return (firsts + (indices if indices.dim() > 2 else indices[..., None])).flatten(0, 1)


def _as_rows(features: Tensor) -> Tensor:
    """[B, C, N] as [B * N, C]."""
    return features.detach().transpose(1, 2).flatten(0, 1)


def _as_batch(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """[..., C] as [B, C, ...], where `shape` is (B, ...)."""
    return rows.view(*shape, rows.shape[-1]).movedim(-1, 1)


def group_batch(out: Tensor, features: Tensor, indices: Tensor) -> None:
    """`features` [B, C, N] at `indices` [B, M] or [B, M, K], into `out` [B, C, M] or [B, C, M, K]."""
    rows = _batch_rows(indices, features)
    store(out, _as_batch(gather(_as_rows(features), rows), indices.shape))


def group_batch_grad(out: Tensor, grad: Tensor, indices: Tensor) -> None:
    """The gradient of `group_batch`, added to `out` [B, C, N]."""
    rows = _batch_rows(indices, out)
    samples, channels, count = out.shape
    expect_shape("the gradient", grad.shape, (samples, channels, *indices.shape[1:]), "that of the grouped features")
    sums = _summed_back(grad.movedim(1, -1).reshape(*rows.shape, channels), samples * count, rows, None)
    add(out, _as_batch(sums, (samples, count)))


def _weights(weights: Tensor, indices: Tensor, features: Tensor) -> Tensor:
    """`weights` as [queries, K], in a dtype that `gather` takes beside `features`."""
    expect_shape("weights", weights.shape, indices.shape, "that of the indices")
    dtype = features.dtype if weights.dtype == features.dtype else computing_dtype(features)
    return weights.detach().flatten(0, -2).to(dtype)


def interpolate_batch(out: Tensor, features: Tensor, indices: Tensor, weights: Tensor) -> None:
    """The sums of `features` [B, C, N] at `indices` [B, M, K] by `weights` [B, M, K], into `out` [B, C, M]."""
    check_axes("the indices", indices, "B, M, K")
    rows = _batch_rows(indices, features)
    store(out, _as_batch(gather(_as_rows(features), rows, _weights(weights, indices, features)), indices.shape[:2]))


def interpolate_batch_grad(out: Tensor, grad: Tensor, indices: Tensor, weights: Tensor) -> None:
    """The gradient of `interpolate_batch`, added to `out` [B, C, N]."""
    check_axes("the indices", indices, "B, M, K")
    rows = _batch_rows(indices, out)
    samples, channels, count = out.shape
    expect_shape("the gradient", grad.shape, (samples, channels, indices.shape[1]), "that of the interpolated features")
    sums = _summed_back(_as_rows(grad), samples * count, rows, _weights(weights, indices, grad))
    add(out, _as_batch(sums, (samples, count)))


def _check_counts(name: str, counts: Tensor, owner: str, rows: int) -> None:
    check_axes(name, counts, "B")
    check_integers(**{name: counts})
    message = BAD_COUNTS.format(name=name, owner=owner).format(rows)
    require(counts >= 0, message, counts)
    require(counts.sum(0, keepdim=True) == rows, message, counts.sum(0, keepdim=True))


def _stack_rows(indices: Tensor, index_counts: Tensor, features: Tensor, counts: Tensor, lenient: bool) -> Tensor:
    """`indices` [M, K] into their own samples of `features` [N, C], as rows of the whole array."""
    check_axes("features", features, "N, C")
    check_axes("the indices", indices, "M, K")
    check_integers(indices=indices)
    _check_counts("counts", counts, "features", len(features))
    _check_counts("index_counts", index_counts, "the indices", len(indices))
    expect_shape("index_counts", index_counts.shape, counts.shape, "one for each sample")
    limits = _of_each_query(counts, index_counts, len(indices))
    require(indices >= 0, "an index must not be negative", indices)
    if not lenient:  # callers put 0 in an empty ball, even if its sample is empty too
        require(indices < limits.clamp(min=1), "an index must be below its sample's count", indices)
    return torch.where(indices < limits, indices + _of_each_query(starts_of(counts), index_counts, len(indices)), -1)


def group_stack(
    out: Tensor, features: Tensor, counts: Tensor, indices: Tensor, index_counts: Tensor, lenient: bool = False
) -> None:
    """`features` [N, C] at `indices` [M, K], which count from their sample, into `out` [M, C, K].

    An index past its sample's end is an error, or gives zeros if `lenient`.
    """
    rows = _stack_rows(indices, index_counts, features, counts, lenient)
    store(out, gather(features.detach(), rows).transpose(1, 2))


def group_stack_grad(
    out: Tensor, grad: Tensor, counts: Tensor, indices: Tensor, index_counts: Tensor, lenient: bool = False
) -> None:
    """The gradient of `group_stack`, added to `out` [N, C]."""
    rows = _stack_rows(indices, index_counts, out, counts, lenient)
    expect_shape("the gradient", grad.shape, (len(rows), out.shape[1], rows.shape[1]), "that of the grouped features")
    add(out, _summed_back(grad.transpose(1, 2), len(out), rows, None))


def interpolate_stack(out: Tensor, features: Tensor, rows: Tensor, weights: Tensor) -> None:
    """The sums of `features` [N, C] at `rows` [M, K] of the whole array by `weights` [M, K], into `out` [M, C]."""
    check_axes("the indices", rows, "M, K")
    store(out, gather(features.detach(), rows, _weights(weights, rows, features)))


def interpolate_stack_grad(out: Tensor, grad: Tensor, rows: Tensor, weights: Tensor) -> None:
    """The gradient of `interpolate_stack`, added to `out` [N, C]."""
    check_axes("the indices", rows, "M, K")
    add(out, _summed_back(grad, len(out), rows, _weights(weights, rows, grad)))
