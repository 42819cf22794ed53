"""Local, transposed and global pooling, and the layers that bring a pooled sample back to its sites."""

import math

import torch
from torch.compiler import is_compiling

from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.ops.sparse_pool import Mode
from oddconv.torch.minkowski import lookups, wide_pooling
from oddconv.torch.minkowski.base import Tensor, check_tensor
from oddconv.torch.minkowski.keys import Name
from oddconv.torch.minkowski.layer import MinkowskiModuleBase, Targets, WindowLayer
from oddconv.torch.minkowski.options import BroadcastMode, PoolingMode, member
from oddconv.torch.minkowski.reductions import gather_rows, reduce_rows, widened
from oddconv.torch.minkowski.regions import FEW_TAPS, Box, KernelGenerator, PerAxis, cell_box
from oddconv.torch.minkowski.store import Store
from oddconv.torch.minkowski.tensors import SparseTensor
from oddconv.torch.sparse_core import custom_ops, export

_MODES: dict[str, Mode] = {"SUM": "sum", "AVG": "average", "MAX": "max"}
_FEW_IN_A_CELL = 4**3  # places, up to which a table of them all is quicker than a row for each site
_SMALL_TABLE = 2**22  # entries


def _reduction(mode: PoolingMode) -> Mode:
    return _MODES[mode.name.split("_")[1]]


class MinkowskiPoolingBase(WindowLayer):
    """The base of local pooling. Only stored sites take part, and an output with none is zero."""

    pooling_mode: PoolingMode

    def forward(self, input: SparseTensor, coordinates: Targets = None) -> SparseTensor:
        self._check(input)
        name = self._output(input, coordinates)
        out = self._pool(input._features, input._manager._store, input._key.name, name)
        return SparseTensor._at(input._manager, name, out)

    def _pool(self, features: torch.Tensor, store: Store, name: Name, out: Name) -> torch.Tensor:
        """A small window has a table of taps by outputs. A large one's would be nearly empty, and is never made."""
        window = self.kernel_generator
        mode = _reduction(self.pooling_mode)
        fine, coarse = (out, name) if self.is_transpose else (name, out)
        boxes: list[Box] = []
        if window.kernel_size == window.kernel_stride and min(coarse[0]) > 0:
            cell = cell_box(coarse[0], store[fine].spacing)
            if not _suits_a_table(math.prod(cell.taps), _FEW_IN_A_CELL, features, store.size(out)):
                if store.has_cells(coarse):
                    return self._by_cell(features, store.cells_of(fine, coarse), store.size(coarse))
                boxes = [Box(cell.first, (1,) * self.dimension, coarse[0])]
        elif not _suits_a_table(window.kernel_volume, FEW_TAPS, features, store.size(out)) and min(fine[0]) > 0:
            boxes = window.boxes(fine[0])
        if boxes and lookups.can_read():
            boxes = [box.mirrored() for box in boxes] if self.is_transpose else boxes
            wide: torch.Tensor = wide_pooling.pool(_floats(features), store[name].sites, store[out].sites, boxes, mode)
            return wide
        table = store.rulebook(name, out, window, self.is_transpose, pools=True)
        if export.active():
            return export.sparse_pool(features, table.array, mode, table.array.shape[1])
        pooled: torch.Tensor = custom_ops.sparse_pool({"features": features, "table": table}, {"mode": mode})
        return pooled

    def _by_cell(self, features: torch.Tensor, cells: torch.Tensor, count: int) -> torch.Tensor:
        """`cells` has the row of each fine site's cell among the `count` coarse sites, or -1."""
        cells = torch.where(cells < 0, count, cells)
        if self.is_transpose:
            return gather_rows(with_zero_row(_floats(features), features.dtype), cells)
        return reduce_rows(_floats(features), cells, count + 1, _reduction(self.pooling_mode))[:-1]


def _suits_a_table(taps: int, few: int, features: torch.Tensor, outputs: int) -> bool:
    """Whether the taps are few, or their table small all the same. A gradient needs one of taps by inputs too."""
    if taps <= few or taps > wide_pooling.LISTED_TAPS or lookups.is_recorded():
        return taps <= few
    return taps * max(outputs, len(features) * features.requires_grad) <= _SMALL_TABLE


