"""Memory order, the limits on memory kept for reuse, and the refusal of arrays that cannot fit."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from oddconv.base import cgroups
from oddconv.base.checks import Array

# The limits of each pool of freed results: the one for NumPy's arrays, and the one for PyTorch's storages.
SMALLEST_KEPT = 120 << 10  # bytes; the allocator reuses smaller blocks by itself
KEPT_BYTES = 256 << 20
KEPT_BLOCKS = 64

_OBJECT_HEADER = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times faster: in NumPy's ABI, that pointer follows the object's header."""
    return _word_at(id(array) + _OBJECT_HEADER).value


@functools.cache
def memory_limit() -> int:
    """Bytes of physical memory, or the container's limit if that is lower."""
    limits = [sys.maxsize, *cgroups.memory_limits()]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def check_fits(what: str, shape: Sequence[int], itemsize: int) -> None:
    """Refuse an array larger than this machine's memory, before anything is allocated."""
    size = math.prod(map(int, shape)) * itemsize
    if size > memory_limit():
        raise ValueError(
            f"{what} of shape {tuple(shape)} needs {size / 2**30:,.1f} GiB, but this machine has "
            f"{memory_limit() / 2**30:,.1f} GiB; use a smaller batch or grid"
        )


def channels_to_end(x: Array) -> Array:
    """View [N, C, *size] as [N, *size, C]."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_to_front(x: Array) -> Array:
    """View [N, *size, C] as [N, C, *size]."""
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def is_channels_last(x: Array) -> bool:
    """Whether channels are the innermost axis in memory. An array that is both counts as NCHW."""
    if x.ndim < 3 or x.flags.c_contiguous or x.shape[1] == 1:
        return False
    steps = [abs(step) for step, size in zip(x.strides[2:], x.shape[2:], strict=True) if size > 1]
    return 0 < abs(x.strides[1]) < min(steps, default=0)


def empty_image(shape: Sequence[int], dtype: DTypeLike, channels_last: bool) -> Array:
    """An uninitialised [N, C, *size] array in either memory order."""
    if channels_last:
        return channels_to_front(np.empty((shape[0], *shape[2:], shape[1]), dtype))
    return np.empty(shape, dtype)
