"""What convolution and pooling layers share: a window, a key, and the step from input sites to output sites."""

from collections.abc import Hashable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import Ints, per_axis
from oddconv.ops.rulebook import centre_tap
from oddconv.ops.spread import spread, spreads
from oddconv.ops.table import Rulebook
from oddconv.torch.engine import private
from oddconv.torch.sparse import pairs
from oddconv.torch.sparse.core import SparseConvTensor, SparseModule
from oddconv.torch.sparse.geometry import VOXEL_COUNT, Geometry, LayerSettings, Windowed
from oddconv.torch.sparse.options import Activation, ConvAlgo
from oddconv.torch.sparse.records import ImplicitGemmIndiceData, IndiceData, LayerRecord
from oddconv.torch.sparse.sites import Placement, build
from oddconv.torch.sparse_core.every_row import Duplicates, MayRepeat
from oddconv.torch.sparse_core.tilings import FullWindows

Records: TypeAlias = dict[Hashable, IndiceData]


class Convolving(Windowed, Protocol):
    """A sparse convolution of ours, of spconv or of mmcv. The last two attributes are spconv's."""

    in_channels: int
    out_channels: int
    conv1x1: bool

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor | None: ...
    @property
    def act_type(self) -> Activation: ...
    @property
    def act_alpha(self) -> float: ...


class WindowLayer(SparseModule):
    """The base of convolution and pooling layers.

    The attributes have spconv's names, since its pickled models set them without calling `__init__`.
    """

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
        self.ndim = ndim
        self.subm = subm
        self.indice_key = indice_key
        self.algo = algo or ConvAlgo.Native
        self.kernel_size = list(per_axis("kernel_size", kernel_size, ndim, 1))
        self.stride = list(per_axis("stride", stride, ndim, 1))
        self.padding = list(per_axis("padding", padding, ndim, 0))
        self.dilation = list(per_axis("dilation", dilation, ndim, 1))
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
            private.before_loading(self, self._load_weight_different_layout)

    def get_max_num_voxels(self) -> Tensor | None:
        """The most output sites so far, if `record_voxel_count` is set."""
        return private.buffers(self).get(VOXEL_COUNT)

    def _load_weight_different_layout(self, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
        """Let a checkpoint lack the voxel count. The name is that of the hook in spconv's pickled models."""
        if VOXEL_COUNT in private.buffers(self):
            state_dict.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def extra_repr(self) -> str:
        names = ("kernel_size", "dilation") if self.subm else ("kernel_size", "stride", "padding", "dilation")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "indice_key"))


def by_tap(weight: Tensor) -> Tensor:
    """View a weight in spconv 2's layout as [taps, C / groups, M]."""
    return weight.flatten(1, -2).permute(1, 2, 0)


def check_input(layer: LayerSettings, x: SparseConvTensor, channels: int | None = None) -> None:
    if not isinstance(x, SparseConvTensor):
        kind = f"{type(x).__module__}.{type(x).__name__}"
        remedy = "; have the tracer's is_leaf_module accept this layer" if isinstance(x, torch.fx.Proxy) else ""
        raise TypeError(f"{layer.title} takes an oddconv.torch.sparse.SparseConvTensor, got {kind}{remedy}")
    if len(x.spatial_shape) != (rank := len(layer.geometry.kernel_size)):
        raise ValueError(f"{layer.title} needs {rank} axes, but spatial_shape is {x.spatial_shape}")
    if channels is not None and x.features.shape[-1] != channels:
        raise ValueError(f"features of shape {tuple(x.features.shape)} must have in_channels={channels}")