def _floats(features: torch.Tensor) -> torch.Tensor:
    if not features.is_floating_point():
        raise TypeError(f"pooling needs floating-point features, got {features.dtype}; convert them with float()")
    return features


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
    """The sum over each window's stored sites: features [n, C] to [m, C], at the sites of `MinkowskiMaxPooling`.

    Args:
        kernel_size: One size, or one for each axis, as are the next two.
        stride: The factor by which the tensor stride grows.
        dilation: The distance between taps, in units of the input's tensor stride.
        kernel_generator: A window to use in the place of those three.
        dimension: The number of spatial axes, 1 to 4.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiSumPooling(2, stride=2, dimension=3)(x).F[:, 0].tolist()
    [1.0, 2.0]
    """

    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(_LocalPooling):
    """The mean over each window's stored sites: features [n, C] to [m, C], at the sites of `MinkowskiMaxPooling`.

    Args:
        kernel_size: One size, or one for each axis, as are the next two.
        stride: The factor by which the tensor stride grows.
        dilation: The distance between taps, in units of the input's tensor stride.
        kernel_generator: A window to use in the place of those three.
        dimension: The number of spatial axes, 1 to 4.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiAvgPooling(2, stride=2, dimension=3)(x).F[:, 0].tolist()
    [1.0, 1.0]
    """

    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(_LocalPooling):
    """Sparse max pooling: features [n, C] to [m, C], at the sites that a `MinkowskiConvolution` would give.

    Only stored sites take part. If the kernel equals the stride on every axis, the window is the cell that the output
    site was floored from.

    Args:
        kernel_size: One size, or one for each axis, as are the next two.
        stride: The factor by which the tensor stride grows.
        dilation: The distance between taps, in units of the input's tensor stride.
        kernel_generator: A window to use in the place of those three.
        dimension: The number of spatial axes, 1 to 4.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiMaxPooling(2, stride=2, dimension=3)(x).C.tolist()
    [[0, -2, 2, 2], [0, 0, 0, 0]]
    """

    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Unpooling: features [m, C] to [n, C], on the sites that a `MinkowskiConvolutionTranspose` would give.

    Each input site adds its features to all its taps.

    Args:
        kernel_size: One size, or one for each axis, as are the next two.
        stride: The factor by which the tensor stride shrinks.
        dilation: The distance between taps, in units of the output's tensor stride.
        kernel_generator: A window to use in the place of those three.
        expand_coordinates: Whether to make new sites, at every tap of every input site.
        dimension: The number of spatial axes, 1 to 4.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> coarse = ME.MinkowskiSumPooling(2, stride=2, dimension=3)(x)
    >>> ME.MinkowskiPoolingTranspose(2, stride=2, dimension=3)(coarse).F[:, 0].tolist()
    [2.0, 2.0, 1.0]
    """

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
    """Pools each sample into one row, [n, C] to [samples, C], by default by the mean.

    The rows are in ascending order of sample, at the origin and with a tensor stride of 0.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiGlobalPooling()(x).F.tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """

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
        out = reduce_rows(input._features, samples, count, _reduction(self.pooling_mode))
        return SparseTensor._at(input._manager, origin, out)

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode.name}"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """The sum over each sample's sites: features [n, C] to [samples, C], in ascending order of sample.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiGlobalSumPooling()(x).F.tolist()
    [[3.0, 3.0, 3.0, 3.0]]
    """

    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """The mean over each sample's sites: features [n, C] to [samples, C], in ascending order of sample.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiGlobalAvgPooling()(x).F.tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """The maximum over each sample's sites: features [n, C] to [samples, C], in ascending order of sample.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiGlobalMaxPooling()(x).F.tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """

    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each site of `input` the features that its sample has in the globally pooled `input_glob`.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiBroadcast()(x, ME.MinkowskiGlobalSumPooling()(x)).F[:, 0].tolist()
    [3.0, 3.0, 3.0]
    """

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
        out = self._combine(input._features, input_glob._features, samples)
        return input._like(out)

    def _combine(self, features: torch.Tensor, pooled: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        return gather_rows(pooled, samples)


class MinkowskiBroadcastBase(MinkowskiBroadcast):
    """Adds a sample's pooled features to each of its sites, or multiplies by them, as `operation_type` says."""

    operation_type: BroadcastMode

    def __init__(self, operation_type: BroadcastMode | None = None) -> None:
        super().__init__()
        if operation_type is not None or not hasattr(self, "operation_type"):
            self.operation_type = member("operation_type", operation_type, BroadcastMode)

    def _combine(self, features: torch.Tensor, pooled: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        if self.operation_type == BroadcastMode.ELEMENTWISE_ADDITON:
            return features + gather_rows(pooled, samples)
        factors = widened(pooled) if pooled.requires_grad else pooled  # their gradient is a sum of products
        return (features * factors.index_select(0, samples)).to(torch.promote_types(features.dtype, pooled.dtype))


class MinkowskiBroadcastAddition(MinkowskiBroadcastBase):
    """Adds each sample's pooled features [samples, C] to those of its sites [n, C].

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiBroadcastAddition()(x, ME.MinkowskiGlobalSumPooling()(x)).F[0].tolist()
    [4.0, 4.0, 4.0, 4.0]
    """

    operation_type = BroadcastMode.ELEMENTWISE_ADDITON


class MinkowskiBroadcastMultiplication(MinkowskiBroadcastBase):
    """Multiplies the features of each site [n, C] by its sample's pooled ones [samples, C].

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiBroadcastMultiplication()(x, ME.MinkowskiGlobalSumPooling()(x)).F[0].tolist()
    [3.0, 3.0, 3.0, 3.0]
    """

    operation_type = BroadcastMode.ELEMENTWISE_MULTIPLICATION


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Appends each sample's pooled features [samples, G] to those of its sites, giving [n, C + G].

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiBroadcastConcatenation()(x, ME.MinkowskiGlobalSumPooling()(x)).F[0].tolist()
    [1.0, 1.0, 1.0, 1.0, 3.0, 3.0, 3.0, 3.0]
    """

    def _combine(self, features: torch.Tensor, pooled: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, gather_rows(pooled, samples)], 1)
