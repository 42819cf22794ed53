"""From a list of samples to one batch, whose coordinates start with the sample's index."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.utils.quantization import Values, as_tensor

Device: TypeAlias = torch.device | str | None
Batch: TypeAlias = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Any]

_log = logging.getLogger("oddconv.minkowski")


def batched_coordinates(coords: Sequence[Values], dtype: torch.dtype = torch.int32, device: Device = None) -> Tensor:
    """Join each sample's positions [points, D] into coordinates [n, 1 + D] that start with the sample's index.

    On the CPU by default. int32 floors the positions, and float32 keeps their fractions. Duplicates stay.

    >>> batched_coordinates([torch.tensor([[1, 2, 3]]), torch.tensor([[4, 5, 6]])]).tolist()
    [[0, 1, 2, 3], [1, 4, 5, 6]]
    """
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype must be torch.int32 or torch.float32, got {dtype}")
    if not isinstance(coords, Sequence):
        raise TypeError(f"coords must be a list with an array for each sample, got {type(coords).__name__}")
    samples = [as_tensor("coords", sample).to(device or "cpu") for sample in coords]
    if len({sample.shape[1:] for sample in samples}) != 1 or samples[0].dim() != 2:
        raise ValueError(
            f"coords must be arrays [points, axes] with equal axes, got {[tuple(x.shape) for x in samples]}"
        )
    positions = [lookups.whole("coords", sample) if dtype == torch.int32 else sample.float() for sample in samples]
    return torch.cat([torch.constant_pad_nd(sample, (1, 0), index) for index, sample in enumerate(positions)])


def sparse_collate(
    coords: Sequence[Values],
    feats: Sequence[Values],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Device = None,
) -> Batch:
    """Join samples into a batch: coordinates [n, 1 + D], features [n, C] and, if they are given, labels.

    The coordinates are `batched_coordinates` on the first sample's device. Labels that are not arrays come as a list.

    >>> coordinates, features = sparse_collate([torch.zeros(2, 3)] * 2, [torch.ones(2, 4)] * 2)
    >>> coordinates[:, 0].tolist(), features.shape
    ([0, 0, 1, 1], torch.Size([4, 4]))
    """
    if device is None and len(coords) and isinstance(coords[0], Tensor):
        device = coords[0].device
    batched = batched_coordinates(coords, dtype, device)
    if (rows := [len(sample) for sample in feats]) != (points := [len(sample) for sample in coords]):
        raise ValueError(f"the samples have {points} coordinates, but {rows} rows of features")
    features = torch.cat([as_tensor("feats", sample) for sample in feats])
    if labels is None:
        return batched, features
    if len(labels) != len(coords):
        raise ValueError(f"there are {len(coords)} samples, but labels for {len(labels)}")
    if not isinstance(labels[0], Tensor | np.ndarray):
        return batched, features, list(labels)
    return batched, features, torch.cat([as_tensor("labels", sample) for sample in labels])


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> Batch:
    """`sparse_collate` for a list of (coords, feats) or (coords, feats, labels), as a `DataLoader` gives it."""
    if {len(sample) for sample in data} not in ({2}, {3}):
        raise ValueError("data must be a list of (coords, feats) or of (coords, feats, labels)")
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """A `collate_fn`. With a positive `limit_numpoints`, it drops the samples from the first that would pass it."""

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Device = None) -> None:
        self.limit_numpoints = limit_numpoints
        self.dtype = dtype
        self.device = device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> Batch:
        totals = itertools.accumulate(len(sample[0]) for sample in list_data)
        kept = sum(self.limit_numpoints <= 0 or total <= self.limit_numpoints for total in totals)
        if list_data and not kept:
            raise ValueError(
                f"the first sample has {len(list_data[0][0])} points, but the limit is {self.limit_numpoints}"
            )
        if kept < len(list_data):
            _log.warning("only %d of %d samples fit the limit of %d points", kept, len(list_data), self.limit_numpoints)
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)
