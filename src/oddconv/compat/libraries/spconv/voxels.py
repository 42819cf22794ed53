"""The voxel generators of `spconv.utils`. OpenPCDet prefers spconv 1's names, so those must stay absent."""

from collections.abc import Sequence

import numpy as np
import torch

from oddconv.compat.libraries.cumm import tensorview
from oddconv.torch.sparse.utils import PointToVoxel

__all__ = ["Point2VoxelCPU1d", "Point2VoxelCPU2d", "Point2VoxelCPU3d", "Point2VoxelCPU4d"]


class _Point2Voxel:
    """`PointToVoxel` for `cumm.tensorview` tensors."""

    ndim: int

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self.ndim:
            raise ValueError(f"vsize_xyz must have {self.ndim} sizes, got {vsize_xyz}")
        caps = max_num_voxels, max_num_points_per_voxel
        self._generator = PointToVoxel(vsize_xyz, coors_range_xyz, num_point_features, *caps)
        self.grid_size = self._generator.grid_size

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        return self._generate(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._generate(points, empty_mean=True)

    def _generate(self, points: tensorview.Tensor, empty_mean: bool) -> tuple[tensorview.Tensor, ...]:
        if not hasattr(points, "numpy_view"):
            raise TypeError(f"points must come from cumm.tensorview.from_numpy, got {type(points).__name__}")
        tensor = torch.from_numpy(np.require(points.numpy_view(), requirements=("C", "W")))
        return tuple(tensorview.Tensor(result.numpy()) for result in self._generator(tensor, empty_mean=empty_mean))


class Point2VoxelCPU1d(_Point2Voxel):
    ndim = 1


class Point2VoxelCPU2d(_Point2Voxel):
    ndim = 2


class Point2VoxelCPU3d(_Point2Voxel):
    ndim = 3


class Point2VoxelCPU4d(_Point2Voxel):
    ndim = 4
