"""From points to distinct voxels. The points have no batch column here."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from oddconv.base.checks import Array
from oddconv.ops.bounds import Bounds, row_major_steps
from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.regions import PerAxis

Values: TypeAlias = Array | Tensor

_FNV_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)


def as_tensor(name: str, values: Values) -> Tensor:
    """An array of any strides or byte order, even a read-only one."""
    if isinstance(values, np.ndarray):
        return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(values).__name__}")
    return values


def fnv_hash_vec(arr: Array) -> Array:
    """The 64-bit FNV-1 hash of each row, taking its whole numbers in the place of bytes."""
    hashes = np.full(len(arr), _FNV_BASIS)
    for column in _whole_rows(arr).T:
        hashes = hashes * _FNV_PRIME ^ column.astype(np.uint64)
    return hashes


def ravel_hash_vec(arr: Array) -> Array:
    """Each row's row-major place in the box that bounds them all."""
    if not len(arr):
        return np.zeros(0, np.uint64)
    cells = _whole_rows(arr - arr.min(0))
    return np.asarray(cells @ np.array(row_major_steps(Bounds.of(cells).extent())), np.uint64)


def _whole_rows(arr: Array) -> Array:
    if arr.ndim != 2:
        raise ValueError(f"arr must have a row for each point, got shape {arr.shape}")
    return arr.astype(np.int64)


def _distinct(voxels: Tensor) -> tuple[Tensor, Tensor]:
    """Four columns at a time, each time within the groups that the earlier ones made, which stand for the batch."""
    if voxels.dim() != 2 or voxels.shape[1] == 0:
        raise ValueError(f"coordinates must have a row of numbers for each point, got shape {tuple(voxels.shape)}")
    groups = voxels.new_zeros(len(voxels))
    for columns in voxels.split(4, 1):
        _, first, groups = lookups.distinct(torch.cat([groups.int()[:, None], columns], 1))
    return first, groups


def unique_coordinate_map(coordinates: Tensor, tensor_stride: PerAxis = 1) -> tuple[Tensor, Tensor]:
    """The first row of each distinct site, and the site of each row. Neither depends on `tensor_stride`."""
    return _distinct(lookups.whole("coordinates", as_tensor("coordinates", coordinates)))


def _scaled(coordinates: Values, size: float | Values | None) -> Values:
    """The division is the input's own library's, so that a point on a voxel's border falls as in the original."""
    if size is None:
        return coordinates
    sides = np.asarray(size.tolist() if isinstance(size, Tensor) else size)
    if sides.shape not in ((), coordinates.shape[1:]) or sides.dtype.kind not in "iuf" or not (sides > 0).all():
        raise ValueError(f"quantization_size must be one positive number or one for each axis, got {size!r}")
    if sides.ndim == 0 and sides == 1:
        return coordinates
    points = as_tensor("coordinates", coordinates)
    if points.dtype in (torch.float16, torch.bfloat16):
        return _exactly(points, sides)
    if sides.ndim == 0:
        scaled = coordinates / (sides.item() if isinstance(size, Tensor) else size)
    elif isinstance(coordinates, Tensor):
        scaled = coordinates / torch.tensor(sides, dtype=torch.float32, device=coordinates.device)
    else:
        scaled = coordinates / sides
    if points.dtype == torch.float32 or (points.dtype == torch.float64 and sides.ndim == 0):
        return scaled
    return lookups.near_or_exact(as_tensor("coordinates", scaled), _exactly(points, sides))


def _exactly(points: Tensor, sides: Array) -> Tensor:
    return points.double() / torch.tensor(sides, dtype=torch.float64, device=points.device)


def _agreed(labels: Tensor, first: Tensor, inverse: Tensor, ignore_label: int) -> Tensor:
    """Each voxel's label, or `ignore_label` where its points disagree."""
    if labels.shape[:1] != inverse.shape or labels.numel() != len(inverse):
        raise ValueError(
            f"labels must be one number for each of {len(inverse)} points, got shape {tuple(labels.shape)}"
        )
    labels = lookups.whole("labels", labels.reshape(-1)).to(first.device)
    kept = labels[first].long()
    return kept.index_fill_(0, inverse[labels != kept[inverse]], ignore_label)


def _in_kind(coords: Values, results: Sequence[Tensor]) -> list[Values]:
    """Tensors of int64 for a tensor, and arrays of int32 for an array."""
    return [x.int().numpy(force=True) if isinstance(coords, np.ndarray) else x for x in results]


def quantize(coords: Values) -> list[Values]:
    """For whole `coords` [n, axes]: the first row of each distinct one, and each row's place among those."""
    return _in_kind(coords, unique_coordinate_map(as_tensor("coords", coords)))


def quantize_label(coords: Values, labels: Values, ignore_label: int) -> list[Values]:
    """The same, and then the label of each distinct row, or `ignore_label` where `labels` [n] disagree."""
    first, inverse = unique_coordinate_map(as_tensor("coords", coords))
    return _in_kind(coords, [first, inverse, _agreed(as_tensor("labels", labels), first, inverse, ignore_label)])


# The backend's names for them
quantize_np = quantize_th = quantize
quantize_label_np = quantize_label_th = quantize_label


def sparse_quantize(
    coordinates: Values,
    features: Values | None = None,
    labels: Values | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: float | Values | None = None,
    device: torch.device | str = "cpu",
) -> Values | tuple[Values, ...]:
    """Floor `coordinates / quantization_size`, and keep the first point of each voxel.

    Returns the voxels and, as far as they are given or asked for, their features, their labels, each one's point and
    each point's voxel. As in the original, voxels and maps are tensors, unless there are `labels`: then they are of the
    kind that `coordinates` are, and come whatever `return_maps_only` says.

    >>> points = torch.tensor([[0.1, 0.1, 0.1], [0.2, 0.2, 0.2], [1.2, 0.0, 0.0]])  # [n, D], with no batch column
    >>> sparse_quantize(points, quantization_size=0.5).tolist()
    [[0, 0, 0], [2, 0, 0]]
    """
    count = len(as_tensor("coordinates", coordinates))
    for name, values in (("features", features), ("labels", labels)):
        if values is not None and len(values) != count:
            raise ValueError(f"{name} has {len(values)} rows, but there are {count} points")
    if return_inverse and not return_index:
        raise ValueError("return_inverse needs return_index too")
    voxels = lookups.whole("coordinates", as_tensor("coordinates", _scaled(coordinates, quantization_size))).to(device)
    first, inverse = _distinct(voxels)
    if return_maps_only and labels is None:
        return (first, inverse) if return_inverse else first
    made = [voxels[first]]
    if labels is not None:
        made.append(_agreed(as_tensor("labels", labels), first, inverse, ignore_label))
    made += [first] * return_index + [inverse] * return_inverse
    results: list[Values] = [*made] if labels is None else _in_kind(coordinates, made)
    if features is not None:
        results.insert(
            1, features[first.to(features.device) if isinstance(features, Tensor) else first.numpy(force=True)]
        )
    return results[0] if len(results) == 1 else tuple(results)
