"""`SparseTensor`, whose rows are distinct sites, and `TensorField`, whose rows are points. Each makes the other."""

import torch
from torch.compiler import is_compiling

from oddconv.ops.indices import Indices
from oddconv.torch.minkowski import grids, lookups
from oddconv.torch.minkowski.base import Arithmetic, Tensor, check_features
from oddconv.torch.minkowski.keys import CoordinateMapKey, Name
from oddconv.torch.minkowski.manager import CoordinateManager, default_manager
from oddconv.torch.minkowski.options import GPUMemoryAllocatorType, MinkowskiAlgorithm, member
from oddconv.torch.minkowski.options import SparseTensorQuantizationMode as Mode
from oddconv.torch.minkowski.reductions import Reduction, fractional, gather_rows, like_fractions_of, reduce_rows
from oddconv.torch.minkowski.regions import PerAxis, corner_offsets, sizes
from oddconv.torch.sparse_core import export

_REDUCTIONS: dict[Mode, Reduction] = {
    Mode.RANDOM_SUBSAMPLE: "first",
    Mode.UNWEIGHTED_AVERAGE: "average",
    Mode.UNWEIGHTED_SUM: "sum",
    Mode.MAX_POOL: "max",
}


def _reduction(mode: Mode) -> Reduction:
    if member("quantization_mode", mode, Mode) not in _REDUCTIONS:
        raise ValueError(f"quantization_mode must be one of {[known.name for known in _REDUCTIONS]}, got {mode.name}")
    return _REDUCTIONS[mode]


def _arguments(
    features: torch.Tensor,
    coordinates: torch.Tensor | None,
    tensor_stride: PerAxis,
    key: CoordinateMapKey | None,
    manager: CoordinateManager | None,
    device: torch.device | str | int | None,
) -> tuple[torch.Tensor, torch.Tensor | None, CoordinateManager]:
    """Those of either constructor, checked and on their device."""
    if manager is not None and not isinstance(manager, CoordinateManager):
        raise TypeError(f"coordinate_manager must be a CoordinateManager, got {type(manager).__name__}")
    if device is not None and isinstance(features, torch.Tensor):
        features = features.to(device)
    if coordinates is None and isinstance(key, CoordinateMapKey) and manager is not None:
        if sizes("tensor_stride", tensor_stride, manager.D, minimum=0) not in (key.name[0], (1,) * manager.D):
            raise ValueError(f"tensor_stride {tensor_stride} contradicts the {key}; leave it out")
        return features, None, manager
    if coordinates is None or key is not None:
        raise ValueError("give either coordinates, or else a CoordinateMapKey together with its coordinate_manager")
    dimension = lookups.check_coordinates("coordinates", coordinates)
    coordinates = coordinates if device is None else coordinates.to(device)
    check_features(features, coordinates)
    if export.active() and isinstance(coordinates.shape[0], int):
        coordinates, features = export.any_rows(coordinates, features)
    return features, coordinates, manager or default_manager(dimension)


