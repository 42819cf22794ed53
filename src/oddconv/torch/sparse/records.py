"""What a sparse tensor's `indice_dict` holds."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oddconv.ops.sites import Geometry
from oddconv.torch.sparse import pairs
from oddconv.torch.sparse.options import ConvAlgo
from oddconv.torch.sparse.sites import Placement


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
    voxel_num: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "geometry" in state:  # the first release stored its layers' records under this name
            self.__class__ = LayerRecord
        vars(self).update(state)

    @property
    def pair_fwd(self) -> Tensor:
        """[taps, outputs]: the input row that each tap of each output reads, or -1."""
        rows = self.indices.shape[0], self.out_indices.shape[0]
        return pairs.table_of(self.indice_pairs, self.indice_pair_num, *rows, self.is_subm)

    @property
    def pair_bwd(self) -> Tensor:
        """[taps, inputs]: the output row that reads each input through each tap, or -1."""
        return pairs.reverse(self.pair_fwd, self.indices.shape[0])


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
    masks: list[Any]
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    algo: ConvAlgo
    ksize: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    in_voxel_num: Any = None
    out_voxel_num: Any = None


class LayerRecord(IndiceData):
    """A layer's geometry, and the sites on both sides of it.

    spconv's fields are computed from those when they are read. No layer reads them, so they refuse assignment.
    """

    def __init__(self, geometry: Geometry, sites: Placement, out_sites: Placement) -> None:
        self.geometry, self.sites, self.out_sites = geometry, sites, out_sites

    def _table(self) -> Tensor:
        table: Tensor = self.sites.follow(self.geometry)[0].array
        return table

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
    pair_fwd = property(lambda self: self._table().clone())
    indice_pairs = property(lambda self: pairs.pairs_of(self._table(), self.sites.indices.shape[0], self.is_subm))
    indice_pair_num = property(lambda self: pairs.counts_of(self._table(), self.is_subm))
