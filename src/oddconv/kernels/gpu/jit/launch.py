"""Declaring and launching a kernel, and the settings that all launches share."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

Tile: TypeAlias = tl.tensor  # a pointer, a scalar or a block of either
Tiles: TypeAlias = tl.tuple
Size: TypeAlias = tl.int32
Long: TypeAlias = tl.int64


def kernel(*unaligned: str) -> Callable[[Callable[..., None]], Any]:
    """Compile for any value of the `Size` and `Long` parameters, and any alignment of the pointers named."""

    def declare(function: Callable[..., None]) -> Any:
        sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is Size or kind is Long]
        return triton.jit(function, do_not_specialize=[*sizes, *unaligned])

    return declare


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function that kernels call."""
    declared: Callable[..., Any] = triton.jit(function)
    return declared


def launch(function: Any, programs: int, *args: Any, warps: int = 4, stages: int = 1) -> None:
    if programs:
        function.run(*args, grid=(programs,), warmup=False, num_warps=warps, num_stages=stages)


def precision(dtype: torch.dtype) -> str:
    """The `input_precision` of a product, as PyTorch's setting for matrix products has it."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def tile(count: int, smallest: int, largest: int) -> int:
    """The power of two that covers `count`, within limits."""
    return min(max(1 << (count - 1).bit_length(), smallest), largest)


@device_function
def split(index: Tile, count: Tile) -> tuple[Tile, Tile]:
    """Peel the fastest axis, of length `count`, off a flat index: (its index, the rest)."""
    return index % count, index // count


@device_function
def relu(values: Tile) -> Tile:
    """`tl.maximum` would turn a NaN into zero."""
    return tl.where(values < 0, 0.0, values)
