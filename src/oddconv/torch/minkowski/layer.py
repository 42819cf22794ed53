"""What convolution and pooling layers share: a window, and the step from input sites to output sites."""

import copy
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import torch
from torch import nn

from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.base import check_tensor
from oddconv.torch.minkowski.keys import CoordinateMapKey, Name
from oddconv.torch.minkowski.regions import KernelGenerator, PerAxis, check_dimension
from oddconv.torch.minkowski.store import scaled
from oddconv.torch.minkowski.tensors import SparseTensor

Targets: TypeAlias = SparseTensor | CoordinateMapKey | torch.Tensor | None


class MinkowskiModuleBase(nn.Module):
    """The base of most layers, for `isinstance`."""


class MinkowskiNetwork(nn.Module, ABC):
    """A base for networks, which keeps the number of spatial axes as `D`."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abstractmethod
    def forward(self, x: Any) -> Any: ...


class WindowLayer(MinkowskiModuleBase):
    """The base of convolution and pooling layers.

    A `kernel_generator` stands in the place of the window. `expand_coordinates` overrides its own, unless None.
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        kernel_generator: KernelGenerator | None,
        is_transpose: bool,
        expand_coordinates: bool | None,
        dimension: int | None,
    ) -> None:
        super().__init__()
        self.dimension = check_dimension(dimension)
        self.is_transpose = is_transpose
        if kernel_generator is None:
            kernel_generator = KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        elif not isinstance(kernel_generator, KernelGenerator) or kernel_generator.dimension != dimension:
            raise ValueError(
                f"kernel_generator must be a KernelGenerator of dimension {dimension}, got {kernel_generator}"
            )
        self.kernel_generator = copy.copy(kernel_generator)
        if expand_coordinates is not None:
            self.kernel_generator.expand_coordinates = expand_coordinates

    def _check(self, x: SparseTensor) -> None:
        check_tensor(self, x, SparseTensor)
        if self.dimension != x._manager.D:
            raise ValueError(
                f"{type(self).__name__} has dimension {self.dimension}, but its input has {x.dimension} axes"
            )

    def _keeps_sites(self) -> bool:
        """Whether the window leads from any sites to those same sites."""
        window = self.kernel_generator
        return max(window.kernel_stride) == 1 and not (self.is_transpose or window.expand_coordinates)

    def _output(self, x: SparseTensor, targets: Targets) -> Name:
        """The name of the output's sites: those asked for, or else those that the window leads to."""
        store = x._manager._store
        name = x._key.name
        window = self.kernel_generator
        unset = targets if isinstance(targets, CoordinateMapKey) and not targets.is_key_set() else None
        if targets is not None and unset is None:
            out = self._given(x, targets)
        elif self.is_transpose or window.expand_coordinates:
            out = store.reached(name, window, self.is_transpose)
        else:
            out = store.strided(name, tuple(window.kernel_stride))
        if unset is not None:
            unset.set_key(*out)
        return out

    def _given(self, x: SparseTensor, targets: Targets) -> Name:
        """Bare coordinates become a new set, at the tensor stride that the layer leads to."""
        if isinstance(targets, SparseTensor):
            x._check_manager(targets, f"{type(self).__name__} onto given sites")
            return targets._key.name
        if isinstance(targets, CoordinateMapKey):
            return targets.name
        if not isinstance(targets, torch.Tensor):
            raise TypeError(f"coordinates must be a SparseTensor, a key or a tensor, got {type(targets).__name__}")
        stride = scaled(x._key.name[0], tuple(self.kernel_generator.kernel_stride), self.is_transpose)
        lookups.check_coordinates("coordinates", targets, self.dimension)
        return x._manager._store.insert_targets(x._key.name, lookups.whole("coordinates", targets.to(x.device)), stride)

    def extra_repr(self) -> str:
        return self.kernel_generator.describe()
