"""Sampling, searching and gathering on tensors of any device, by the rules of `oddconv.points`.

Only `gather` has gradients. For those of the distances, gather the points and subtract the queries.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from oddconv.base.checks import integers
from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN
from oddconv.ops.points.clouds import whole_number
from oddconv.torch.engine.bridge import Tensors
from oddconv.torch.engine.library import Op
from oddconv.torch.widths import real_floats

__all__ = ["farthest", "gather", "nearest", "within"]

Counts: TypeAlias = Tensor | Sequence[int] | None

_farthest = Op("points_farthest", FARTHEST)
_nearest = Op[tuple[Tensor, Tensor]]("points_nearest", NEAREST)
_within = Op("points_within", WITHIN)
gather_op = Op("points_gather", GATHER)


def _operands(clouds: dict[str, Tensor], **counts: Counts) -> Tensors:
    operands: Tensors = {**real_floats(**clouds)}
    for name, given in counts.items():
        if given is not None and not isinstance(given, Tensor):
            given = torch.tensor(integers(name, given), dtype=torch.int64, device=clouds["points"].device)
        operands[name] = given
    return operands


def farthest(points: Tensor, picks: int | Sequence[int] | Tensor, *, counts: Counts = None) -> Tensor:
    """Farthest-point sampling. Each sample starts at its first finite point, and equal distances go to the lower row.

    Args:
        points: (x, y, z), [n, 3].
        picks: How many to pick from each sample: one number, or one for each. A tensor is read on the host.
        counts: Each sample's rows, [samples]. By default there is one sample.

    Returns:
        Rows in the order of picking, int64 [sum of picks]. No position is picked twice, and once a sample has run out
        of positions its picks are -1.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.points.farthest(torch.tensor([[0.0, 0, 0], [1, 0, 0], [9, 0, 0], [9, 0, 0]]), 4)
    tensor([ 0,  2,  1, -1])
    """
    listed = integers("picks", picks.tolist() if isinstance(picks, Tensor) else picks)
    return _farthest(_operands({"points": points}, counts=counts), {"picks": listed})


def nearest(
    points: Tensor, queries: Tensor, k: int, *, counts: Counts = None, query_counts: Counts = None
) -> tuple[Tensor, Tensor]:
    """Each query's k nearest points of its own sample, by rising distance. Of equal ones, the lower row comes first.

    Args:
        points: (x, y, z), [n, 3].
        queries: (x, y, z), [m, 3].
        k: How many neighbours.
        counts: Each sample's points, [samples]. By default there is one sample.
        query_counts: Each sample's queries, [samples].

    Returns:
        Rows, int64 [m, k], and their squared distances [m, k]. Spare places hold -1 and infinity.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.points.nearest(torch.tensor([[0.0, 0, 0], [3, 0, 0]]), torch.tensor([[2.0, 0, 0]]), 3)
    (tensor([[ 1,  0, -1]]), tensor([[1., 4., inf]]))
    """
    operands = _operands({"points": points, "queries": queries}, counts=counts, query_counts=query_counts)
    return _nearest(operands, {"k": whole_number("k", k)})


def within_shell(
    points: Tensor, queries: Tensor, hollow: float, radius: float, k: int, counts: Counts, query_counts: Counts
) -> Tensor:
    """`within`, but without the points that are nearer than `hollow`, unless they are at the query itself."""
    operands = _operands({"points": points, "queries": queries}, counts=counts, query_counts=query_counts)
    return _within(operands, {"radius": float(radius), "k": whole_number("k", k), "hollow": float(hollow)})


def within(
    points: Tensor, queries: Tensor, radius: float, k: int, *, counts: Counts = None, query_counts: Counts = None
) -> Tensor:
    """PointNet++'s ball query: the first k points of its own sample that are nearer to each query than `radius`.

    They are the lowest rows, not the nearest. The other arguments are those of `nearest`.

    Returns:
        Rising rows, int64 [m, k]. Spare places hold -1.

    >>> import torch
    >>> import oddconv.torch
    >>> points = torch.tensor([[0.0, 0, 0], [5, 0, 0], [1, 0, 0]])
    >>> oddconv.torch.points.within(points, torch.tensor([[1.0, 0, 0]]), 2.0, 3)
    tensor([[ 0,  2, -1]])
    """
    return within_shell(points, queries, 0.0, radius, k, counts, query_counts)


def gather(features: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """The features of listed rows, or their weighted sum. A row of -1 gives zeros, whatever its weight.

    Args:
        features: [n, C].
        rows: int32 or int64 [m, k].
        weights: [m, k].

    Returns:
        [m, k, C], or [m, C] with weights.

    >>> import torch
    >>> import oddconv.torch
    >>> features = torch.tensor([[1.0], [5.0]])
    >>> oddconv.torch.points.gather(features, torch.tensor([[1, 0, -1]]), torch.tensor([[0.5, 2, 9]]))
    tensor([[4.5000]])
    """
    return gather_op({"features": features, "rows": rows, "weights": weights}, {})
