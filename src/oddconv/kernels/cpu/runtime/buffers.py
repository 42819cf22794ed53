"""Memory for outputs, temporaries and scratch. A freed block's pages are kept for the next one.

The allocator hands large blocks back to the operating system, and faulting them in again can take longer than
the kernel that fills them. Every list operation here is atomic, so threads and finalisers need no lock.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from oddconv.base.checks import Array, Shape
from oddconv.base.memory import KEPT_BLOCKS, KEPT_BYTES, SMALLEST_KEPT, address_of, check_fits
from oddconv.dispatch.frame import Frame

LARGEST_SPARE = 16 << 20  # bytes of working memory that a call gets without a search
_LARGE_SPARES = 2
_UNALIGNED = 4 << 10  # bytes, below which aligning an array takes longer than it saves


class Block:
    """Memory that starts on a cache line, as NumPy's own does not."""

    __slots__ = ("memory", "size", "start")

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + 64, np.uint8)
        self.start = address_of(self.memory) + 63 & -64


_free: list[Block] = []  # the latest, and so the warmest, at the end
_free_bytes = [0]  # threads may race for this, so it is counted again before it is relied on
_spare: list[Block] = []  # working memory: at most two for each thread that has called, and few of them large


class Lease:
    """A kept block, until the lease dies. As the base of an array, it lives as long as any view of that."""

    __slots__ = ("__array_interface__", "_block", "size", "start")
    __array_interface__: dict[str, object]
    _most = KEPT_BLOCKS

    def __init__(self, block: Block) -> None:
        self._block = block
        self.size = block.size
        self.start = block.start

    def __del__(self, free: list[Block] = _free, total: list[int] = _free_bytes, limit: int = KEPT_BYTES) -> None:
        """Its globals are bound ahead, since it may run while the interpreter shuts down."""
        if self._block.size <= limit:
            free.append(self._block)
            total[0] += self._block.size
        while total[0] > limit or len(free) > self._most:
            total[0] = sum([block.size for block in free])
            if total[0] > limit or len(free) > self._most:
                del free[:1]


def take(size: int, roomy: bool = True) -> Block | Lease:
    """`size` bytes from the result's `start` on, for as long as the result lives."""
    if size < SMALLEST_KEPT:
        return Block(size)
    for block in _free[::-1]:
        if size <= block.size <= size + size // 4:
            try:
                _free.remove(block)
            except ValueError:  # another thread was faster
                continue
            _free_bytes[0] -= block.size
            return Lease(block)
    _free_bytes[0] = sum([block.size for block in _free])
    check_fits("the working memory", (size,), 1)
    step = 1 << size.bit_length() - 4 if roomy else 1  # so that the next scan, with a few more points, fits too
    return Lease(Block(-(-size // step) * step))


def borrow(size: int) -> Block | Lease:
    """`take` for one call's working memory. Unless it is vast, every call gets the same, which is thus in the cache."""
    if size > LARGEST_SPARE:
        return take(size, roomy=False)
    try:
        spare = _spare.pop()
    except IndexError:
        return Block(max(size, SMALLEST_KEPT))
    return spare if spare.size >= size else Block(size)


def give_back(memory: Block | Lease) -> None:
    if not isinstance(memory, Block):
        return
    if memory.size <= SMALLEST_KEPT or len(_spare) < _LARGE_SPARES:
        _spare.append(memory)


def release() -> None:
    """Hand the kept blocks back to the allocator."""
    _free.clear()
    _spare.clear()


def empty(shape: Shape, dtype: DTypeLike) -> Array:
    """An uninitialised array. Unless it is tiny, it starts on a cache line."""
    kind = np.dtype(dtype)
    size = math.prod(shape) * kind.itemsize
    if size < _UNALIGNED:
        return np.empty(shape, kind)
    if size > KEPT_BYTES:
        check_fits("the output", shape, kind.itemsize)
    taken = take(size)
    if isinstance(taken, Block):
        return np.ndarray(shape, kind, taken.memory, taken.start - address_of(taken.memory))
    taken.__array_interface__ = {"data": (taken.start, False), "shape": shape, "typestr": kind.str, "version": 3}
    return np.asarray(taken)


def result(frame: Frame, shape: Shape, dtype: DTypeLike) -> Array:
    """`empty` for an array that a kernel returns, in the memory of the caller's framework."""
    return empty(shape, dtype) if frame.result_array is None else frame.result_array(shape, np.dtype(dtype))
