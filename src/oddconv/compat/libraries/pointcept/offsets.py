"""Pointcept's layout: the samples' rows lie one after another, and an offset lists where each sample ends."""

import torch
from torch import Tensor

from oddconv.compat.buffers import check_axes, check_integers

__all__ = ["batch2offset", "offset2batch"]


def counts_of(name: str, offset: Tensor, rows: int | None = None) -> list[int]:
    """The size of each sample. `rows` is where the last one must end."""
    check_integers(**{name: offset})
    check_axes(name, offset, "B")
    ends: list[int] = offset.tolist()
    counts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    if min(counts, default=0) < 0:
        raise ValueError(f"{name} must not be negative or fall, got {ends}")
    if rows is not None and sum(counts) != rows:
        raise ValueError(f"{name} must end at the {rows} rows of its points, got {ends}")
    return counts


def offset2batch(offset: Tensor) -> Tensor:
    """Each row's sample, int64 [n]."""
    counts = torch.tensor(counts_of("offset", offset), dtype=torch.int64, device=offset.device)
    return torch.repeat_interleave(counts)


def batch2offset(batch: Tensor) -> Tensor:
    """The offset, int32 [samples], of rows that belong to the samples `batch` [n]."""
    return batch.bincount().cumsum(0).int()