class Step:
    """One call's way from the sites of `x` to its output's: the `Route` that `convolve` follows.

    Geometry decides what is reused. A key only pairs an inverse layer up, or names pairs that a client made.
    """

    sites: Placement  # the output's, once `table` or `tiling` has found them
    records: Records  # the output's `indice_dict`, likewise

    def __init__(self, layer: LayerSettings, x: SparseConvTensor, infers: bool = False) -> None:
        """`infers` says that `may_fuse()` holds, so that nobody need ask again whether a graph is being recorded."""
        self.layer = layer
        self.x = x
        self.infers = infers
        self.may_tile = layer.geometry.kind == "transposed"

    def table(self) -> tuple[Rulebook, Duplicates]:
        _, geometry, key, most_voxels = self.layer
        sites = self.x._current_sites(key, self.infers)
        records = self.x.indice_dict
        record = None if key is None else records.get(key)
        self.records = records
        if geometry.kind == "inverse":
            partner = _partner(record, key, geometry)
            if not isinstance(partner, LayerRecord):
                rulebook, self.sites = _back_along_pairs(sites, partner)
                return rulebook, None
            rulebook, self.sites = sites.back(partner.geometry, partner.sites)
        elif type(record) is IndiceData and _is_for(record, geometry, sites):
            rows = sites.rows
            table, repeats = pairs.table_of(record.indice_pairs, record.indice_pair_num, rows, rows, subm=True)
            self.sites = sites
            return Rulebook(table), repeats
        else:
            rulebook, self.sites = sites.follow(geometry)
            if key is not None or most_voxels is not None:
                self.records = _noted(self.layer, records, sites, self.sites)
        return rulebook, self._may_repeat(rulebook, sites)

    def tiling(self) -> FullWindows | None:
        geometry = self.layer.geometry
        if not spreads(geometry):
            return None
        sites = self.x._current_sites(self.layer.key, self.infers)
        made = spread(sites.sites, geometry, build, sites.sites.array.new_tensor)
        self.sites = Placement(made.sites)
        self.records = _noted(self.layer, self.x.indice_dict, sites, self.sites)
        return FullWindows(made.own, made.rows, self._may_repeat(made.own, sites))

    def out_rows(self) -> int:
        rows: int = self.sites.sites.array.shape[0]
        return rows

    def _may_repeat(self, rulebook: Rulebook, sites: Placement) -> MayRepeat | None:
        """The input's sites, unless they are known to be distinct.

        A graph that is being recorded must also serve inputs that are unlike its example.
        """
        if sites.sites.made_by_layer:
            return None
        is_eager = self.infers or not (is_compiling() or private.tracing())
        if is_eager and rulebook.has_distinct_sources:
            return None
        geometry = self.layer.geometry
        return MayRepeat(sites.sites, centre_tap(geometry.kind, geometry.kernel_size))


def _is_for(record: IndiceData, geometry: Geometry, sites: Placement) -> bool:
    """Whether a client's record has pairs for this submanifold layer on these sites. It may have pruned them."""
    if geometry.kind != "submanifold" or not record.is_subm:
        return False
    same_window = (tuple(record.ksize), tuple(record.dilation)) == (geometry.kernel_size, geometry.dilation)
    return same_window and torch.equal(record.indices, sites.sites.array)


def _noted(layer: LayerSettings, records: Records, sites: Placement, out_sites: Placement) -> Records:
    """The output's `indice_dict`, with this layer under its key. It also updates the layer's voxel count."""
    _, geometry, key, most_voxels = layer
    if most_voxels is not None:
        most_voxels.clamp_(min=out_sites.sites.array.shape[0])
    if key is not None and (key not in records or geometry.kind != "submanifold"):
        return {**records, key: LayerRecord(geometry, sites, out_sites)}
    return records


def _partner(record: IndiceData | None, key: Hashable, geometry: Geometry) -> IndiceData:
    if not isinstance(record, (IndiceData, ImplicitGemmIndiceData)) or record.is_subm:
        raise ValueError(
            f"indice_key {key!r} of an inverse layer must be the key of a strided, transposed or pooling layer "
            "that this tensor has passed through"
        )
    if tuple(record.ksize) != geometry.kernel_size:
        raise ValueError(
            f"an inverse layer has kernel_size {geometry.kernel_size}, but its partner under indice_key {key!r} has "
            f"{tuple(record.ksize)}; they must be equal"
        )
    return record


def _back_along_pairs(sites: Placement, partner: IndiceData) -> tuple[Rulebook, Placement]:
    """An inverse layer's step where its partner was not ours, so that only the pairs say what it did."""
    if (rows := sites.indices.shape[0]) != (expected := partner.out_indices.shape[0]):
        raise ValueError(f"an inverse layer got {rows} sites, but its partner made {expected}; they must be the same")
    return Rulebook(partner.pair_bwd), Placement.of(partner.indices, partner.spatial_shape, sites.batch)
