"""What a sparse tensor's `indice_dict` holds."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddconv.base.checks import Array
from oddconv.ops.rulebook import centre_tap
from oddconv.ops.sites import Geometry
from oddconv.torch.engine import private
from oddconv.torch.sparse import pairs, pickles
from oddconv.torch.sparse.options import ConvAlgo
from oddconv.torch.sparse.sites import Placement
from oddconv.torch.sparse_core.repeats import first_rows


@dataclass(eq=False, repr=False)
class IndiceData:
    """spconv's record of a layer's pairs, as a client's own layer makes it. Ours leave a `LayerRecord`."""

    out_indices: Tensor
    indices: Tensor
    indice_pairs: Tensor
    indice_pair_num: Tensor
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    algo: ConvAlgo
    ksize: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    voxel_num: Tensor | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if pickles.is_layer_record(state):
            self.__class__ = LayerRecord
        vars(self).update(state)

    @property
    def pair_fwd(self) -> Tensor:
        """[taps, outputs]: the first input row that each tap of each output reads, or -1."""
        rows = self.indices.shape[0], self.out_indices.shape[0]
        return pairs.table_of(self.indice_pairs, self.indice_pair_num, *rows, self.is_subm)[0]

    @property
    def pair_bwd(self) -> Tensor:
        """[taps, inputs]: the first output row that reads each input through each tap, or -1."""
        rows = self.out_indices.shape[0], self.indices.shape[0]
        return pairs.table_of(self.indice_pairs.flip(0), self.indice_pair_num, *rows, self.is_subm)[0]


@dataclass(eq=False, repr=False)
class ImplicitGemmIndiceData:
    """The record of spconv's GPU kernels. No layer of ours makes one, but a tensor that spconv pickled may hold one."""

    out_indices: Tensor
    indices: Tensor
    pair_fwd: Tensor
    pair_bwd: Tensor
    pair_mask_fwd_splits: list[Tensor]
    pair_mask_bwd_splits: list[Tensor]
    mask_argsort_fwd_splits: list[Tensor]
    mask_argsort_bwd_splits: list[Tensor]
    masks: list[Array]
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    algo: ConvAlgo
    ksize: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    in_voxel_num: Tensor | None = None
    out_voxel_num: Tensor | None = None


class LayerRecord(IndiceData):
    """A layer's geometry, and the sites on both sides of it.

    spconv's fields are computed from those when they are read. No layer reads them, so they refuse assignment.
    """

    def __init__(self, geometry: Geometry, sites: Placement, out_sites: Placement) -> None:
        self.geometry = geometry
        self.sites = sites
        self.out_sites = out_sites

    def _whole(self) -> tuple[Tensor, Tensor, int]:
        """The table, and what adds the rows that it leaves out: the first row at each row's site, and the centre."""
        centre = centre_tap(self.geometry.kind, self.geometry.kernel_size)
        rulebook = self.sites.follow(self.geometry)[0]
        coords = self.sites.sites.array
        is_distinct = rulebook.has_distinct_sources and not private.tracing()
        firsts = torch.arange(coords.shape[0], device=coords.device) if is_distinct else first_rows(coords)
        return rulebook.array, firsts, centre

    def native_pairs(self) -> tuple[Tensor, Tensor]:
        """`indice_pairs` and `indice_pair_num`."""
        return pairs.of_layer(*self._whole())

    indices = property(lambda self: self.sites.share())
    out_indices = property(lambda self: self.out_sites.share())
    spatial_shape = property(lambda self: list(self.sites.size))
    out_spatial_shape = property(lambda self: list(self.out_sites.size))
    is_subm = property(lambda self: self.geometry.kind == "submanifold")
    algo = property(lambda self: ConvAlgo.Native)
    ksize = property(lambda self: list(self.geometry.kernel_size))
    stride = property(lambda self: list(self.geometry.stride))
    dilation = property(lambda self: list(self.geometry.dilation))
    padding = property(lambda self: list(self.geometry.padding))
    pair_fwd = property(lambda self: self.sites.follow(self.geometry)[0].array.clone())
    pair_bwd = property(lambda self: pairs.readers(*self._whole()))
    indice_pairs = property(lambda self: self.native_pairs()[0])
    indice_pair_num = property(lambda self: self.native_pairs()[1])
