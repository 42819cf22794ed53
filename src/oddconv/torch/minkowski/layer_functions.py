"""The functions behind the original's layers: plain features in and out, and keys for their sites.

Each is used through `apply`, and autograd follows the ops inside it. An output key that is not set yet is set.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddconv.torch.minkowski.combining import MinkowskiPruning, MinkowskiUnion
from oddconv.torch.minkowski.convolution import Between
from oddconv.torch.minkowski.keys import CoordinateMapKey as Key
from oddconv.torch.minkowski.layer import WindowLayer
from oddconv.torch.minkowski.manager import CoordinateManager
from oddconv.torch.minkowski.norm import MinkowskiInstanceNorm
from oddconv.torch.minkowski.options import BroadcastMode, ConvolutionMode, PoolingMode, member
from oddconv.torch.minkowski.pooling import (
    MinkowskiBroadcastBase,
    MinkowskiGlobalPooling,
    MinkowskiPoolingBase,
    MinkowskiPoolingTranspose,
)
from oddconv.torch.minkowski.regions import KernelGenerator
from oddconv.torch.minkowski.tensors import SparseTensor, TensorField
from oddconv.torch.sparse_core.convolution import convolve


def _tensor(features: Tensor, key: Key, manager: CoordinateManager) -> SparseTensor:
    return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


def _under(key: Key | None, out: SparseTensor) -> Tensor:
    """The features of a result whose sites the layer chose. A key that is set must name equal ones."""
    if key is not None and not key.is_key_set():
        key.set_key(*out.coordinate_map_key.name)
    if key not in (None, out.coordinate_map_key) and not torch.equal(
        out.coordinate_manager.get_coordinates(key), out.C
    ):
        raise ValueError(f"the result has other sites than the {key}; give a key that is not set yet")
    return out.F


class MinkowskiConvolutionFunction:
    _transposed = False

    @classmethod
    def apply(
        cls,
        features: Tensor,
        kernel: Tensor,
        window: KernelGenerator,
        mode: ConvolutionMode,
        in_key: Key,
        out_key: Key | None,
        manager: CoordinateManager,
    ) -> Tensor:
        """`kernel` is [taps, in, out]. `mode` has no effect."""
        member("convolution_mode", mode, ConvolutionMode)
        x = _tensor(features, in_key, manager)
        if kernel.dim() != 3:
            raise ValueError(f"kernel must have shape (taps, in, out), got {tuple(kernel.shape)}")
        layer = WindowLayer(-1, 1, 1, window, cls._transposed, None, manager.D)
        route = Between(manager._store, in_key.name, layer._output(x, out_key), layer, kernel.shape[0])
        route.may_tile = False  # only the table's op checks a kernel that no layer made
        return convolve(route, features, kernel, None)


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    _transposed = True


class MinkowskiLocalPoolingFunction:
    @classmethod
    def apply(
        cls,
        features: Tensor,
        mode: PoolingMode,
        window: KernelGenerator,
        in_key: Key,
        out_key: Key | None,
        manager: CoordinateManager,
    ) -> Tensor:
        if not member("pooling_mode", mode, PoolingMode).name.startswith("LOCAL"):
            raise ValueError(f"pooling_mode must be one of the LOCAL modes, got {mode.name}")
        return cls._layer(mode, window, manager.D).forward(_tensor(features, in_key, manager), out_key).F

    @staticmethod
    def _layer(mode: PoolingMode, window: KernelGenerator, dimension: int) -> MinkowskiPoolingBase:
        layer = MinkowskiPoolingBase(-1, 1, 1, window, False, False, dimension)
        layer.pooling_mode = mode
        return layer


class MinkowskiLocalPoolingTransposeFunction(MinkowskiLocalPoolingFunction):
    """It sums. So does the original, whose layer names the mode for averages."""

    @staticmethod
    def _layer(mode: PoolingMode, window: KernelGenerator, dimension: int) -> MinkowskiPoolingBase:
        if mode == PoolingMode.LOCAL_MAX_POOLING:
            raise ValueError("transposed pooling has no LOCAL_MAX_POOLING; give LOCAL_SUM_POOLING")
        return MinkowskiPoolingTranspose(-1, 1, kernel_generator=window, dimension=dimension)


class MinkowskiGlobalPoolingFunction:
    @staticmethod
    def apply(
        features: Tensor, mode: PoolingMode, in_key: Key, out_key: Key | None, manager: CoordinateManager
    ) -> Tensor:
        """A field and a set of sites may have equal keys. Then the number of rows says which is meant."""
        field = manager._store.fields.get(in_key.name)
        if field is not None and len(field.points) == len(features):
            points = TensorField(features, coordinate_field_map_key=in_key, coordinate_manager=manager)
            return _under(out_key, MinkowskiGlobalPooling(mode).forward(points))
        return _under(out_key, MinkowskiGlobalPooling(mode).forward(_tensor(features, in_key, manager)))


class MinkowskiBroadcastFunction:
    @staticmethod
    def apply(
        features: Tensor, pooled: Tensor, mode: BroadcastMode, in_key: Key, pooled_key: Key, manager: CoordinateManager
    ) -> Tensor:
        layer = MinkowskiBroadcastBase(mode)
        return layer.forward(_tensor(features, in_key, manager), _tensor(pooled, pooled_key, manager)).F


class MinkowskiInstanceNormFunction:
    @staticmethod
    def apply(
        features: Tensor,
        in_key: Key,
        pooled_key: Key | None,
        manager: CoordinateManager,
        mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_KERNEL,
    ) -> Tensor:
        """With no weight and no bias."""
        if not member("gpooling_mode", mode, PoolingMode).name.startswith("GLOBAL_AVG"):
            raise ValueError(f"gpooling_mode must be one of the GLOBAL_AVG modes, got {mode.name}")
        x = _tensor(features, in_key, manager)
        if pooled_key is not None:
            _under(pooled_key, MinkowskiGlobalPooling(mode).forward(x))
        return MinkowskiInstanceNorm(features.shape[1]).requires_grad_(False).to(features.device).forward(x).F


class MinkowskiPruningFunction:
    @staticmethod
    def apply(features: Tensor, mask: Tensor, in_key: Key, out_key: Key | None, manager: CoordinateManager) -> Tensor:
        return _under(out_key, MinkowskiPruning().forward(_tensor(features, in_key, manager), mask))


class MinkowskiUnionFunction:
    @staticmethod
    def apply(in_keys: Sequence[Key], out_key: Key | None, manager: CoordinateManager, *features: Tensor) -> Tensor:
        if len(in_keys) != len(features):
            raise ValueError(f"there are {len(in_keys)} keys, but {len(features)} tensors of features")
        inputs = (_tensor(each, key, manager) for each, key in zip(features, in_keys, strict=True))
        return _under(out_key, MinkowskiUnion().forward(*inputs))
