"""The sparse tensor, and the base of the layers that take one."""

import inspect
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from oddconv.base.checks import Ints, per_axis
from oddconv.base.memory import check_fits
from oddconv.ops.sites import submanifold
from oddconv.torch.engine import bridge, private, proxies
from oddconv.torch.sparse import timer
from oddconv.torch.sparse.options import ConvAlgo
from oddconv.torch.sparse.records import ImplicitGemmIndiceData as ImplicitGemmIndiceData
from oddconv.torch.sparse.records import IndiceData as IndiceData
from oddconv.torch.sparse.records import LayerRecord
from oddconv.torch.sparse.sites import Placement, same_values
from oddconv.torch.sparse_core import export

_COMPILER_SKIPS_SETTERS = torch.__version__ < "2.14"  # the first on which they were seen to run
_TIMER = timer.CUDAKernelTimer(False)


def _bookkeeping(
    grid: Tensor | None = None, voxel_num: Tensor | None = None, force_algo: ConvAlgo | None = None
) -> dict[str, Any]:
    return {
        "grid": grid,
        "voxel_num": voxel_num,
        "force_algo": force_algo,
        "thrust_allocator": None,
        "benchmark_record": {},
        "_timer": _TIMER,
    }


def _carried_along(name: str) -> Any:
    """An attribute that no layer reads. A result shares them all with its input, until one is assigned."""

    def assign(self: "SparseConvTensor", value: object) -> None:
        self._carried = {**self._carried, name: value}

    return property(lambda self: self._carried[name], assign)


def _switched_off(off: bool | None, refusal: str) -> Any:
    """An attribute that clients copy from tensor to tensor, and that may not be given another value."""

    def assign(self: "SparseConvTensor", value: object) -> None:
        if value is not None and value is not False:
            raise ValueError(refusal)

    return property(lambda self: off, assign)


def _size(name: str, value: Any) -> int:
    """An integer, which a traced model may know only as a symbol."""
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if is_compiling():
        return operator.index(value)
    try:
        if int(value) == value:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{name} must hold integers, got {value!r}")


