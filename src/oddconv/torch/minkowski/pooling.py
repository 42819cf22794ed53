"""Local, transposed and global pooling, and the layers that bring a pooled sample back to its sites."""

import torch
from torch.compiler import is_compiling

from oddconv.ops.sparse_pool import Mode
from oddconv.torch.minkowski.base import Tensor, check_tensor
from oddconv.torch.minkowski.features import Features
from oddconv.torch.minkowski.layer import MinkowskiModuleBase, Targets, WindowLayer
from oddconv.torch.minkowski.options import PoolingMode, member
from oddconv.torch.minkowski.reductions import reduce_rows
from oddconv.torch.minkowski.regions import KernelGenerator, PerAxis
from oddconv.torch.minkowski.tensors import SparseTensor
from oddconv.torch.sparse import custom_ops, export

_MODES: dict[str, Mode] = {"SUM": "sum", "AVG": "average", "MAX": "max"}


def _reduction(mode: PoolingMode) -> Mode:
    return _MODES[mode.name.split("_")[1]]


class MinkowskiPoolingBase(WindowLayer):
    """Only stored sites take part, and an output with none is zero."""

    pooling_mode: PoolingMode

    def forward(self, input: SparseTensor, coordinates: Targets = None) -> SparseTensor:
        self._check(input)
        (table, name), mode = self._step(input, coordinates, pools=True), _reduction(self.pooling_mode)
        if export.active():
            out = export.sparse_pool(input._features.read(), table.array, mode, table.array.shape[1])
        else:
            out = custom_ops.sparse_pool({"features": input._features.read(), "table": table}, {"mode": mode})
        return SparseTensor._at(input._manager, name, Features(out, own=True))


class _LocalPooling(MinkowskiPoolingBase):
    """If the kernel equals the stride on every axis, the window is the cell that the output site was floored from."""

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            dilation,
            kernel_generator,
            is_transpose=False,
            expand_coordinates=False,
            dimension=dimension,
        )


class MinkowskiSumPooling(_LocalPooling):
    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(_LocalPooling):
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(_LocalPooling):
    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each site adds its features to all of its taps, on the sites that a transposed convolution would have."""

    pooling_mode = PoolingMode.LOCAL_SUM_POOLING

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        expands = expand_coordinates or None
        super().__init__(
            kernel_size,
            stride,
            dilation,
            kernel_generator,
            is_transpose=True,
            expand_coordinates=expands,
            dimension=dimension,
        )


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """One row for each sample, in ascending order, at the origin and with a tensor stride of 0."""

    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX) -> None:
        super().__init__()
        if not member("mode", mode, PoolingMode).name.startswith("GLOBAL"):
            raise ValueError(f"mode must be one of the GLOBAL pooling modes, got {mode.name}")
        self.pooling_mode = mode

    def forward(self, input: Tensor, coordinates: Targets = None) -> SparseTensor:
        check_tensor(self, input)
        origin, samples = input._samples()
        key = coordinates._key if isinstance(coordinates, SparseTensor) else coordinates
        if key is not None and getattr(key, "name", None) != origin:
            raise ValueError("global pooling has a site for each sample and takes no others; leave coordinates out")
        count = input._manager._store.size(origin)
        out = reduce_rows(input._features.read(), samples, count, _reduction(self.pooling_mode))
        return SparseTensor._at(input._manager, origin, Features(out, own=True))

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode.name}"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each site of `input` the features that its sample has in the globally pooled `input_glob`."""

    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        check_tensor(self, input, SparseTensor)
        input._check_manager(input_glob, type(self).__name__)
        origin, samples = input._samples()
        if input_glob._key.name != origin:
            samples = input._manager._store.samples(input._places()[0], input_glob._key.name)
            if not is_compiling() and (max(input_glob.tensor_stride) > 0 or (samples < 0).any()):
                raise ValueError(
                    f"input_glob must be globally pooled, with a row for each sample; got {input_glob._key}"
                )
        spread = input_glob._features.read().index_select(0, samples)
        return input._like(Features(self._combine(input._features.read(), spread), own=True))

    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return spread


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return features + spread


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return features * spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, spread], 1)
