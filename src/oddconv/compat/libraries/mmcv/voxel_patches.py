"""Making mmcv's voxelisers export to ONNX, and mmdetection3d's copies of them.

Their Python fills tensors of the largest size and slices those by a count, or loops over a batch size that it reads
from the data. Neither can be traced. So under the exporter each is one `oddconv` node, and otherwise it is unchanged.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from oddconv.compat.changes import Changes
from oddconv.compat.libraries.mmcv.voxels import dynamic_point_to_voxel_forward, generator_for
from oddconv.torch import export
from oddconv.torch.sparse_core import voxel_export
from oddconv.torch.widths import widened


def _voxelization(
    ctx: object,
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    """A cap of -1 asks for dynamic voxelisation."""
    if -1 in (max_points, max_voxels):
        grid = generator_for(points, voxel_size, coors_range, 3, 1, 1).grid_attributes()
        return voxel_export.dynamic_voxelize(widened(points), grid, 3)
    return generator_for(points, voxel_size, coors_range, 3, max_voxels, max_points).group(points, points.dtype)[:3]


def _dynamic_scatter(self: Any, points: Tensor, coors: Tensor) -> tuple[Tensor, ...]:
    """The whole batch at once: sorting by all four columns is sorting each cloud by the last three."""
    return tuple(dynamic_point_to_voxel_forward(points, coors, "mean" if self.average_points else "max")[:2])


def _when_exporting(ours: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def forward(*args: object, **kwargs: object) -> object:
        return (ours if export.active() else original)(*args, **kwargs)

    return forward


def patch_voxelisers(module: ModuleType, changes: Changes) -> None:
    """Patch those of the classes that this module has."""
    if function := vars(module).get("_Voxelization"):
        changes.set(function, "forward", staticmethod(_when_exporting(_voxelization, function.forward)))
    for name in ("DynamicScatter", "DynamicScatter3D"):
        if layer := vars(module).get(name):
            changes.set(layer, "forward", _when_exporting(_dynamic_scatter, layer.forward))
