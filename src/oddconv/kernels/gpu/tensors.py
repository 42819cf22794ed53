"""Dtypes and memory order, as both families of kernels need them."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.dispatch.binding import Call, Operands
from oddconv.dispatch.frame import Layout
from oddconv.kernels.gpu.frames import empty_image
from oddconv.ops.epilogue import finish
from oddconv.ops.operator import Problem


def stored_dtype(p: Problem) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, p.dtype)
    return dtype


def summed_dtype(p: Problem) -> torch.dtype:
    return torch.float64 if p.dtype == "float64" else torch.float32


def finished(sums: Tensor, relu: bool, eps: float, epilogue: Mapping[str, Tensor | None]) -> Tensor:
    """A fallback's epilogue, in the precision of its sums."""
    out: Tensor = finish(sums, relu, eps, **{name: x.to(sums.dtype) for name, x in epilogue.items() if x is not None})
    return out


def dense_image(image: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """[N, C, *size] without gaps in the given memory order, copied only if it must be."""
    in_order = (image.movedim(1, -1) if channels_last else image).is_contiguous()
    if in_order and dtype in (None, image.dtype):
        return image
    return empty_image(image.shape, dtype or image.dtype, image.device, channels_last).copy_(image)


def dense_strides(shape: Shape, channels_last: bool = False) -> Shape:
    order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def allocator(call: Call, shape: Shape, dtype: torch.dtype, channels_last: bool = False) -> Callable[[], Tensor]:
    """A function that allocates an uninitialised, dense tensor of this shape on the call's device."""
    strides = dense_strides(shape, channels_last)
    place = call.frame.target.device
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=place)


def _is_dense(layout: Layout, channels_last: bool) -> bool:
    axes = zip(layout.shape, layout.strides, dense_strides(layout.shape, channels_last), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in axes)


def reader(call: Call, name: str, channels_last: bool = False, dtype: str | None = None) -> Callable[[Operands], Any]:
    """A function from the operands to the one called `name`: dense, copied if need be, or None if it is absent.

    The operand's shape must have no row count.
    """
    layout = call.layouts.get(name)
    if layout is None:
        return lambda operands: None
    if _is_dense(layout, channels_last) and dtype in (None, layout.dtype):
        return itemgetter(name)
    empty = allocator(call, layout.shape, getattr(torch, dtype or layout.dtype), channels_last)
    return lambda operands: empty().copy_(operands[name])
