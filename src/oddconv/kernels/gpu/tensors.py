"""Dtypes and memory order, as both families of kernels need them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.dispatch.kernel import Problem


class Norm(NamedTuple):
    """A batch norm in inference, which a sparse convolution applies between its bias and its residual."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def contiguous(operand: Tensor | None) -> Tensor | None:
    return None if operand is None else operand.contiguous()


def stored_dtype(p: Problem) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, p.dtype)
    return dtype


def summed_dtype(p: Problem) -> torch.dtype:
    return torch.float64 if p.dtype == "float64" else torch.float32


def empty_image(shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    """An uninitialised [N, C, *size] tensor in either memory order."""
    order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)


def dense_image(image: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """[N, C, *size] without gaps in the given memory order, copied only if it must be."""
    in_order = (image.movedim(1, -1) if channels_last else image).is_contiguous()
    if in_order and dtype in (None, image.dtype):
        return image
    return empty_image(image.shape, dtype or image.dtype, image.device, channels_last).copy_(image)
