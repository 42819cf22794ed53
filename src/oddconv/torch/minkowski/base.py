"""What `SparseTensor` and `TensorField` have in common: features, and a key to their coordinates in a manager."""

import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeAlias, TypeVar

import torch
from torch.compiler import is_compiling

from oddconv.ops.indices import Indices
from oddconv.torch.minkowski.keys import CoordinateMapKey, Name
from oddconv.torch.minkowski.manager import CoordinateManager
from oddconv.torch.minkowski.options import SparseTensorQuantizationMode

Same = TypeVar("Same", bound="Tensor")
Arithmetic: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def check_features(features: torch.Tensor, coords: torch.Tensor) -> None:
    """Refuse features that lack the rows or the device of `coords`, which is any tensor with a row for each site."""
    if not isinstance(features, torch.Tensor):
        raise TypeError(f"features must be a tensor, got {type(features).__name__}")
    if features.dim() != 2:
        raise ValueError(f"features must have shape (sites, channels), got {tuple(features.shape)}")
    if not is_compiling() and features.shape[0] != coords.shape[0]:
        raise ValueError(f"features has {features.shape[0]} rows, but there are {coords.shape[0]} coordinates")
    if features.device != coords.device:
        raise ValueError(
            f"features are on {features.device}, but their coordinates are on {coords.device}; build the tensor from "
            "coordinates with device=, which moves both"
        )


