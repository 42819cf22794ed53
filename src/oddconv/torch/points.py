"""Sampling, searching and gathering on tensors of any device, by the rules of `oddconv.points`.

Only `gather` has gradients. For those of the distances, gather the points and subtract the queries.
"""

from collections.abc import Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor

from oddconv.base.checks import integers
from oddconv.models import schema
from oddconv.ops.indices import bare
from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN, FarthestProblem, GatherProblem, SearchProblem
from oddconv.ops.points.clouds import whole_number
from oddconv.torch import export
from oddconv.torch.engine import private
from oddconv.torch.engine.bridge import Tensors
from oddconv.torch.engine.library import Op
from oddconv.torch.widths import real_floats

__all__ = ["farthest", "gather", "nearest", "within"]

Counts: TypeAlias = Tensor | Sequence[int] | None


def _exported_farthest(operands: Tensors, picks: int | Sequence[int] | Tensor) -> Tensor:
    """The op's attribute would fix the picks. The node's input lets them follow the sizes or the counts."""
    listed = (0,) if isinstance(picks, Tensor) else export.sizes("picks", picks)
    p = cast(FarthestProblem, _farthest.problem(operands, {"picks": listed}))
    if isinstance(picks, Tensor):
        if picks.dtype not in (torch.int32, torch.int64) or picks.ndim > 1:
            raise TypeError(f"picks must be int32 or int64 with at most one axis, got {picks.dtype} {[*picks.shape]}")
        picks = picks.reshape(-1)
        total = cast(int, picks.expand(p.samples).sum().item())
        private.expect(total >= 2)  # BatchNorm1d asks; the check stays out of the file
    else:
        (total,) = p.out_shape
        picks = export.size_tensor(listed)
    inputs = [bare(operands["points"]), picks, bare(operands["counts"])]
    return export.node(schema.FARTHEST_POINTS, inputs, torch.int64, (total,))


def _exported_nearest(
    p: SearchProblem, points: Tensor, queries: Tensor, counts: Tensor | None, query_counts: Tensor | None
) -> tuple[Tensor, Tensor]:
    outputs = [(torch.int64, p.out_shape), (points.dtype, p.out_shape)]
    rows, distances = export.several(schema.NEAREST_POINTS, [points, queries, counts, query_counts], outputs, k=p.k)
    return rows, distances


def _exported_within(
    p: SearchProblem, points: Tensor, queries: Tensor, counts: Tensor | None, query_counts: Tensor | None
) -> Tensor:
    radius = torch.tensor(p.radius, dtype=torch.float64)
    hollow = torch.tensor(p.hollow, dtype=torch.float64) if p.hollow else None
    inputs = [points, queries, radius, counts, query_counts, hollow]
    return export.node(schema.POINTS_WITHIN, inputs, torch.int64, p.out_shape, k=p.k)


def _exported_gather(p: GatherProblem, features: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    dtype = features.dtype if weights is None else torch.promote_types(features.dtype, weights.dtype)
    wide, weights = export.alike(features.to(dtype), weights)
    return export.node(schema.GATHER_ROWS, [wide, rows, weights], dtype, p.out_shape).to(features.dtype)


_farthest = Op("points_farthest", FARTHEST)
_nearest = Op[tuple[Tensor, Tensor]]("points_nearest", NEAREST, exported=_exported_nearest)
_within = Op("points_within", WITHIN, exported=_exported_within)
gather_op = Op("points_gather", GATHER, exported=_exported_gather)


def _operands(clouds: dict[str, Tensor], **counts: Counts) -> Tensors:
    operands: Tensors = {**real_floats(**clouds)}
    for name, given in counts.items():
        if given is not None and not isinstance(given, Tensor):
            device = clouds["points"].device
            if export.active():
                given = export.size_tensor(export.sizes(name, given)).to(device)
            else:
                given = torch.tensor(integers(name, given), dtype=torch.int64, device=device)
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
    if export.active():
        return _exported_farthest(_operands({"points": points}, counts=counts), picks)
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
