"""What is known about an index tensor, kept for as long as its memory lives unchanged.

The key is the storage, since autograd and `torch.compile` hand back new tensor objects on the same memory.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_notes: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, dict[Hashable, Any]]]
_notes = weakref.WeakKeyDictionary()


def notes(tensor: Tensor) -> dict[Hashable, Any]:
    """The notes on a tensor. None of them may refer to it, or it would never be freed."""
    if tensor.is_inference():  # it has no version counter, so a write would go unnoticed
        return {}
    storage = tensor.untyped_storage()
    stamp = (tensor._version, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    entry = _notes.get(storage)
    if entry is None or entry[0] != stamp:
        entry = _notes[storage] = (stamp, {})
    return entry[1]


def derived(tensor: Tensor, name: Hashable, make: Callable[[], T]) -> T:
    """Device data computed from `tensor`. Each stream makes its own, as another's may not be written yet."""
    known = notes(tensor)
    key = (name, torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else None)
    if key not in known:
        known[key] = make()
    value: T = known[key]
    return value
