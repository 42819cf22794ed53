"""A set of sites, and the rulebooks built on it.

Clients write to a tensor's `indices` in place, so rulebooks are built on a private copy, and a layer reuses
them only after making sure that the indices it is handed still are that copy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oddconv.torch import bridge
from oddconv.torch.sparse import export, ops
from oddconv.torch.sparse.geometry import Geometry


def _copy(indices: Tensor) -> Tensor:
    """A copy that counts the writes to it, which a tensor made in inference mode would not."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return indices.clone(memory_format=torch.contiguous_format)
    with torch.inference_mode(False):
        return _copy(indices)


def same_values(first: Tensor, second: Tensor) -> bool:
    """`torch.equal` for CPU tensors. NumPy is several times faster, but cannot see through `torch.func`."""
    if torch._C._are_functorch_transforms_active():
        return torch.equal(first, second)
    return np.array_equal(first.numpy(), second.numpy())


class Sites:
    """`coords` is private and never changes. `indices` is the same, as the client sees it."""

    def __init__(self, coords: Tensor, indices: Tensor, size: Sequence[int], batch: int, books: dict[Any, Any]) -> None:
        self.coords, self.indices, self.size, self.batch, self._books = coords, indices, list(size), batch, books
        self._version = None
        if not (torch.compiler.is_compiling() or bridge.on_host(indices)):
            if indices.is_inference():
                self.indices = _copy(indices)
            self._version = self.indices._version

    @staticmethod
    def of(indices: Tensor, size: Sequence[int], batch: int) -> "Sites":
        return Sites(_copy(indices), indices, size, batch, {})

    def describes(self, indices: Tensor, size: Sequence[int], batch: int) -> bool:
        """Whether a tensor with these attributes is still on these sites. It never waits for a GPU."""
        if indices is not self.indices or list(size) != self.size or batch != self.batch:
            return False
        if torch.compiler.is_compiling():
            if not export.active():
                message = "indices were changed in place between compiled layers; assign a new tensor to .indices"
                torch._assert_async((indices == self.coords).all(), message)
            return True
        return same_values(indices, self.coords) if bridge.on_host(indices) else indices._version == self._version

    def follow(self, geometry: Geometry) -> tuple["Sites", Tensor]:
        """The output sites and the table of a submanifold, strided or transposed layer."""
        key = tuple(geometry)
        if key not in self._books:
            self._books[key] = (*self._rulebook(geometry, None), {})
        coords, table, books = self._books[key]
        if geometry.kind == "submanifold":
            return self, table
        if geometry.kind == "strided":
            size = ops.get_conv_output_size(self.size, *geometry[1:5])
        else:
            size = ops.get_deconv_output_size(self.size, *geometry[1:])
        return Sites(coords, _copy(coords), size, self.batch, books), table

    def go_back(self, partner: Geometry, targets: "Sites") -> tuple["Sites", Tensor]:
        """The same for an inverse layer, whose partner received `targets`."""
        geometry = Geometry("inverse", *partner[1:5], (0,) * len(self.size))
        if partner.kind == "strided":
            table = self._rulebook(geometry, targets)[1]
        else:
            table = _reversed(targets._rulebook(geometry, self)[1], targets.coords.shape[0])
        return Sites(targets.coords, _copy(targets.coords), targets.size, targets.batch, targets._books), table

    def _rulebook(self, geometry: Geometry, targets: "Sites | None") -> tuple[Tensor, Tensor]:
        coords, size = (None, []) if targets is None else (targets.coords, targets.size)
        if export.active():
            return export.rulebook(geometry, self.coords, self.size, coords, size)
        sites, table = ops.rulebook(self.coords, coords, geometry.kind, self.batch, self.size, size, *geometry[1:])
        return sites, table


def _reversed(table: Tensor, rows: int) -> Tensor:
    """The table with the same pairs, tap for tap, from its outputs back to its `rows` inputs."""
    if export.active():
        raise ValueError("an inverse layer whose indice_key names a transposed layer cannot be exported to ONNX")
    outputs = torch.arange(table.shape[1], dtype=table.dtype, device=table.device).expand_as(table)
    with_spare = table.new_full((table.shape[0], rows + 1), -1).scatter(1, table.long() + 1, outputs)
    return with_spare[:, 1:].contiguous()
