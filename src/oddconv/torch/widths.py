"""The dtypes in which tensors are added and multiplied outside the kernels, so that a result is rounded only once."""

import functools

import torch
from torch import Tensor


def widest_dtype(x: Tensor) -> torch.dtype:
    """float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if x.is_mps else torch.float64


def widest(x: Tensor) -> Tensor:
    return x.to(widest_dtype(x))


def computing_dtype(*tensors: Tensor) -> torch.dtype:
    """A float of at least 32 bits that holds the values of all these. Integers count as float64."""
    dtypes = [x.dtype if x.is_floating_point() else widest_dtype(x) for x in tensors]
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def widened(x: Tensor) -> Tensor:
    """A half type as float32. Any other tensor is returned as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
