"""Finding an index tensor's holder again, after it has gone through PyTorch's dispatcher as a plain tensor.

The key is the storage, since autograd and `torch.compile` hand back new tensor objects on the same memory. Only the
holder's notes are kept, which do not refer to the tensor, so they go when it does.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.ops.indices import Indices
from oddconv.ops.table import Rulebook
from oddconv.torch.engine import private

Holder = TypeVar("Holder", bound=Indices)


class _Entry(NamedTuple):
    stamp: Hashable
    known: dict[Hashable, Any]
    lasting: bool


_entries: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry]" = weakref.WeakKeyDictionary()


def _stamp(tensor: Tensor) -> Hashable:
    return private.version(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def release(holder: Indices, by_kernel: bool = False) -> Tensor:
    """A holder's tensor, from which `hold` can find what is known of it.

    Compiled code reuses the memory of a kernel's result for other values, and counts no write when it does. It never
    computes a table, but it may compute coordinates, so those are trusted again only once a holder has had them.
    """
    tensor: Tensor = holder.array
    if private.are_plain([tensor]):
        lasting = not by_kernel or isinstance(holder, Rulebook)
        _entries[tensor.untyped_storage()] = _Entry(_stamp(tensor), holder.known, lasting)
    return tensor


def hold(kind: type[Holder], tensor: Tensor, fresh: bool = False) -> Holder:
    """Wrap a tensor as `Indices` or a `Rulebook`, with what was known of it when it was released.

    `fresh` says that the tensor comes straight from a kernel.
    """
    entry = _entries.get(tensor.untyped_storage()) if private.are_plain([tensor]) else None
    found = entry is not None and entry.stamp == _stamp(tensor) and (entry.lasting or fresh)
    return kind(tensor, entry.known if entry and found else None)


def from_kernel(kind: type[Holder], result: Holder | Tensor) -> Holder:
    """An op's result in its holder, whether or not it went through the dispatcher."""
    if not isinstance(result, Tensor):
        return result
    return kind(result) if is_compiling() else hold(kind, result, fresh=True)
