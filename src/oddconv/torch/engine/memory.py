"""The memory of results on a CPU: PyTorch's own storages, kept for reuse, and NumPy's views of them.

A result is an ordinary tensor, whose storage has exactly its size and can be resized, shared or saved. But the
allocator hands large blocks back to the operating system, and faulting them in again can take longer than the kernel
that fills them. So large storages are remembered, and one that nothing else refers to any more serves the next result
of its size.
"""

import functools
import math
import sys
import threading
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from oddconv.base.checks import Array, Shape
from oddconv.base.memory import KEPT_BLOCKS, KEPT_BYTES, SMALLEST_KEPT, check_fits
from oddconv.torch.engine import private

_PATIENCE = 256  # results after which a storage that is still in use counts as its user's for good


@dataclass(slots=True, eq=False)
class _Kept:
    """A storage that the pool may reuse."""

    storage: UntypedStorage
    size: int
    turn: int  # the number of the result that it last served

    def references(self) -> tuple[int, int]:
        """The storage's reference counts: from Python, and from tensors."""
        return sys.getrefcount(self.storage), private.storage_users(self.storage)

    def is_as_it_was_made(self) -> bool:
        """Whether the storage is still fit for reuse.

        A user may have resized it, frozen it with `numpy()`, or moved it to memory that another process reads.
        """
        storage = self.storage
        return storage.nbytes() == self.size and storage.resizable() and not storage.is_shared()


def _references_when_unused() -> tuple[int, int] | None:
    """What `_Kept.references` gives when nothing else has the storage. None if this PyTorch cannot tell."""
    tensor = torch.empty(1, device="cpu")
    kept = _Kept(tensor.untyped_storage(), 4, 0)
    with_tensor = kept.references()
    del tensor
    unused = kept.references()
    return None if unused == with_tensor else unused


class _Pool:
    """Allocates large CPU results, reusing the storages of earlier ones that have been dropped."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []  # the latest, and so the warmest, at the end
        self._turn = 0
        self._unused = _references_when_unused()
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """An uninitialised, contiguous tensor."""
        size = math.prod(shape) * dtype.itemsize
        if size > KEPT_BYTES:
            check_fits("the output", shape, dtype.itemsize)
        # No thread waits for the lock, which a fork may also have left taken.
        if not SMALLEST_KEPT <= size <= KEPT_BYTES or self._unused is None or not self._lock.acquire(blocking=False):
            return torch.empty(shape, dtype=dtype, device="cpu")
        try:
            self._turn += 1
            if (kept := self._take(size)) is not None:
                tensor = torch.empty(0, dtype=dtype, device="cpu")
                tensor.set_(kept.storage, 0, shape)  # type: ignore[call-overload]
            else:
                has_room = self._make_room(size)
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                if not has_room:
                    return tensor
                kept = _Kept(tensor.untyped_storage(), size, 0)
            kept.turn = self._turn
            self._kept.append(kept)
            return tensor
        finally:
            self._lock.release()

    def _take(self, size: int) -> _Kept | None:
        for kept in self._kept[::-1]:
            if kept.size == size and kept.references() == self._unused:
                self._kept.remove(kept)
                if kept.is_as_it_was_made():
                    return kept
        return None

    def _make_room(self, size: int) -> bool:
        """Forget the oldest storages until another fits, but none that may be free again soon."""
        total = size + sum([kept.storage.nbytes() for kept in self._kept])
        for kept in self._kept[:]:
            if total <= KEPT_BYTES and len(self._kept) < KEPT_BLOCKS:
                break
            if kept.references() == self._unused or self._turn - kept.turn > _PATIENCE:
                self._kept.remove(kept)
                total -= kept.storage.nbytes()
        return total <= KEPT_BYTES and len(self._kept) < KEPT_BLOCKS

    def release(self) -> None:
        """Forget every storage, so that the unused ones go back to the allocator."""
        with self._lock:
            self._kept.clear()


pool = _Pool()


def new_empty(like: Tensor, shape: Shape) -> Tensor:
    """An uninitialised, contiguous result with the dtype of another CPU tensor."""
    if math.prod(shape) * like.itemsize < SMALLEST_KEPT:
        return like.new_empty(size=shape)  # by name, which PyTorch parses faster
    return pool.empty(shape, like.dtype)


class _Viewed:
    """The base of an array in a tensor's memory. Unlike `Tensor.numpy`, this leaves the storage resizable."""

    __slots__ = ("__array_interface__", "is_result", "tensor")

    def __init__(self, tensor: Tensor, is_result: bool) -> None:
        self.tensor = tensor
        self.is_result = is_result
        itemsize = tensor.element_size()
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": None if is_result else tuple([stride * itemsize for stride in tensor.stride()]),
            "typestr": _array_dtype(tensor.dtype),
            "version": 3,
        }


@functools.cache
def _array_dtype(dtype: torch.dtype) -> str:
    """NumPy has no bfloat16, so its bits are uint16."""
    return np.dtype("uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")).str


@functools.cache
def _tensor_dtype(dtype: np.dtype) -> torch.dtype:
    found: torch.dtype = torch.bfloat16 if dtype == np.uint16 else getattr(torch, dtype.name)
    return found


def array_of(tensor: Tensor) -> Array:
    """A view of a CPU tensor, which must not outlive the call that asked for it."""
    if tensor.numel() == 0:
        return np.empty(tensor.shape, _array_dtype(tensor.dtype))
    return np.asarray(_Viewed(tensor.resolve_neg(), is_result=False))


def result_array(shape: Shape, dtype: np.dtype) -> Array:
    """An uninitialised array that `tensor_of` turns into a tensor with no copy."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(_Viewed(pool.empty(shape, _tensor_dtype(dtype)), is_result=True))


def tensor_of(array: Array) -> Tensor:
    """A kernel's result as a tensor. It is copied, unless it is a whole `result_array` with its axes in any order."""
    base = array.base
    viewed = base.base if isinstance(base, np.ndarray) else base
    dtype = _tensor_dtype(array.dtype)
    if isinstance(viewed, _Viewed) and viewed.is_result:
        tensor = viewed.tensor
        if viewed is base:
            return tensor
        if tensor.dtype == dtype and tensor.numel() == array.size and min(array.strides, default=0) >= 0:
            return tensor.as_strided_(array.shape, [stride // array.itemsize for stride in array.strides])
    if dtype == torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype).clone()
    return torch.from_numpy(array).clone()
