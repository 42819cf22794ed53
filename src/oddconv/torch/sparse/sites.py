"""spconv's side of `ops.sites`: sites as a client sees them.

Clients write to a tensor's `indices` in place, so rulebooks are built on a private copy, and a layer reuses
them only after making sure that the indices it is handed still are that copy.

On a CPU it compares the values. It must not wait for a GPU, so there the host follows the writes that PyTorch counts,
and the device asserts that there was no other. Indices that no client has ever had need neither.
"""

import ctypes
import functools
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.grouping import check_inside
from oddconv.kernels.gpu import assertions
from oddconv.ops import sites as core
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import INSIDE, MAKE_SITES, held_outputs
from oddconv.ops.table import Rulebook
from oddconv.torch.engine import bridge, holders, private
from oddconv.torch.sparse import pickles
from oddconv.torch.sparse_core import custom_ops, export
from oddconv.torch.sparse_core.binding import Binding

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memcmp", _libc))

# PyTorch's assertion on a GPU takes at most 254 characters.
_UNCOUNTED_WRITE = (
    "oddconv: a sparse tensor's indices were changed by a write that PyTorch does not count, as through .data, an "
    "alias or another library's kernel; after one, assign a clone() of the changed tensor to .indices"
)
_PAST_THE_END = "oddconv: dense() got indices past the end of spatial_shape; drop such points or enlarge the grid"
_rulebook_binding = Binding()


def _copy(indices: Tensor) -> Tensor:
    """A copy that counts the writes to it, which a tensor made in inference mode would not."""
    if is_compiling() or not torch.is_inference_mode_enabled():
        return indices.clone(memory_format=torch.contiguous_format)
    with torch.inference_mode(False):
        return _copy(indices)


def _memory_of(indices: Tensor) -> tuple[torch.Size, torch.dtype] | None:
    """What two CPU tensors must share for a comparison of their memory to be one of their values."""
    return (indices.shape, indices.dtype) if indices.is_contiguous() else None


def _stamp(indices: Tensor) -> Hashable:
    """What the host can see of a change to a device's tensor: a counted write, or an assignment to `.data`."""
    place = indices.data_ptr() if private.are_plain((indices,)) else None
    return private.version(indices), place, indices.shape, indices.stride(), indices.dtype


def same_values(first: Tensor, second: Tensor) -> bool:
    """`torch.equal` for CPU tensors, which takes ten times as long as comparing their memory."""
    if private.are_plain((first, second)) and (memory := _memory_of(first)) and memory == _memory_of(second):
        return not _memcmp(first.data_ptr(), second.data_ptr(), first.nbytes)
    return torch.equal(first, second)


def build(sites: core.Sites, geometry: core.Geometry, targets: core.Sites | None) -> tuple[Indices, Rulebook]:
    """Run the rulebook operator, or export it: the output's coordinates, and the table."""
    is_eager = not (is_compiling() or private.tracing())
    if not is_eager and export.active():
        return held_outputs(export.rulebook(geometry, sites, targets))
    attributes = core.rulebook_attributes(sites, geometry, targets)
    if is_eager and targets is None and not private.dynamo_may_watch():
        made, table = _rulebook_binding.run(custom_ops.rulebook, {"coords": sites}, [sites.array], attributes)
    else:
        made, table = custom_ops.rulebook({"coords": sites, "targets": targets}, attributes)
    new = holders.from_kernel(Indices, made)
    if is_eager and geometry.kind in MAKE_SITES and not new.array.shape[0] and private.are_plain([sites]):
        check_inside(sites.array.cpu().numpy(), sites.grid)  # spconv raises too, if all vanish
    return new, holders.from_kernel(Rulebook, table)


