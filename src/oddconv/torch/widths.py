"""Arithmetic on tensors outside the kernels that keeps its digits: the dtypes to compute in, and long sums."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.torch.engine import private
from oddconv.torch.engine.bridge import Tensors

_RUN = 256  # rows that are added one after another. A longer run loses the low digits of its later rows.
_DEALT = 64  # consecutive rows that go to the same part, which is quicker than dealing them out singly


def widest_dtype(x: Tensor) -> torch.dtype:
    """float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if x.is_mps else torch.float64


def widest(x: Tensor) -> Tensor:
    return x.to(widest_dtype(x))


def computing_dtype(*tensors: Tensor) -> torch.dtype:
    """A float of at least 32 bits that holds the values of all these. Integers count as float64."""
    dtypes = [x.dtype if x.is_floating_point() else widest_dtype(x) for x in tensors]
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def check_real(**operands: Tensor) -> None:
    for name, x in operands.items():
        if not isinstance(x, Tensor) or x.is_complex() or x.dtype == torch.bool:
            raise TypeError(f"{name} must be a tensor of real numbers, got {getattr(x, 'dtype', type(x).__name__)}")


def in_one_dtype(**operands: Tensor) -> list[Tensor]:
    """Detached, and in one dtype that holds them all. It is at least float32: areas and squares outgrow float16."""
    check_real(**operands)
    dtype = computing_dtype(*operands.values())
    return [x.detach().to(dtype) for x in operands.values()]


def real_floats(**operands: Tensor) -> Tensors:
    """`in_one_dtype`, as an op's operands."""
    return dict(zip(operands, in_one_dtype(**operands), strict=True))


def widened(x: Tensor) -> Tensor:
    """A half type as float32. Any other tensor is returned as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """[count, C]: the sums of `values` [n, C] by each row's group. Large groups are summed in parts."""
    parts = 1 if is_compiling() or private.tracing() else values.shape[0] // (max(count, 1) * _RUN)
    if parts <= 1:
        return values.new_zeros(count, values.shape[1]).scatter_add(0, groups[:, None].expand_as(values), values)
    firsts = torch.arange(len(groups) // _DEALT + 1, device=groups.device) % parts * count
    places = firsts[:, None].expand(-1, _DEALT).flatten()[: len(groups)] + groups
    sums = values.new_zeros(parts * count, values.shape[1]).scatter_add(0, places[:, None].expand_as(values), values)
    return sums.view(parts, count, values.shape[1]).sum(0)
