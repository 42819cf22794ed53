"""Memory for outputs and temporaries. A freed array's pages are kept for the next one.

The allocator hands large blocks back to the operating system, and faulting them in again can take longer than
the kernel that fills them. Every list operation here is atomic, so threads and finalisers need no lock.
"""

import ctypes
import math

import numpy as np
from numpy.typing import DTypeLike

from oddconv.ops.checks import Array, Shape

_SMALLEST = 64 << 10  # bytes; the allocator reuses smaller blocks by itself
_KEPT_BYTES, _KEPT_BLOCKS = 256 << 20, 64
_OBJECT_HEADER = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times faster: in NumPy's ABI, that pointer follows the object's header."""
    return _word_at(id(array) + _OBJECT_HEADER).value


class _Block:
    __slots__ = ("memory", "size", "start")

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + 64, np.uint8)
        self.start = -(-address_of(self.memory) // 64) * 64


_free: list[_Block] = []  # the latest, and so the warmest, at the end


class _Lease:
    """The base of an array, and through it of all its views. It gives the block back when the last one dies."""

    __slots__ = ("__array_interface__", "_block")

    def __init__(self, block: _Block, shape: Shape, dtype: np.dtype) -> None:
        self._block = block
        self.__array_interface__ = {"data": (block.start, False), "shape": shape, "typestr": dtype.str, "version": 3}

    def __del__(self, free: list[_Block] = _free, limit: int = _KEPT_BYTES, most: int = _KEPT_BLOCKS) -> None:
        """Its globals are bound ahead, since it may run while the interpreter shuts down."""
        if self._block.size <= limit:
            free.append(self._block)
        while len(free) > most or sum([block.size for block in free]) > limit:
            del free[:1]


def _take(size: int) -> _Block:
    for block in _free[::-1]:
        if size <= block.size <= size + size // 4:
            try:
                _free.remove(block)
            except ValueError:  # another thread was faster
                continue
            return block
    step = 1 << size.bit_length() - 4  # so that the next scan, with a few more points, fits too
    return _Block(-(-size // step) * step)


def release() -> None:
    """Hand the kept blocks back to the allocator."""
    _free.clear()


def aligned(shape: Shape, dtype: DTypeLike) -> Array:
    """An uninitialised array that starts on a cache line, as NumPy's own do not."""
    kind = np.dtype(dtype)
    size = math.prod(shape) * kind.itemsize
    if size >= _SMALLEST:
        return np.asarray(_Lease(_take(size), shape, kind))
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, kind, memory, -address_of(memory) % 64)


def zeros(shape: Shape, dtype: DTypeLike) -> Array:
    array = aligned(shape, dtype)
    array.fill(0)
    return array