class Placement:
    """A sparse tensor's sites, twice: `sites` hold private coordinates, and `indices` are the client's.

    Whoever lets a client have `indices` calls `share` first.
    """

    def __init__(self, sites: core.Sites, indices: Tensor | None = None) -> None:
        self.sites = sites
        self.indices = _copy(sites.array) if indices is None else indices
        self.batch = sites.grid[0]
        self.size = list(sites.grid[1:])
        self._memory = None
        self._stamp: Hashable = None
        self._is_shared = True
        self._original: Tensor | None = None  # the client's tensor, where `indices` had to be a copy of it
        if is_compiling():
            return
        if not bridge.on_host(self.indices):
            if self.indices.is_inference():
                self._original = self.indices
                self.indices = _copy(self.indices)
            self._stamp = _stamp(self.indices)
            self._is_shared = self.indices is indices
        elif private.are_plain((self.indices, sites)):
            self._memory = _memory_of(sites.array)
            self._own_memory = (sites.array.data_ptr(), sites.array.nbytes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy counts its writes afresh, so on a GPU it describes no tensor."""
        self.__dict__.update(pickles.placement_state(state), _memory=None, _stamp=None, _is_shared=True, _original=None)

    def share(self) -> Tensor:
        """`indices`, for a client, who may write to them at any time from now on."""
        if not self._is_shared:  # a compiler refuses even a needless assignment in some places
            self._is_shared = True
        return self.indices

    @functools.cached_property
    def rows(self) -> int:
        count: int = self.sites.array.shape[0]
        return count

    @staticmethod
    def of(indices: Tensor, size: Sequence[int], batch: int) -> "Placement":
        return Placement(core.Sites(_copy(indices), (batch, *size)), indices)

    def describes(self, indices: Tensor, size: list[int], batch: int) -> bool:
        """Whether a tensor with these attributes is still on these sites.

        Where only the device can tell, the answer is yes, and the device fails before its next kernel if that is wrong.
        """
        if not is_compiling():
            return self.still_describes(indices, size, batch)
        if indices is not self.indices or size != self.size or batch != self.batch:
            return False
        if not export.active():
            message = "indices were changed in place between compiled layers; assign a new tensor to .indices"
            assertions.require((indices == self.sites.array).all(), message)
            return self._original is None or self._confirm(self._original)
        return True

    def still_describes(self, indices: Tensor, size: list[int], batch: int) -> bool:
        """`describes`, where no compiler is at work."""
        if indices is not self.indices or size != self.size or batch != self.batch:
            return False
        if self._memory == (indices.shape, indices.dtype) and indices.is_contiguous() and indices.is_cpu:
            return not _memcmp(indices.data_ptr(), *self._own_memory)
        if bridge.on_host(indices):
            return same_values(indices, self.sites.array)
        if self._is_shared and not (_stamp(indices) == self._stamp and self._confirm(indices)):
            return False
        return self._original is None or self._confirm(self._original)

    def _confirm(self, indices: Tensor) -> bool:
        """Whether a device's tensor has the private values. A device that can assert so is not waited for."""
        if indices.device.type not in assertions.CAN_ASSERT:
            return torch.equal(indices, self.sites.array)
        assertions.require((indices == self.sites.array).all(), _UNCOUNTED_WRITE)
        return True

    def check_inside(self) -> Tensor | None:
        """Refuse a site past the far end. A graph can only assert so, and also gets the rows that are inside."""
        is_recorded = is_compiling() or private.tracing()
        if self.sites.made_by_layer or (not is_recorded and (INSIDE, self.sites.grid[1:]) in self.sites.known):
            return None
        coords: Tensor = self.sites.array
        inside = coords[:, 1] < self.size[0]
        for axis, size in enumerate(self.size[1:], 2):
            inside = inside & (coords[:, axis] < size)
        if is_recorded or (coords.device.type in assertions.CAN_ASSERT and not private.are_plain([coords])):
            assertions.require(inside.all(), _PAST_THE_END)
            return inside
        if not inside.all():
            check_inside(coords.cpu().numpy(), self.sites.grid)
        return None

    def follow(self, geometry: core.Geometry) -> tuple[Rulebook, "Placement"]:
        """The rulebook and the output sites of a submanifold, strided or transposed layer."""
        rulebook, sites = self.sites.follow(geometry, build)
        return rulebook, self if sites is self.sites else Placement(sites)

    def back(self, partner: core.Geometry, targets: "Placement") -> tuple[Rulebook, "Placement"]:
        """The rulebook and the output sites of an inverse layer, whose partner received `targets`."""
        return self.sites.back(partner, targets.sites, build), Placement(targets.sites)


Sites = Placement  # the name in older pickles
