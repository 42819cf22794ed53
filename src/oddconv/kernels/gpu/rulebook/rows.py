"""Gathering and scattering rows through a table, with no size that the host must wait for."""

import torch
from torch import Tensor

from oddconv.ops.table import Rulebook


def with_zero_row(features: Tensor, dtype: torch.dtype) -> Tensor:
    """[n + 1, C]: the last row stands for every missing neighbour."""
    return torch.constant_pad_nd(features.to(dtype), (0, 0, 0, 1))


def sources(rulebook: Rulebook, rows: int) -> Tensor:
    """The table with every missing neighbour pointed at the zero row."""
    table = rulebook.array
    return torch.where((table >= 0) & (table < rows), table, rows)