class Tensor:  # not an ABC, whose `isinstance` would slow every layer
    """The base of `SparseTensor` and `TensorField`. As in the original, `float`, `double` and `detach` act in place."""

    quantization_mode: SparseTensorQuantizationMode
    _is_field: ClassVar[bool]
    _features: torch.Tensor
    _manager: CoordinateManager
    _key: CoordinateMapKey
    _C: torch.Tensor | None = None
    _batch_rows: list[torch.Tensor] | None = None

    @abstractmethod
    def _places(self) -> tuple[Indices, Indices]:
        """Whole coordinates for the rows, and those that say what samples there are."""

    @abstractmethod
    def _like(self: Same, features: torch.Tensor) -> Same:
        """A tensor with other features on the same coordinates."""

    @abstractmethod
    def _get_coordinates(self) -> torch.Tensor: ...

    def _with(self: Same, features: torch.Tensor) -> Same:
        """`_like`, with a check of features that a client's code may have made."""
        check_features(features, self._features)
        return self._like(features)

    def _samples(self) -> tuple[Name, torch.Tensor]:
        """The key of the globally pooled sites, and each row's among them."""
        sites, root = self._places()
        origin = self._manager._store.origin(root)
        return origin, self._manager._store.samples(sites, origin)

    @property
    def features(self) -> torch.Tensor:
        """[n, C], also named `F`."""
        return self._features

    F = features

    @property
    def _F(self) -> torch.Tensor:
        """Where the original keeps the features. Clients assign it."""
        return self._features

    @_F.setter
    def _F(self, features: torch.Tensor) -> None:
        check_features(features, self._places()[0].array)
        self._features = features

    @property
    def coordinates(self) -> torch.Tensor:
        """[n, 1 + D], also named `C`. They are a copy, so writing to them moves no site."""
        if self._C is None:
            self._C = self._get_coordinates()
        return self._C

    C = coordinates

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def tensor_stride(self) -> list[int]:
        return self._key.get_tensor_stride()

    @property
    def dimension(self) -> int:
        return self._manager.D

    D = _D = dimension

    @property
    def _batchwise_row_indices(self) -> list[torch.Tensor]:
        if self._batch_rows is None:
            self._batch_rows = self._manager._by_sample(*self._places())[1]
        return self._batch_rows

    decomposition_permutations = _sorted_batchwise_row_indices = _batchwise_row_indices

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        """One sample's positions, [rows, D]."""
        return self.coordinates[self._batchwise_row_indices[batch_index], 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        """One sample's features, [rows, C]."""
        return self._features.index_select(0, self._batchwise_row_indices[batch_index])

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        """Each sample's positions, [rows, D]."""
        return [self.coordinates_at(index) for index in range(len(self._batchwise_row_indices))]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        """Each sample's features, [rows, C]."""
        return [self.features_at(index) for index in range(len(self._batchwise_row_indices))]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    @property
    def requires_grad(self) -> bool:
        return self._features.requires_grad

    def requires_grad_(self: Same, requires_grad: bool = True) -> Same:
        self.features.requires_grad_(requires_grad)
        return self

    def float(self: Same) -> Same:
        self._F = self.features.float()
        return self

    def double(self: Same) -> Same:
        self._F = self.features.double()
        return self

    def detach(self: Same) -> Same:
        self._F = self.features.detach()
        return self

    def size(self) -> torch.Size:
        return self._features.shape

    shape = property(size)

    def __len__(self) -> int:
        rows: int = self._places()[0].array.shape[0]
        return rows

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        device: torch.device = self._places()[0].array.device
        return device

    def get_device(self) -> int:
        return self._features.get_device()

    def _check_manager(self, other: "Tensor", doing: str) -> None:
        if not isinstance(other, Tensor) or other._is_field != self._is_field:
            raise TypeError(f"{doing} needs another {type(self).__name__}, got {type(other).__name__}")
        if other._manager is not self._manager:
            raise ValueError(
                f"{doing} needs tensors that share a coordinate manager; build the second with "
                "coordinate_manager=first.coordinate_manager"
            )

    def _check_key(self, other: "Tensor", doing: str) -> None:
        self._check_manager(other, doing)
        if other._key.name != self._key.name:
            raise ValueError(
                f"{doing} needs tensors with the same coordinate map key, got {self._key} and {other._key}; equal "
                "coordinates that were inserted twice have two keys, so build the second tensor from the first's key"
            )

    def _aligned(self, other: "Tensor | torch.Tensor", sign: str) -> torch.Tensor:
        if isinstance(other, torch.Tensor):
            return other
        self._check_key(other, sign)
        return other._features

    def __iadd__(self: Same, other: Same | torch.Tensor) -> Same:
        self._features.add_(self._aligned(other, "+="))
        return self

    def __isub__(self: Same, other: Same | torch.Tensor) -> Same:
        self.features.sub_(self._aligned(other, "-="))
        return self

    def __imul__(self: Same, other: Same | torch.Tensor) -> Same:
        self.features.mul_(self._aligned(other, "*="))
        return self

    def _combined(self: Same, other: Same | torch.Tensor, function: Arithmetic, sign: str) -> Same:
        if isinstance(other, torch.Tensor):
            return self._with(function(self._features, other))
        if not isinstance(other, Tensor):
            raise TypeError(f"{sign} takes a {type(self).__name__} or a torch tensor, got {type(other).__name__}")
        self._check_manager(other, sign)
        if other._key.name != self._key.name:
            return self._on_the_union(other, function, sign)
        return self._like(function(self._features, other._features))

    def _on_the_union(self: Same, other: Same, function: Arithmetic, sign: str) -> Same:
        raise ValueError(
            f"{sign} needs fields with the same coordinate field map key, got {self._key} and {other._key}"
        )

    def __add__(self: Same, other: Same | torch.Tensor) -> Same:
        return self._combined(other, operator.add, "+")

    def __sub__(self: Same, other: Same | torch.Tensor) -> Same:
        return self._combined(other, operator.sub, "-")

    def __mul__(self: Same, other: Same | torch.Tensor) -> Same:
        return self._combined(other, operator.mul, "*")

    def __truediv__(self: Same, other: Same | torch.Tensor) -> Same:
        return self._combined(other, operator.truediv, "/")

    def __repr__(self) -> str:
        lines = [f"coordinates={self.coordinates}", f"features={self._features}", repr(self._key)]
        return "\n  ".join([f"{type(self).__name__}(", *lines, f"spatial dimension={self.dimension})"])


def check_tensor(layer: object, x: object, kind: type[Tensor] = Tensor) -> None:
    if not isinstance(x, kind):
        wanted = "SparseTensor or a TensorField" if kind is Tensor else kind.__name__
        raise TypeError(f"{type(layer).__name__} takes a {wanted}, got {type(x).__module__}.{type(x).__name__}")
