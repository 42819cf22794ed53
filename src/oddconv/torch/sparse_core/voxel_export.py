"""The voxelisers as `oddconv` ONNX nodes, for any number of points."""

from typing import Any

import torch
from torch import Tensor

from oddconv.base.checks import AttributeValues
from oddconv.models import schema
from oddconv.torch.export import node, several
from oddconv.torch.sparse_core.export import any_rows, count_of


def _listed(grid: AttributeValues) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in grid.items()}


def voxelize(points: Tensor, grid: AttributeValues, axes: int, max_voxels: int, max_points: int) -> list[Tensor]:
    """The voxels, their cells and counts, and each point's voxel. `grid` has the node's first three attributes."""
    count = count_of(points)
    outputs = [
        (points.dtype, (count, max_points, points.shape[1])),
        (torch.int32, (count, axes)),
        (torch.int32, (count,)),
        (torch.int64, points.shape[:1]),
    ]
    caps = {"max_voxels": max_voxels, "max_points": max_points}
    *by_voxel, voxel_of_point = several(schema.VOXELIZE, any_rows(points), outputs, **_listed(grid), **caps)
    return [*any_rows(*by_voxel), voxel_of_point]


def dynamic_voxelize(points: Tensor, grid: AttributeValues, axes: int) -> Tensor:
    """Each point's cell."""
    return node(schema.DYNAMIC_VOXELIZE, any_rows(points), torch.int32, (points.shape[0], axes), **_listed(grid))


def dynamic_scatter(coords: Tensor, features: Tensor, mode: str) -> list[Tensor]:
    """The voxels' cells and features, each point's voxel, and the voxels' counts."""
    count = count_of(coords)
    outputs = [
        (coords.dtype, (count, coords.shape[1])),
        (features.dtype, (count, features.shape[1])),
        (torch.int32, coords.shape[:1]),
        (torch.int32, (count,)),
    ]
    cells, y, voxel_of_point, counts = several(schema.DYNAMIC_SCATTER, any_rows(coords, features), outputs, mode=mode)
    cells, y, counts = any_rows(cells, y, counts)
    return [cells, y, voxel_of_point, counts]
