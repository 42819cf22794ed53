"""Voxel generation, as in `spconv.pytorch.utils`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from oddconv.base.checks import AttributeValues, per_axis
from oddconv.base.memory import check_fits
from oddconv.ops.voxels import VOXELS
from oddconv.torch import export
from oddconv.torch.engine import bridge
from oddconv.torch.sparse_core import voxel_export
from oddconv.torch.widths import widened

_assign = bridge.TensorCaller[tuple[Tensor, ...]](VOXELS)


class PointToVoxel:
    """Groups points [n, num_point_features], whose first columns are (x, y, z), into the cells of a grid.

    Voxels come in order of first appearance and keep their first points. Past `max_num_voxels` no voxel is
    added, but the existing ones still fill. As in spconv, `vsize`, `coors_range` and `grid_size` run (z, y, x).

    Args:
        vsize_xyz: A voxel's size on each axis.
        coors_range_xyz: The minima, then the maxima. Points outside are dropped.
        num_point_features: The columns of a point, its position included.
        max_num_voxels: The most voxels, V.
        max_num_points_per_voxel: The most points that a voxel keeps, P.
        device: Where the points will be.

    >>> to_voxels = PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 4, max_num_voxels=10, max_num_points_per_voxel=5)
    >>> voxels, indices, counts = to_voxels(torch.tensor([[2.5, 1.5, 0.5, 0.0], [2.1, 1.1, 0.1, 1.0]]))
    >>> voxels.shape, indices.tolist(), counts.tolist()
    (torch.Size([1, 5, 4]), [[0, 1, 2]], [2])
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        size = np.array([float(value) for value in vsize_xyz], np.float32)
        bounds = np.array([float(value) for value in coors_range_xyz], np.float32)
        self.ndim = len(size)
        self.device = torch.device(device)
        if not 1 <= self.ndim <= 4 or not (np.isfinite(size) & (size > 0)).all():
            raise ValueError(f"vsize_xyz must be 1 to 4 positive sizes, got {vsize_xyz}")
        if len(bounds) != 2 * self.ndim or not np.isfinite(bounds).all():
            raise ValueError(f"coors_range_xyz must be {self.ndim} minima, then as many maxima, got {coors_range_xyz}")
        low, high = bounds.reshape(2, -1)[:, ::-1]
        self.vsize: list[float] = size[::-1].tolist()
        self.coors_range: list[float] = [*low.tolist(), *high.tolist()]
        self.grid_size = [math.floor(cells + 0.5) for cells in ((high - low) / size[::-1]).tolist()]
        if min(self.grid_size) < 1 or max(self.grid_size) >= 2**31 or math.prod(self.grid_size) >= 2**62:
            raise ValueError(
                f"coors_range_xyz {coors_range_xyz} in voxels of {vsize_xyz} gives the grid {self.grid_size}, which is "
                "empty or too large for its indices"
            )
        (self.num_point_features,) = per_axis("num_point_features", num_point_features, 1, self.ndim)
        (self.max_num_voxels,) = per_axis("max_num_voxels", max_num_voxels, 1, 1)
        (self.max_num_points_per_voxel,) = per_axis("max_num_points_per_voxel", max_num_points_per_voxel, 1, 1)

    @property
    def grid_stride(self) -> list[int]:
        return [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """Padded float32 points [V, P, F], int32 indices [V, 3] as (z, y, x), and int32 counts [V]."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """The same, and each point's voxel or -1.

        The padding is zeros, or with `empty_mean` the voxel's mean. Every call has new buffers, so
        `clear_voxels` has nothing to clear.
        """
        voxels, indices, counts, voxel_of_point = self.group(pc, torch.float32)
        if empty_mean:
            filled = torch.arange(voxels.shape[1], device=voxels.device) < counts[:, None]
            voxels = torch.where(filled[..., None], voxels, voxels.sum(1, keepdim=True) / counts[:, None, None])
        return voxels, indices, counts, voxel_of_point

    def group(self, pc: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The results of `generate_voxel_with_id`, with the points in `dtype`. spconv's are always float32."""
        if not isinstance(pc, Tensor) or not pc.is_floating_point():
            raise TypeError(f"pc must be a tensor of floats, got {getattr(pc, 'dtype', type(pc).__name__)!r}")
        if pc.dim() != 2 or pc.shape[1] != self.num_point_features:
            raise ValueError(f"pc must have shape (n, {self.num_point_features}), got {tuple(pc.shape)}")
        if pc.device.type != self.device.type:
            raise ValueError(f"pc is on {pc.device} but the generator was made for {self.device}; move it there")
        points = pc.detach()
        most = self.max_num_points_per_voxel
        if export.active():
            wide = widened(points)
            voxels, cells, counts, voxel_of_point = voxel_export.voxelize(
                wide, self.grid_attributes(), self.ndim, self.max_num_voxels, most
            )
            return voxels.to(dtype), cells, counts, voxel_of_point
        attributes = {**self.grid_attributes(), "max_voxels": self.max_num_voxels, "places": True}
        cells, counts, voxel_of_point, place = _assign({"positions": widened(points[:, : self.ndim])}, attributes)
        voxels = _padded(points.to(dtype), counts, voxel_of_point, place, most)
        return voxels, cells.int(), counts.clamp(max=most).int(), voxel_of_point

    def grid_attributes(self) -> AttributeValues:
        """The grid as `ops.voxels` and the ONNX nodes take it, in the order (x, y, z)."""
        return {
            "origin": tuple(self.coors_range[: self.ndim][::-1]),
            "voxel_size": tuple(self.vsize[::-1]),
            "grid": tuple(self.grid_size[::-1]),
        }


def _padded(points: Tensor, counts: Tensor, voxel_of_point: Tensor, place: Tensor, most: int) -> Tensor:
    """[voxels, most, F]: each voxel's first points, and then zeros."""
    shape = (len(counts), most, points.shape[1])
    if bridge.on_host(points):
        from oddconv.kernels.cpu.voxels.padding import pad_arrays  # here, since it loads Numba

        check_fits("the voxels", shape, points.element_size())
        frame = _assign.frame({"positions": points})
        arrays = map(frame.native, (widened(points), counts, voxel_of_point, place))
        voxels: Tensor = frame.own(pad_arrays(*arrays, frame=frame, max_points=most)[0])
        return voxels.to(points.dtype)
    # What is dropped goes to one spare row, so that no further size has to reach the host.
    slots = len(counts) * most
    rows = points.new_zeros(slots + 1, points.shape[1])
    rows[torch.where((place >= 0) & (place < most), voxel_of_point * most + place, slots)] = points
    return rows[:-1].view(shape)


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """For each point its voxel's row of `seg_res_features`, or `invalid_value` if it has no voxel."""
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(seg_res_features.device)]
