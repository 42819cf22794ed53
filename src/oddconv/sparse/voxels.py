"""From a point cloud to a sparse tensor."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, integers
from oddconv.dispatch.caller import Caller
from oddconv.ops.sites import Sites
from oddconv.ops.tensor import check_sole_input
from oddconv.ops.voxels import VOXELS, cell_positions
from oddconv.sparse.tensor import CooTensor, SparseTensor, grad_rows, real

_assign = Caller[tuple[Array, ...]](VOXELS)


class Voxels(NamedTuple):
    tensor: CooTensor  # shape (1, D, H, W, columns), sites (0, z, y, x) in sorted order
    voxel_of_point: Array  # [points]: a row of the tensor, or -1 for a point that was dropped
    counts: Array  # [voxels]: the number of points in each mean
    origin: Array  # (x, y, z) of the grid's lowest corner, in float64


def _finite(name: str, value: ArrayLike, counts: tuple[int, ...], meaning: str) -> Array:
    try:
        numbers = np.array(value, np.float64).ravel()
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if len(numbers) not in counts or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be {meaning}, all finite, got {value!r}")
    return numbers


def _bounded(size: Array, bounds: ArrayLike) -> tuple[Array, Array, Array]:
    """The origin, the grid and the end of a given range. A last voxel may be cut short."""
    low, high = _finite("bounds", bounds, (6,), "(x0, y0, z0, x1, y1, z1)").reshape(2, 3)
    if (low >= high).any():
        raise ValueError(f"bounds must list the lowest corner (x, y, z) and then the highest, got {bounds!r}")
    ratio = (high - low) / size
    whole = np.isclose(ratio, ratio.round(), rtol=1e-6, atol=0)  # as 70.4 / 0.05 is, in either precision
    return low, np.where(whole, ratio.round(), np.ceil(ratio)), high


def _fitted(size: Array, positions: Array) -> tuple[Array, Array, Array]:
    """The origin, the grid and an empty end, for the smallest range that holds the finite points."""
    axes = positions.T
    usable = np.isfinite(axes).all(0)
    finite = axes if usable.all() else axes.compress(usable, axis=1)
    low, high = (finite.min(1), finite.max(1)) if finite.size else np.zeros((2, 3), axes.dtype)
    return low.astype(np.float64), cell_positions(high[None], low, size)[:, 0].astype(np.float64) + 1, np.empty(0)


def voxelize(
    points: ArrayLike,
    voxel_size: ArrayLike,
    *,
    bounds: ArrayLike | None = None,
    max_voxels: int | None = None,
    max_points: int | None = None,
) -> Voxels:
    """Average all the columns of `points` [n, 3 or more], which begin with x, y, z, within each voxel.

    `voxel_size` is one number or (x, y, z). `bounds` is (x0, y0, z0, x1, y1, z1), the upper ends excluded; by
    default the grid just holds the points. A point is dropped if it is outside or not finite, or if
    `max_voxels` other voxels appeared before its own. The arithmetic is in the precision of the points.

    With `max_points`, a voxel averages only its first so many, as SECOND does with 5. Later ones still belong to it.

    Returns:
        `tensor`, of shape (1, D, H, W, columns) with sites (0, z, y, x) in sorted order; `voxel_of_point` [n], each
            point's row in it or -1; `counts` [voxels]; and the grid's `origin` (x, y, z).

    >>> from oddconv import sparse
    >>> voxels = sparse.voxelize([[0.0, 0, 0], [0.5, 0, 0], [2.0, 0, 0]], voxel_size=1.0)
    >>> voxels.tensor.values[:, 0].tolist(), voxels.voxel_of_point.tolist()
    ([0.25, 2.0], [0, 0, 1])
    """
    return _voxelize(points, voxel_size, bounds, max_voxels, max_points)[0]


def _voxelize(
    points: ArrayLike, voxel_size: ArrayLike, bounds: ArrayLike | None, max_voxels: int | None, max_points: int | None
) -> tuple[Voxels, Array]:
    """The voxels, and for each point the row whose mean it enters, or -1."""
    points = real("points", points)
    if points.ndim != 2 or points.shape[1] < 3:
        raise ValueError(f"points must be rows that begin with x, y, z, got shape {points.shape}")
    size = _finite("voxel_size", voxel_size, (1, 3), "one number or (x, y, z)") * np.ones(3)
    if (size < np.finfo(np.float32).tiny).any():
        raise ValueError(f"voxel_size must be positive, got {voxel_size!r}")
    for name, cap, least in (("max_voxels", max_voxels, 0), ("max_points", max_points, 1)):
        if cap is not None and (np.ndim(cap) or integers(name, cap)[0] < least):
            raise ValueError(f"{name} must be None or one integer, {least} or more, got {cap!r}")
    positions = np.asfortranarray(points[:, :3], np.float32 if points.dtype in ("float16", "float32") else np.float64)
    origin, extent, end = _fitted(size, positions) if bounds is None else _bounded(size, bounds)
    if not np.log2(extent).sum() < 62:
        raise ValueError(
            f"voxel_size {voxel_size!r} makes a grid of {' x '.join(f'{n:.3g}' for n in extent)} cells, too large "
            "for 64-bit keys; use larger voxels, or bounds that leave out far points"
        )
    grid = tuple(map(int, extent))
    cells, counts, voxel_of_point, place = _assign(
        {"positions": positions},
        {
            "origin": tuple(origin.tolist()),
            "voxel_size": tuple(size.tolist()),
            "grid": grid,
            "end": tuple(end.tolist()),
            "max_voxels": None if max_voxels is None else int(max_voxels),
            "sort": True,
            "places": max_points is not None,
        },
    )
    mean_of_point = voxel_of_point
    if max_points is not None:
        most = min(int(max_points), len(points))
        mean_of_point = np.where(place < most, voxel_of_point, -1)
        counts = np.minimum(counts, most)
    indices = np.zeros((4, len(cells)), np.int32 if max(grid) < 2**31 else np.int64)
    indices[1:] = cells.T
    means = np.empty((len(cells), points.shape[1]), points.dtype if points.dtype.kind == "f" else np.float64)
    bins = mean_of_point + 1
    for column, mean in zip(points.T, means.T, strict=True):
        np.divide(np.bincount(bins, column, len(means) + 1)[1:], counts, out=mean)
    tensor = CooTensor(Sites(indices.T, (1, *grid[::-1])), means)
    return Voxels(tensor, voxel_of_point, counts, origin), mean_of_point


def voxelize_grad(
    grad: SparseTensor | ArrayLike,
    points: ArrayLike,
    voxel_size: ArrayLike,
    *,
    bounds: ArrayLike | None = None,
    max_voxels: int | None = None,
    max_points: int | None = None,
    wrt: str | Iterable[str] | None = None,
) -> Array:
    """The gradient of `voxelize`'s points, [n, columns]. The points of a mean get equal shares of its gradient.

    `grad` is the gradient of the tensor: a sparse tensor, or an array [voxels, columns].

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> points = [[0.0, 0, 0], [0.5, 0, 0], [2.0, 0, 0]]
    >>> sparse.voxelize_grad(np.ones((2, 3)), points, voxel_size=1.0)[:, 0].tolist()
    [0.5, 0.5, 1.0]
    """
    check_sole_input(wrt, "points")
    (tensor, _, counts, _), mean_of_point = _voxelize(points, voxel_size, bounds, max_voxels, max_points)
    shares = np.zeros((tensor.nnz + 1, tensor.shape[-1]), tensor.dtype)  # the last row is for the other points
    shares[:-1] = grad_rows(grad, tensor._sites, tensor.shape[-1:]) / counts[:, None]
    return shares.take(mean_of_point, axis=0)