class SpConvTensorMeta(type):
    """Under `torch.fx`, making a tensor of proxies is a node of the graph. Older compilers refuse a `__new__`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = proxies.node_for(cls, args, kwargs)
        return type.__call__(cls, *args, **kwargs) if node is None else node

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, which `__call__` would hide from `inspect` and `help`."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class SparseConvTensor(metaclass=SpConvTensorMeta):
    """A batch of sparse grids: a row of features for each occupied site.

    Args:
        features: [n, C].
        indices: [n, 1 + rank], int32 or int64. Each row is (batch, *position), in any order.
        spatial_shape: The grid's size on each axis, in the order of the positions.
        batch_size: The number of samples.
        indice_dict: What earlier layers noted under their `indice_key`.

    The first four are attributes that may be assigned; the next layer checks that they agree. `grid`, `voxel_num` and
    spconv's bookkeeping are only carried along. `permanent_thrust_allocator` and `force_algo` tune spconv's kernels and
    have no effect.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> x.dense().shape
    torch.Size([1, 4, 4, 4, 4])
    >>> x.replace_feature(x.features * 2).features[0].tolist()
    [2.0, 2.0, 2.0, 2.0]
    """

    grid = _carried_along("grid")
    voxel_num = _carried_along("voxel_num")
    force_algo = _carried_along("force_algo")
    thrust_allocator = _carried_along("thrust_allocator")
    benchmark_record = _carried_along("benchmark_record")
    _timer = _carried_along("_timer")
    benchmark = _switched_off(False, timer.REFUSAL)
    int8_scale = _switched_off(None, "int8_scale must be None: oddconv has no int8 layers")
    _sites: Placement | None = None
    _is_unseen = False  # set on a layer's result that goes straight into the next layer, and to no client

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: Any,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if benchmark or enable_timer:
            raise ValueError(timer.REFUSAL)
        self.features = features
        self._indices = indices
        self.spatial_shape = spatial_shape
        self.batch_size = batch_size
        self.spatial_shape, self.batch_size = self._extent()
        self._carried = _bookkeeping(grid, voxel_num, force_algo)
        self.indice_dict = {} if indice_dict is None else indice_dict
        if export.active() and isinstance(indices.shape[0], int):
            self._indices, self.features = export.any_rows(indices, features)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "indices": self.indices}
        del state["_indices"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of spconv and of the first release hold plain values for what are properties here."""
        self._carried = _bookkeeping()
        for name, value in state.items():
            setattr(self, name, value)

    @property
    def indices(self) -> Tensor:
        """The sites, [n, 1 + rank].

        Once they have been read, layers on a GPU check them for writes. So our own code reads `_indices`.
        """
        if self._sites is not None:
            self._sites.share()
        return self._indices

    @indices.setter
    def indices(self, value: Tensor) -> None:
        self._indices = value

    def _own_indices(self) -> Tensor:
        """`_indices`, for code that may be compiled. An older compiler notes an assignment, but runs no setter."""
        return self.indices if _COMPILER_SKIPS_SETTERS and is_compiling() else self._indices

    @property
    def _features(self) -> Tensor:
        """Where spconv keeps `features`. Clients assign it, also with more than two axes between layers."""
        return self.features

    @_features.setter
    def _features(self, value: Tensor) -> None:
        self.features = value

    def _extent(self) -> tuple[list[int], int]:
        """Check each attribute's form, and return the grid and the batch size as integers."""
        indices = self._own_indices()
        for name, value in (("features", self.features), ("indices", indices)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
            if value.dim() != 2:
                raise ValueError(f"{name} must have two axes, with a row for each site, got shape {tuple(value.shape)}")
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices must be int32 or int64, got {indices.dtype}; use indices.int()")
        shape = self.spatial_shape.tolist() if isinstance(self.spatial_shape, Tensor) else self.spatial_shape
        size = [_size("spatial_shape", value) for value in shape]
        if len(size) != indices.shape[1] - 1:
            raise ValueError(
                f"spatial_shape {size} needs indices with {len(size) + 1} columns (batch, then position), "
                f"got shape {tuple(indices.shape)}"
            )
        return size, _size("batch_size", self.batch_size)

    def _check_rows(self) -> None:
        rows = self.features.shape[0]
        sites = self._own_indices().shape[0]
        if is_compiling():
            if not export.active():
                private.expect(rows == sites)
        elif rows != sites:
            raise ValueError(f"features has {rows} rows but indices has {sites}; each site needs one row of features")

    def _current_sites(self, key: Hashable = None, infers: bool = False) -> Placement:
        """The sites as the attributes give them now, with the rulebooks that are still valid for them.

        `key` is the calling layer's `indice_key`, and `infers` says that no compiler is at work.
        """
        sites = self._sites
        features = self.features
        size = self.spatial_shape
        batch = self.batch_size
        if sites is not None and self._is_unseen:
            return sites
        usual = type(size) is list and type(batch) is int and type(features) is Tensor
        if sites is not None and usual and (infers or not is_compiling()) and len(shape := features.shape) == 2:
            if not sites.still_describes(self._indices, size, batch):
                sites = None
            elif shape[0] == sites.rows:
                return sites
        size, batch = self._extent()
        self._check_rows()
        if self._sites is None and isinstance(record := self.find_indice_pair(key), LayerRecord):
            sites = record.out_sites
        if sites is not None and sites.describes(self._own_indices(), size, batch):
            return sites
        return Placement.of(self.indices, size, batch)

    def _checked_sites(self) -> Placement:
        """`_current_sites`, after a rulebook has refused any index outside the grid."""
        sites = self._current_sites()
        if sites is not self._sites and not is_compiling():
            sites.follow(submanifold([1] * len(sites.size), [1] * len(sites.size)))
        return sites

    def _on(self, sites: Placement, features: Tensor, indice_dict: dict[Hashable, IndiceData]) -> "SparseConvTensor":
        return self._like(features, sites.indices, sites.size, sites.batch, indice_dict, sites)

    def _like(
        self,
        features: Tensor,
        indices: Tensor,
        size: Any,
        batch: Any,
        indice_dict: dict[Hashable, IndiceData],
        sites: Placement | None,
    ) -> "SparseConvTensor":
        """Attributes in their usual forms skip the constructor's checks, which the next layer makes anyway."""
        if is_compiling() or type(size) is not list or type(features) is not Tensor or features.dim() != 2:
            out = SparseConvTensor(features, indices, size, batch, indice_dict=indice_dict)
            out._carried = self._carried
            out._sites = sites
            return out
        return self._unchecked(features, indices, size, batch, indice_dict, sites)

    def _unchecked(
        self,
        features: Tensor,
        indices: Tensor,
        size: list[int],
        batch: Any,
        indice_dict: dict[Hashable, IndiceData],
        sites: Placement | None,
    ) -> "SparseConvTensor":
        out = object.__new__(SparseConvTensor)
        out.features = features
        out._indices = indices
        out.spatial_shape = size.copy()
        out.batch_size = batch
        out.indice_dict = indice_dict
        out._carried = self._carried
        out._sites = sites
        return out

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A new tensor with these features, on the same sites and with the same keys."""
        indices = self._own_indices()
        return self._like(feature, indices, self.spatial_shape, self.batch_size, self.indice_dict, self._sites)

    def shadow_copy(self) -> "SparseConvTensor":
        """A new tensor that shares this one's features, sites and keys."""
        return self.replace_feature(self.features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """The chosen rows, with no keys."""
        rows = self.features[valid_indices], self._own_indices()[valid_indices]
        return self._like(*rows, self.spatial_shape, self.batch_size, {}, None)

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        """What a layer noted under this `indice_key`, or None."""
        return None if key is None else self.indice_dict.get(key)

    @property
    def spatial_size(self) -> int:
        """The number of cells in one sample's grid."""
        return math.prod(self._extent()[0])

    @property
    def is_quantized(self) -> bool:
        return self.features.is_quantized

    def q_scale(self) -> float:
        return self.features.q_scale()

    def dequantize(self) -> "SparseConvTensor":
        return self.replace_feature(self.features.dequantize())

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The sites of `x` [N, *grid, C] at which any channel is not zero."""
        occupied = (x != 0).any(-1)
        return cls(x[occupied], occupied.nonzero().int().contiguous(), x.shape[1:-1], x.shape[0])

    def dense(self, channels_first: bool = True) -> Tensor:
        """The dense tensor, with zeros where there is no site: contiguous [N, C, *grid], or else [N, *grid, C].

        Of a site that repeats, the last row is kept. A site outside the grid is refused.
        """
        sites = self._checked_sites()
        channels = self.features.shape[1]
        if export.active():
            return export.to_dense(sites.sites.array, self.features, sites.batch, sites.size, channels_first)
        shape = (sites.batch, channels, *sites.size) if channels_first else (sites.batch, *sites.size, channels)
        if not is_compiling() and bridge.on_host(self.features):
            check_fits("the dense tensor", shape, self.features.element_size())
        return _scatter(sites, self.features, channels_first).view(shape)

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def _aligned(self, other: "SparseConvTensor | Tensor") -> Tensor:
        """The features of `other`, whose rows must stand for this tensor's sites."""
        if not isinstance(other, SparseConvTensor):
            return other
        mine = self._indices
        theirs = other._indices
        if mine is theirs or is_compiling():
            return other.features
        if mine.shape != theirs.shape or (bridge.on_host(mine) and not same_values(mine, theirs)):
            raise ValueError(
                f"the tensors have different indices, of shapes {tuple(mine.shape)} and {tuple(theirs.shape)}, so "
                "their rows do not line up; functional.sparse_add adds across different sites"
            )
        return other.features

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self.features + self._aligned(other))

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


def _scatter(sites: Placement, features: Tensor, channels_first: bool) -> Tensor:
    """The dense tensor, flat. Rows that lose their cell add zeros, so no count is needed."""
    coords = sites.sites.array.long()
    cells = math.prod(sites.size)
    batch = coords[:, 0]
    cell = coords[:, 1]
    for axis, size in enumerate(sites.size[1:], 2):
        cell = cell * size + coords[:, axis]
    if (inside := sites.check_inside()) is not None:
        # A compiler may put the check after the writes. `torch.jit.trace` drops it, so there the writes must fail.
        cell = torch.where(inside, cell, 0 if is_compiling() else sites.batch * cells)
    rows = torch.arange(coords.shape[0], device=coords.device)
    place = batch * cells + cell
    last = rows.new_full((sites.batch * cells,), -1).scatter_reduce_(0, place, rows, "amax")
    kept = torch.where((last[place] == rows)[:, None], features, 0)
    channels = torch.arange(features.shape[1], device=coords.device)
    if channels_first:
        elements = (batch * (features.shape[1] * cells) + cell)[:, None] + channels * cells
    else:
        elements = (place * features.shape[1])[:, None] + channels
    flat = features.new_zeros(sites.batch * cells * features.shape[1])
    return flat.scatter_add_(0, elements.flatten(), kept.flatten())


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of this shape, with `updates` at `indices` [..., k], which index its first k axes."""
    places = indices.reshape(-1, indices.shape[-1]).long().unbind(1)
    return updates.new_zeros(shape).index_put_(places, updates.reshape(-1, *shape[len(places) :]))


def expand_nd(ndim: int, val: Ints) -> list[int]:
    return list(per_axis("val", val, ndim, -1))


class SparseModule(nn.Module):
    """The base of modules that take a sparse tensor.

    A `SparseSequential` hands its subclasses the whole sparse tensor, and other modules only the features.
    """

    _sparse_unique_name = ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
