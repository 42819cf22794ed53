"""mmcv's voxelisation and `DynamicScatter`. Its coordinates run (z, y, x)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddconv.base.checks import AttributeValues
from oddconv.ops.voxels import VOXELS
from oddconv.torch import export
from oddconv.torch.engine.bridge import TensorCaller
from oddconv.torch.sparse.utils import PointToVoxel, gather_features_by_pc_voxel_id
from oddconv.torch.sparse_core import voxel_export
from oddconv.torch.widths import computing_dtype, widened, widest

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
]

_assign = TensorCaller[tuple[Tensor, ...]](VOXELS)
_REDUCTIONS = {"max": "amax", "sum": "sum", "mean": "mean"}
_CROWD = 8192  # points in a voxel, past which a running sum in float32 drifts


def generator_for(
    points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float], axes: int, voxels: int, most: int
) -> PointToVoxel:
    if points.dim() != 2 or axes != len(voxel_size):
        raise ValueError(f"points must be (n, features) and NDim {len(voxel_size)}, got {tuple(points.shape)}, {axes}")
    return PointToVoxel(voxel_size, bounds, points.shape[1], voxels, most, points.device)


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    """Group points into at most `max_voxels` voxels of `max_points` each, in the caller's tensors.

    `deterministic=False` allows any order, so it gets the same one.
    """
    generator = generator_for(points, voxel_size.tolist(), coors_range.tolist(), NDim, max_voxels, max_points)
    made = generator.group(points, points.dtype)[:3]
    for target, values in zip((voxels, coors, num_points_per_voxel), made, strict=True):
        target[: len(values)] = values
    voxel_num.fill_(len(made[0]))


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    """Write each point's voxel into `coors`. A point outside the range gets -1 on every axis."""
    positions = points[:, :NDim]
    generator = generator_for(positions, voxel_size.tolist(), coors_range.tolist(), NDim, max(len(points), 1), 1)
    _, cells, _, voxel_of_point = generator.group(positions, points.dtype)
    coors.copy_(gather_features_by_pc_voxel_id(cells, voxel_of_point, -1))


def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """The voxels' features and coordinates in sorted order, each point's voxel or -1, and the voxels' counts."""
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"reduce_type must be one of {list(_REDUCTIONS)}, got {reduce_type!r}")
    if feats.dim() != 2 or coors.dim() != 2 or feats.shape[0] != coors.shape[0]:
        raise ValueError(f"feats and coors must have a row for each point, got {feats.shape} and {coors.shape}")
    if coors.is_floating_point():
        raise TypeError(f"coors must be integers, got {coors.dtype}; convert them with .int()")
    if reduce_type != "max" and not feats.is_floating_point():
        raise TypeError(f"feats must be floats for their {reduce_type}, got {feats.dtype}; convert them with .double()")
    if export.active():
        mode = "average" if reduce_type == "mean" else reduce_type
        cells, reduced, voxel_of_point, counts = voxel_export.dynamic_scatter(
            coors, feats.to(computing_dtype(feats)), mode
        )
        return [reduced.to(feats.dtype), cells, voxel_of_point, counts]
    axes = coors.shape[1]
    highest = coors.amax(0).tolist() if len(coors) else [0] * axes
    if max(highest) >= 2**53:
        raise ValueError(f"coors must be below 2**53, got {max(highest)}; subtract their minimum")
    attributes: AttributeValues = {
        "origin": (0.0,) * axes,
        "voxel_size": (1.0,) * axes,
        "grid": tuple(1 << max(last, 0).bit_length() for last in reversed(highest)),  # which few scans change
        "sort": True,
    }
    positions = coors.flip(1).to(torch.float32 if max(highest) < 2**24 else torch.float64)
    cells, counts, voxel_of_point, _ = _assign({"positions": positions}, attributes)
    terms = feats
    if reduce_type != "max":
        terms = widest(feats) if (counts > _CROWD).any() else widened(feats)
    rows = terms.new_zeros(len(cells) + 1, feats.shape[1])  # dropped points go to the first
    places = (voxel_of_point + 1)[:, None].expand_as(feats)
    rows.scatter_reduce_(0, places, terms, _REDUCTIONS[reduce_type], include_self=False)
    return [rows[1:].to(feats.dtype, copy=True), cells.to(coors.dtype), voxel_of_point.int(), counts.int()]


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_voxel_feats: Tensor,
    feats: Tensor,
    voxel_feats: Tensor,
    point2voxel: Tensor,
    counts: Tensor,
    reduce_type: str,
) -> None:
    """Write the points' gradient into `grad_feats`. Of points that tie for a maximum, the first gets it."""
    voxel = point2voxel.long()
    shares = widened(grad_voxel_feats) / counts[:, None] if reduce_type == "mean" else grad_voxel_feats
    grads = gather_features_by_pc_voxel_id(shares, voxel)
    if reduce_type == "max":
        point = torch.arange(len(feats), device=feats.device)[:, None]
        places = (voxel + 1)[:, None].expand_as(feats)
        candidates = torch.where(feats == gather_features_by_pc_voxel_id(voxel_feats, voxel), point, len(feats))
        first = candidates.new_full((len(counts) + 1, feats.shape[1]), len(feats))
        grads = torch.where(first.scatter_reduce_(0, places, candidates, "amin").gather(0, places) == point, grads, 0)
    grad_feats.copy_(grads)
