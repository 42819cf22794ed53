"""Sampling, searching and gathering in point clouds, on arrays. `oddconv.torch.points` has the same on tensors.

Points are [n, 3], sample after sample, and `counts` gives each sample's number of rows. Results count rows from the
whole array, and -1 is none. A point or a query that is not finite is never picked, and has no neighbours.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, integers
from oddconv.dispatch.caller import Caller
from oddconv.kernels.arrays import Arrays, Differentiable, arrays, real_floats
from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN
from oddconv.ops.points.clouds import whole_number

__all__ = ["farthest", "gather", "gather_grad", "nearest", "within"]

_farthest = Caller(FARTHEST)
_nearest = Caller[tuple[Array, Array]](NEAREST)
_within = Caller(WITHIN)
_gather = Differentiable(GATHER)


class GatherGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    features: Array | None = None
    weights: Array | None = None


def _counts(**given: ArrayLike | None) -> Arrays:
    """NumPy takes an empty list for floats."""
    return {name: np.zeros(0, np.int64) if np.shape(x) == (0,) else x for name, x in arrays(**given).items()}  # type: ignore[arg-type]


def farthest(points: ArrayLike, picks: int | Sequence[int], *, counts: ArrayLike | None = None) -> Array:
    """Farthest-point sampling. Each sample starts at its first finite point, and equal distances go to the lower row.

    Args:
        points: (x, y, z), [n, 3].
        picks: How many to pick from each sample: one number, or one for each.
        counts: Each sample's rows, [samples]. By default there is one sample.

    Returns:
        Rows in the order of picking, int64 [sum of picks]. No position is picked twice, and once a sample has run out
        of positions its picks are -1.

    >>> import oddconv
    >>> oddconv.points.farthest([[0, 0, 0], [1, 0, 0], [9, 0, 0], [9, 0, 0]], 4).tolist()
    [0, 2, 1, -1]
    """
    return _farthest(real_floats(points=points) | _counts(counts=counts), {"picks": integers("picks", picks)})


def nearest(
    points: ArrayLike,
    queries: ArrayLike,
    k: int,
    *,
    counts: ArrayLike | None = None,
    query_counts: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Each query's k nearest points of its own sample, by rising distance. Of equal ones, the lower row comes first.

    Args:
        points: (x, y, z), [n, 3].
        queries: (x, y, z), [m, 3].
        k: How many neighbours.
        counts: Each sample's points, [samples]. By default there is one sample.
        query_counts: Each sample's queries, [samples].

    Returns:
        Rows, int64 [m, k], and their squared distances [m, k]. Spare places hold -1 and infinity.

    >>> import oddconv
    >>> rows, distances = oddconv.points.nearest([[0, 0, 0], [3, 0, 0]], [[2, 0, 0]], 3)
    >>> rows.tolist(), distances.tolist()
    ([[1, 0, -1]], [[1.0, 4.0, inf]])
    """
    operands = real_floats(points=points, queries=queries) | _counts(counts=counts, query_counts=query_counts)
    return _nearest(operands, {"k": whole_number("k", k)})


def within(
    points: ArrayLike,
    queries: ArrayLike,
    radius: float,
    k: int,
    *,
    counts: ArrayLike | None = None,
    query_counts: ArrayLike | None = None,
) -> Array:
    """PointNet++'s ball query: the first k points of its own sample that are nearer to each query than `radius`.

    They are the lowest rows, not the nearest. The other arguments are those of `nearest`.

    Returns:
        Rising rows, int64 [m, k]. Spare places hold -1.

    >>> import oddconv
    >>> oddconv.points.within([[0, 0, 0], [5, 0, 0], [1, 0, 0]], [[1, 0, 0]], 2.0, 3).tolist()
    [[0, 2, -1]]
    """
    operands = real_floats(points=points, queries=queries) | _counts(counts=counts, query_counts=query_counts)
    return _within(operands, {"radius": float(radius), "k": whole_number("k", k), "hollow": 0.0})


def gather(features: ArrayLike, rows: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """The features of listed rows, or their weighted sum. A row of -1 gives zeros, whatever its weight.

    Args:
        features: [n, C].
        rows: int32 or int64 [m, k].
        weights: [m, k].

    Returns:
        [m, k, C], or [m, C] with weights.

    >>> import oddconv
    >>> oddconv.points.gather([[1.0], [5.0]], [[1, 0, -1]], [[0.5, 2.0, 9.0]]).tolist()
    [[4.5]]
    """
    return _gather(arrays(features=features, rows=rows, weights=weights), {})


def gather_grad(
    grad: ArrayLike,
    features: ArrayLike,
    rows: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    wrt: str | Iterable[str] | None = None,
) -> GatherGrads:
    """The gradients of `gather`'s features [n, C] and weights [m, k], given `grad`, that of its result.

    `wrt` names the inputs whose gradients are wanted, by default all; the others are None.

    >>> import oddconv
    >>> oddconv.points.gather_grad([[1.0]], [[1.0], [5.0]], [[1, 1, -1]], [[0.5, 2.0, 9.0]]).features.tolist()
    [[0.0], [2.5]]
    """
    return GatherGrads(**_gather.backward(grad, arrays(features=features, rows=rows, weights=weights), {}, wrt))