class SparseTensor(Tensor):
    """A batch of sparse grids with no bounds: a row of features for each distinct site.

    Args:
        features: [n, C], read back as `.F`.
        coordinates: [n, 1 + D], read back as `.C`. Each row is (batch, *position); positions may be negative.
        tensor_stride: The distance between neighbouring sites.
        coordinate_map_key: In the place of `coordinates`, the key of sites that `coordinate_manager` holds.
        coordinate_manager: Holds the sites and their rulebooks. Tensors must share one to be combined.
        quantization_mode: How the rows of a site that repeats are merged. By default the first is kept.
        allocator_type: Has no effect.
        minkowski_algorithm: Has no effect.
        requires_grad: If given, it is set on the features.
        device: If given, features and coordinates are moved there.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> (x + x).F[0].tolist(), x.C.shape
    ([2.0, 2.0, 2.0, 2.0], torch.Size([3, 4]))
    """

    _is_field = False
    quantization_mode = Mode.RANDOM_SUBSAMPLE
    unique_index: torch.Tensor  # only if it was built from coordinates, as is the next
    inverse_mapping: torch.Tensor

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        self.quantization_mode = member("quantization_mode", quantization_mode, Mode)
        features, coordinates, self._manager = _arguments(
            features, coordinates, tensor_stride, coordinate_map_key, coordinate_manager, device
        )
        if coordinates is None:
            assert coordinate_map_key is not None
            self._key = coordinate_map_key
            self._F = features
        else:
            self._key, (self.unique_index, self.inverse_mapping) = self._manager.insert_and_map(
                coordinates, tensor_stride
            )
            self._features = self._merged(features)
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    def _merged(self, features: torch.Tensor) -> torch.Tensor:
        """A copy of the features, with the rows of each site merged."""
        mode = self.quantization_mode
        count = self.unique_index.shape[0]
        how = "first" if mode is Mode.NO_QUANTIZATION else _reduction(mode)
        if not lookups.is_recorded() and count == len(features):
            return features.clone(memory_format=torch.contiguous_format)
        if mode is Mode.NO_QUANTIZATION and not lookups.is_recorded():
            raise ValueError(f"NO_QUANTIZATION needs distinct coordinates, but {len(features)} rows are {count} sites")
        if how == "first":
            return features.index_select(0, self.unique_index)
        return reduce_rows(features, self.inverse_mapping, count, how)

    @staticmethod
    def _at(manager: CoordinateManager, name: Name, features: torch.Tensor) -> "SparseTensor":
        """A layer's result, which needs none of the constructor's checks."""
        out = object.__new__(SparseTensor)
        out._manager = manager
        out._key = CoordinateMapKey(*name)
        out._features = features
        return out

    def _like(self, features: torch.Tensor) -> "SparseTensor":
        out = object.__new__(SparseTensor)
        out._manager = self._manager
        out._key = self._key
        out._features = features
        return out

    def _places(self) -> tuple[Indices, Indices]:
        found = self._manager._store[self._key.name]
        return found.sites, found.root

    def _get_coordinates(self) -> torch.Tensor:
        return self._manager.get_coordinates(self._key)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._key

    def _on_the_union(self, other: "SparseTensor", function: Arithmetic, sign: str) -> "SparseTensor":
        """A site of this tensor alone keeps its features. At a site of the other alone, this one counts as zero."""
        store = self._manager._store
        first = self._features
        second = other._features
        if second.shape[1] not in (1, first.shape[1]):
            raise ValueError(f"{sign} needs tensors with the same channels, got {first.shape[1]} and {second.shape[1]}")
        name, (mine, theirs) = store.union([self._key.name, other._key.name])
        first = first.to(torch.promote_types(first.dtype, second.dtype))
        out = first.new_zeros(store.size(name), first.shape[1]).index_copy(0, mine, first)
        out = out.index_copy(0, theirs, function(out.index_select(0, theirs), second))
        return SparseTensor._at(self._manager, name, out)

    def dense(
        self,
        shape: torch.Size | None = None,
        min_coordinate: torch.Tensor | int | None = None,
        contract_stride: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The dense tensor [B, C, *grid], its least position, and the tensor stride. `shape[1]` is not read."""
        coords = self._places()[0].array
        stride = self._key.name[0]
        out, least = grids.to_dense(coords, self._features, stride, shape, min_coordinate, contract_stride)
        return out, least, torch.tensor(stride, dtype=torch.int32)

    def sparse(
        self,
        min_coords: torch.Tensor | None = None,
        max_coords: torch.Tensor | None = None,
        contract_coords: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """One of PyTorch's COO tensors [B, *grid, C], its least position, and the tensor stride."""
        coords = self._places()[0].array
        stride = self._key.name[0]
        out, least = grids.to_coo(coords, self.features, stride, min_coords, max_coords, contract_coords)
        return out, least, torch.tensor(stride, dtype=torch.int32)

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """Interpolate features [q, C] multilinearly at points [q, 1 + D], which get no gradient."""
        return self._manager._corners(self._key, query_coordinates).blend(self._features)

    def interpolate(self, X: "TensorField") -> "TensorField":
        """`features_at_coordinates` at a field's points, as a field."""
        if not isinstance(X, TensorField):
            raise TypeError(f"interpolate takes a TensorField, got {type(X).__name__}")
        return X._with(self.features_at_coordinates(X.coordinates))

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """For each point of a field, or each row that a tensor was built from, the features of its site."""
        if not isinstance(X, Tensor):
            raise TypeError(f"slice takes a TensorField or a SparseTensor, got {type(X).__name__}")
        if X.quantization_mode not in (Mode.RANDOM_SUBSAMPLE, Mode.UNWEIGHTED_AVERAGE):
            raise ValueError(f"slice undoes RANDOM_SUBSAMPLE or UNWEIGHTED_AVERAGE, not {X.quantization_mode.name}")
        if isinstance(X, TensorField):
            if X._manager is not self._manager:
                raise ValueError(
                    "slice needs a field with this tensor's coordinate manager, such as the one it came from"
                )
            return X._with(gather_rows(self._features, X.inverse_mapping(self._key)))
        self._check_key(X, "slice")
        if not hasattr(X, "inverse_mapping"):
            raise ValueError("slice needs the SparseTensor that was built from the points, not a layer's result")
        features = gather_rows(self._features, X.inverse_mapping)
        coords = self.coordinates.index_select(0, X.inverse_mapping)
        return TensorField(features, coords, coordinate_manager=self._manager, quantization_mode=self.quantization_mode)

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """`slice`, with the points' own features after this tensor's."""
        sliced = self.slice(X)
        own = X._features
        own = own if isinstance(X, TensorField) else gather_rows(own, X.inverse_mapping)
        return sliced._with(torch.cat([sliced.features, own], 1))


class TensorField(Tensor):
    """A batch of point clouds: `features` [n, C] at `coordinates` [n, 1 + D], which may be fractions and may repeat.

    The arguments are those of `SparseTensor`. `sparse` merges the points into voxels, by default by their average, and
    `SparseTensor.slice` brings a result back to the points.

    >>> points = torch.tensor([[0, 0.2, 0.2, 0.2], [0, 0.7, 0.7, 0.7], [0, 3.5, 0.0, 0.0]])
    >>> field = TensorField(torch.ones(3, 4), points)
    >>> voxels = field.sparse()
    >>> voxels.C.tolist(), voxels.slice(field).F.shape
    ([[0, 0, 0, 0], [0, 3, 0, 0]], torch.Size([3, 4]))
    """

    _is_field = True

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        _reduction(quantization_mode)
        self.quantization_mode = quantization_mode
        features, self._C, self._manager = _arguments(
            features, coordinates, tensor_stride, coordinate_field_map_key, coordinate_manager, device
        )
        if self._C is None:
            assert coordinate_field_map_key is not None
            self._key = coordinate_field_map_key
        else:
            self._key = self._manager.insert_field(self._C, tensor_stride)
        self._F = features
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    def _like(self, features: torch.Tensor) -> "TensorField":
        out = object.__new__(TensorField)
        out._manager = self._manager
        out._key = self._key
        out._features = features
        out.quantization_mode = self.quantization_mode
        return out

    def _places(self) -> tuple[Indices, Indices]:
        root = self._manager._store.field(self._key.name).root
        return root, root

    def _get_coordinates(self) -> torch.Tensor:
        return self._manager.get_coordinate_field(self._key)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._key

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """The points merged into voxels: a new set of them, or those of a key, where points outside any are dropped."""
        how = _reduction(quantization_mode or self.quantization_mode)
        features = self._features
        if coordinate_map_key is None:
            key, (first, rows) = self._manager.field_to_sparse_insert_and_map(self._key, tensor_stride)
            self._places()[0].known["voxels", key.name] = rows
            merged = reduce_rows(features, rows, first.shape[0], how)
        else:
            key = coordinate_map_key
            count = self._manager.size(coordinate_map_key)
            rows = self._manager._containing(self._places()[0], key.name)
            merged = reduce_rows(features, torch.where(rows < 0, count, rows), count + 1, how)[:-1]
        return SparseTensor._at(self._manager, key.name, merged)

    def splat(self) -> SparseTensor:
        """Each point shared out among the corners of its voxel, by the weights of `interpolate`."""
        store = self._manager._store
        ones = (1,) * self.dimension
        root = self._places()[0]
        voxels = Indices(lookups.floored("coordinates", self.coordinates, ones))  # a client may have moved the points
        name, found = store.insert(lookups.cells(voxels, ones, corner_offsets(ones)).array, ones, root=root)
        rows, weights = self._manager._corners(CoordinateMapKey(*name), self.coordinates)
        features = self._features
        values = fractional(features)
        shares = (values * weights[..., None].to(values.dtype)).flatten(0, 1)
        merged = like_fractions_of(features, reduce_rows(shares, rows.flatten(), found.first.shape[0], "sum"))
        return SparseTensor._at(self._manager, name, merged)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """For each point, the row of the site that it is in."""
        root = self._places()[0]
        name = sparse_tensor_map_key.name

        def find() -> torch.Tensor:
            rows = self._manager._containing(root, name)
            if not is_compiling() and (outside := int((rows < 0).sum())):
                raise ValueError(
                    f"{outside} points of the field are in no site of the {sparse_tensor_map_key}; "
                    "features_at_coordinates gives zeros there"
                )
            return rows

        return root.derived(("voxels", name), find).clone()
