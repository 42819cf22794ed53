"""`pointgroup_ops`: each point's list of near points, and the clusters that those lists connect."""

import numba
import numpy as np
import torch
from torch import Tensor

from oddconv.base.checks import Array, expect_shape
from oddconv.compat.buffers import check_axes, check_integers, starts_of
from oddconv.compat.libraries.pointcept.offsets import counts_of, offset2batch
from oddconv.torch import points

__all__ = ["ballquery_batch_p", "bfs_cluster"]

_LONGEST_LIST = 1000  # the original's limit
_FIRST_ROOM = 32  # places for each point, until a list fills them
_PLACES = 2**22  # in the table of one search


def ballquery_batch_p(
    coords: Tensor, batch_idxs: Tensor, batch_offsets: Tensor, radius: float, meanActive: int
) -> tuple[Tensor, Tensor]:
    """For each point, the first 1000 rows of its sample that are nearer than `radius`, which may include its own.

    Args:
        coords: [n, 3].
        batch_idxs: Each point's sample, [n].
        batch_offsets: Each sample's first row, and then n.
        radius: In the units of `coords`.
        meanActive: The original's first guess at the size of its buffer, which changes no result.

    Returns:
        The lists one after another, and each point's (start, length) in them, [n, 2]. Both are int32.
    """
    check_integers(batch_idxs=batch_idxs, batch_offsets=batch_offsets)
    if batch_offsets[:1].tolist() != [0]:
        raise ValueError(f"batch_offsets must start with 0, got {batch_offsets.tolist()}")
    counts = counts_of("batch_offsets", batch_offsets, len(coords))[1:]
    if not torch.equal(batch_idxs.long(), offset2batch(batch_offsets[1:])):
        raise ValueError(f"batch_idxs must give each row's sample by batch_offsets, {batch_offsets.tolist()}")

    lists = [coords.new_empty(0, dtype=torch.int32)]
    lengths = coords.new_empty(len(coords), dtype=torch.int64)
    room = _FIRST_ROOM
    first = 0
    while first < len(coords):
        stop = min(first + _PLACES // room, len(coords))
        query_counts = batch_offsets.long().clamp(first, stop).diff()
        rows = points.within(coords, coords[first:stop], radius, room, counts=counts, query_counts=query_counts)
        found = rows >= 0
        if room < _LONGEST_LIST and found[:, -1].any():
            room = min(4 * room, _LONGEST_LIST)
            continue
        lists.append(rows.int().masked_select(found))
        lengths[first:stop] = found.sum(1)
        first = stop
    return torch.cat(lists), torch.stack([starts_of(lengths), lengths], 1).int()


def _walk(labels: Array, lists: Array, spans: Array, seen: Array, order: Array, sizes: Array) -> None:
    """Put every point in `order` as it is reached, and each cluster's size in `sizes` at its first point.

    The part of `order` that is written and not yet read is the queue.
    """
    read = 0
    written = 0
    for seed in range(len(labels)):
        if seen[seed]:
            continue
        seen[seed] = True
        order[written] = seed
        written += 1
        while read < written:
            start = spans[order[read], 0]
            for place in range(start, start + spans[order[read], 1]):
                point = lists[place]
                if not seen[point] and labels[point] == labels[seed]:
                    seen[point] = True
                    order[written] = point
                    written += 1
            read += 1
            sizes[seed] += 1


_compiled_walk = numba.njit(_walk)


def _check_lists(labels: Tensor, lists: Tensor, spans: Tensor) -> None:
    """`_walk` checks no index itself."""
    check_integers(semantic_label=labels, ball_query_idxs=lists, start_len=spans)
    check_axes("semantic_label", labels, "N")
    check_axes("ball_query_idxs", lists, "M")
    expect_shape("start_len", spans.shape, (len(labels), 2), "a start and a length for each label")
    if len(lists) and not 0 <= int(lists.min()) <= int(lists.max()) < len(labels):
        raise ValueError(
            f"ball_query_idxs must be rows of the {len(labels)} labels, got {int(lists.min())} to {int(lists.max())}"
        )
    starts, lengths = spans.long().unbind(1)
    outside = spans[(starts < 0) | (lengths < 0) | (lengths > len(lists) - starts)]
    if len(outside):
        raise ValueError(f"start_len must lie within the {len(lists)} ball_query_idxs, got {outside[0].tolist()}")


def bfs_cluster(
    semantic_label: Tensor, ball_query_idxs: Tensor, start_len: Tensor, threshold: int
) -> tuple[Tensor, Tensor]:
    """The clusters of at least `threshold` points of one label, found breadth first from the lowest unvisited row.

    Args:
        semantic_label: [n].
        ball_query_idxs: The lists of `ballquery_batch_p`.
        start_len: Each point's (start, length) in them, [n, 2].
        threshold: The size of the smallest cluster that is kept.

    Returns:
        (cluster, point) in the order of visiting, [s, 2], and each cluster's start there, and then s. Both are int32.
    """
    _check_lists(semantic_label, ball_query_idxs, start_len)
    operands = semantic_label.long(), ball_query_idxs.int(), start_len.long()
    order = np.empty(len(semantic_label), np.int64)
    sizes = np.zeros_like(order)
    _compiled_walk(*(x.contiguous().numpy(force=True) for x in operands), np.zeros(len(order), bool), order, sizes)

    sizes = sizes[sizes > 0]
    kept = sizes >= threshold
    clusters = np.arange(kept.sum()).repeat(sizes[kept])
    pairs = np.stack([clusters, order[kept.repeat(sizes)]], 1)
    starts = np.append(0, sizes[kept].cumsum())
    device = semantic_label.device
    return torch.from_numpy(pairs).to(device, torch.int32), torch.from_numpy(starts).to(device, torch.int32)
