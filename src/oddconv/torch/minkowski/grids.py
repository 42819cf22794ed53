"""A sparse tensor's coordinates and features as one of PyTorch's tensors, on a grid."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import Shape
from oddconv.base.memory import check_fits
from oddconv.torch.engine import bridge


def _corner(name: str, value: Tensor | int, coords: Tensor, stride: Shape) -> Tensor:
    """[1, rank]."""
    corner = torch.as_tensor(value, device=coords.device)
    if corner.is_floating_point() or corner.numel() not in (1, len(stride)):
        raise ValueError(f"{name} must be {len(stride)} integers, as an IntTensor; got {value!r}")
    corner = corner.int().reshape(1, -1).expand(1, len(stride))
    if not is_compiling() and (corner % corner.new_tensor(stride).clamp(min=1)).any():
        raise ValueError(f"{name} {corner[0].tolist()} must be a multiple of the tensor stride {list(stride)}")
    return corner


def _cells(coords: Tensor, corner: Tensor | int, stride: Shape, contract: bool) -> Tensor:
    """[n, 1 + rank], in int64."""
    positions = coords[:, 1:].long() - corner
    if contract:
        positions = positions // positions.new_tensor(stride).clamp(min=1)
    return torch.cat([coords[:, :1].long(), positions], 1)


def _extent(cells: Tensor, declared: list[int] | None) -> list[int]:
    """The batch size and the grid, which must hold every cell."""
    if declared is not None and (is_compiling() or not len(cells)):
        return declared
    if is_compiling() or not len(cells):
        raise ValueError("an empty or an exported tensor has no size of its own; give the shape of the result")
    least, most = torch.stack(cells.aminmax(dim=0)).tolist()
    if min(least) < 0:
        raise ValueError(f"the cells start at {least}, which is negative; give a min_coordinate at or below every site")
    if declared is not None and any(cell >= size for cell, size in zip(most, declared, strict=True)):
        raise ValueError(f"the cells reach {most}, which is outside a batch and grid of {declared}; enlarge the shape")
    return declared or [cell + 1 for cell in most]


def to_dense(
    coords: Tensor,
    features: Tensor,
    stride: Shape,
    shape: torch.Size | None,
    corner: Tensor | int | None,
    contract: bool,
) -> tuple[Tensor, Tensor]:
    """[B, C, *grid] and the least position. Without a `corner` the grid starts at 0, and not at that position."""
    if shape is not None and len(shape) != 2 + len(stride):
        raise ValueError(f"shape must be (batch, channels, *grid) with {len(stride)} axes in the grid, got {shape}")
    start = 0 if corner is None else _corner("min_coordinate", corner, coords, stride)
    cells = _cells(coords, start, stride, contract)
    batch, *grid = _extent(cells, None if shape is None else [shape[0], *shape[2:]])
    if bridge.on_host(features) and not is_compiling():
        check_fits("the dense tensor", (batch, features.shape[1], *grid), features.element_size())
    channels_last = features.new_zeros(batch, *grid, features.shape[1]).index_put_(cells.unbind(1), features)
    if not isinstance(start, Tensor):
        start = coords[:, 1:].amin(0, keepdim=True) if is_compiling() or len(coords) else coords.new_zeros(len(stride))
    return channels_last.movedim(-1, 1).contiguous(), start


def to_coo(
    coords: Tensor, features: Tensor, stride: Shape, least: Tensor | None, most: Tensor | None, contract: bool
) -> tuple[Tensor, Tensor]:
    """A COO tensor [B, *grid, C] whose grid starts at the least position, and that position in the grid's units."""
    if least is None and not len(coords):
        raise ValueError("an empty tensor has no size of its own; give min_coords and max_coords")
    start = _corner("min_coords", coords[:, 1:].amin(0) if least is None else least, coords, stride)
    cells = _cells(coords, start, stride, contract)
    unit = start.new_tensor(stride if contract else 1)
    declared = None
    if most is not None:
        grid = (_corner("max_coords", most, coords, stride) - start) // unit.clamp(min=1) + 1
        declared = [int(cells[:, 0].max()) + 1 if len(cells) else 0, *grid[0].tolist()]
    size = (*_extent(cells, declared), features.shape[1])
    return torch.sparse_coo_tensor(cells.T, features, size, check_invariants=False), start // unit.clamp(min=1)
