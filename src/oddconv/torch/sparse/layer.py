"""What convolution and pooling layers share: a window, a key, and the step from input sites to output sites.

The functions read only attributes that spconv's and mmcv's layers have too, so they can run those as well.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddconv.ops.checks import Ints, per_axis
from oddconv.torch.sparse.core import IndiceData, SparseConvTensor, SparseModule
from oddconv.torch.sparse.geometry import Geometry, geometry_of
from oddconv.torch.sparse.options import ConvAlgo
from oddconv.torch.sparse.sites import Sites

_VOXEL_COUNT = "max_num_voxels_during_training"


class WindowLayer(SparseModule):
    """The attributes have spconv's names, since its pickled models set them without calling `__init__`."""

    ndim: int

    def __init__(
        self,
        ndim: int,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        subm: bool,
        indice_key: Hashable,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        if ndim not in (1, 2, 3, 4):
            raise ValueError(f"ndim must be 1, 2, 3 or 4, got {ndim!r}")
        self.ndim, self.subm, self.indice_key, self.algo = ndim, subm, indice_key, algo or ConvAlgo.Native
        self.kernel_size = list(per_axis("kernel_size", kernel_size, ndim, 1))
        self.stride = list(per_axis("stride", stride, ndim, 1))
        self.padding = list(per_axis("padding", padding, ndim, 0))
        self.dilation = list(per_axis("dilation", dilation, ndim, 1))
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
            self._register_load_state_dict_pre_hook(self._load_weight_different_layout)  # type: ignore[no-untyped-call]

    def get_max_num_voxels(self) -> Tensor | None:
        """The most output sites so far, if `record_voxel_count` is set."""
        return self._buffers.get(_VOXEL_COUNT)

    def _load_weight_different_layout(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Let a checkpoint lack the voxel count. The name is that of the hook in spconv's pickled models."""
        if _VOXEL_COUNT in self._buffers:
            state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def extra_repr(self) -> str:
        names = ("kernel_size", "dilation") if self.subm else ("kernel_size", "stride", "padding", "dilation")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "indice_key"))


class Step(NamedTuple):
    """A layer's table, and the sites and keys of its output."""

    table: Tensor
    sites: Sites
    indice_dict: dict[Hashable, IndiceData]


def check_input(layer: Any, x: SparseConvTensor) -> None:
    if not isinstance(x, SparseConvTensor):
        kind = f"{type(x).__module__}.{type(x).__name__}"
        raise TypeError(f"{type(layer).__name__} takes an oddconv.torch.sparse.SparseConvTensor, got {kind}")
    if len(x.spatial_shape) != layer.ndim:
        raise ValueError(f"{type(layer).__name__} needs {layer.ndim} axes, but spatial_shape is {x.spatial_shape}")


def step(layer: Any, x: SparseConvTensor) -> Step:
    """Find or build the rulebook. Geometry decides what is reused; a key only pairs an inverse layer up."""
    key, geometry, records = getattr(layer, "indice_key", None), geometry_of(layer), x.indice_dict
    sites, record = x._current_sites(key), x.find_indice_pair(key)
    if geometry.kind == "inverse":
        partner = _partner(record, key, geometry)
        out_sites, table = sites.go_back(partner.geometry, partner.sites)
        return Step(table, out_sites, records)
    out_sites, table = sites.follow(geometry)
    if key is not None and (record is None or not layer.subm):
        records = {**records, key: IndiceData(geometry, sites, out_sites)}
    if (most := layer._buffers.get(_VOXEL_COUNT)) is not None:
        most.clamp_(min=out_sites.coords.shape[0])
    return Step(table, out_sites, records)


def _partner(record: IndiceData | None, key: Hashable, geometry: Geometry) -> IndiceData:
    if not isinstance(record, IndiceData) or record.is_subm:
        raise ValueError(
            f"indice_key {key!r} of an inverse layer must be the key of a strided, transposed or pooling layer "
            "that this tensor has passed through"
        )
    if record.geometry.kernel_size != geometry.kernel_size:
        raise ValueError(
            f"an inverse layer has kernel_size {geometry.kernel_size}, but its partner under indice_key {key!r} has "
            f"{record.geometry.kernel_size}; they must be equal"
        )
    return record
