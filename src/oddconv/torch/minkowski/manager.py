"""`CoordinateManager`: a `Store` behind MinkowskiEngine's methods and keys, and the manager that tensors may share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddconv.ops.indices import Indices
from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.interpolation import Corners
from oddconv.torch.minkowski.keys import CoordinateMapKey, Name
from oddconv.torch.minkowski.options import (
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    RegionType,
    SparseTensorOperationMode,
    member,
)
from oddconv.torch.minkowski.regions import KernelGenerator, PerAxis, check_dimension, sizes
from oddconv.torch.minkowski.store import Store

Maps = tuple[Tensor, Tensor]


class CoordinateManager:
    """Holds sets of sites under keys, with their rulebooks. Only `D` has an effect; the rest tune the original."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: CoordinateMapType | None = None,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        self.D = check_dimension(D)
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._store = Store(self.D)

    def _name(self, key: CoordinateMapKey | PerAxis) -> Name:
        """A tensor stride stands for the first set that has it."""
        if isinstance(key, CoordinateMapKey):
            return key.name
        stride = sizes("tensor_stride", key, self.D, minimum=0)
        return min((name for name in self._store.sets if name[0] == stride), default=(stride, ""))

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, Maps]:
        """A new set's key, the first row of each of its sites, and the site of each row."""
        lookups.check_coordinates("coordinates", coordinates, self.D)
        stride = sizes("tensor_stride", tensor_stride, self.D, minimum=0)
        name, found = self._store.insert(lookups.whole("coordinates", coordinates), stride, string_id)
        return CoordinateMapKey(*name), (found.first, found.inverse)

    def insert_field(self, coordinates: Tensor, tensor_stride: PerAxis, string_id: str = "") -> CoordinateMapKey:
        lookups.check_coordinates("coordinates", coordinates, self.D)
        stride = sizes("tensor_stride", tensor_stride, self.D)
        return CoordinateMapKey(*self._store.insert_field(coordinates, stride, string_id))

    def field_to_sparse_insert_and_map(
        self, field_map_key: CoordinateMapKey, sparse_tensor_stride: PerAxis, sparse_tensor_string_id: str = ""
    ) -> tuple[CoordinateMapKey, Maps]:
        """`insert_and_map` of the voxels that a field's points lie in."""
        stride = sizes("tensor_stride", sparse_tensor_stride, self.D)
        name, found = self._store.insert_voxels(field_map_key.name, stride, sparse_tensor_string_id)
        return CoordinateMapKey(*name), (found.first, found.inverse)

    def stride(self, coordinate_map_key: CoordinateMapKey, stride: PerAxis, string_id: str = "") -> CoordinateMapKey:
        factors = sizes("stride", stride, self.D)
        return CoordinateMapKey(*self._store.strided(coordinate_map_key.name, factors, string_id))

    def origin(self) -> CoordinateMapKey:
        """The key that global pooling gives the first coordinates that were inserted."""
        roots = [each.root for each in self._store.sets.values()] + [each.root for each in self._store.fields.values()]
        if roots:
            return CoordinateMapKey(*self._store.origin(roots[0]))
        raise ValueError("the coordinate manager holds no coordinates yet")

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        """The sites of a key or, if only a field has it, that field's points."""
        store = self._store
        name = coordinate_map_key.name
        if name in store.fields and name not in store.sets:
            return len(store.fields[name].points)
        return store.size(name)

    def get_coordinates(self, coords_key_or_tensor_strides: CoordinateMapKey | PerAxis) -> Tensor:
        """A copy, so that writing to it moves no site."""
        coords: Tensor = self._store[self._name(coords_key_or_tensor_strides)].sites.array.clone()
        return coords

    def get_coordinate_field(self, coords_key_or_tensor_strides: CoordinateMapKey | PerAxis) -> Tensor:
        """A copy in float32 or, if that would move a point, in float64."""
        points = self._store.field(self._name(coords_key_or_tensor_strides)).points
        if points.dtype == torch.float32:
            return points.clone()
        exact = points.to(torch.float64, copy=True)
        return exact.float() if lookups.can_read() and torch.equal(exact.float().double(), exact) else exact

    def get_unique_coordinate_map_key(self, tensor_stride: PerAxis) -> CoordinateMapKey:
        return CoordinateMapKey(*self._store.fresh(sizes("tensor_stride", tensor_stride, self.D)))

    def kernel_map(
        self,
        in_key: CoordinateMapKey | PerAxis,
        out_key: CoordinateMapKey | PerAxis,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that has any, its pairs [2, pairs]: input rows, then output rows. A floor cell is one tap."""
        window = KernelGenerator(
            kernel_size, stride, dilation, region_type=region_type, region_offsets=region_offset, dimension=self.D
        )
        name = self._name(in_key)
        out = self._name(out_key)
        by_cell = is_pool and window.kernel_size == window.kernel_stride
        if by_cell and self._store.has_cells(name if is_transpose else out):
            rows = self._store.cells_of(*((out, name) if is_transpose else (name, out)))
            fine = lookups.true_rows(rows >= 0)
            pairs = torch.stack([rows[fine], fine] if is_transpose else [fine, rows[fine]]).int()
            return {0: pairs} if len(fine) else {}
        table = self._store.rulebook(name, out, window, is_transpose, is_pool).array
        taps, outputs = (table >= 0).nonzero().unbind(1)
        pairs = torch.stack([table[taps, outputs], outputs.int()])
        if by_cell:
            taps = torch.zeros_like(taps)
        by_tap = pairs.split(taps.bincount(minlength=1).tolist(), 1)
        return {tap: own for tap, own in enumerate(by_tap) if own.shape[1]}

    get_kernel_map = kernel_map

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices that occur, and the rows of each index up to the largest."""
        found = self._store[key.name]
        return self._by_sample(found.sites, found.root)

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        root = self._store.field(key.name).root
        return self._by_sample(root, root)

    def _by_sample(self, sites: Indices, root: Indices) -> tuple[Tensor, list[Tensor]]:
        indices = self._store[self._store.origin(root)].sites.array[:, 0].long()
        batch = sites.array[:, 0]
        if not (listed := indices.tolist()):
            return indices, []
        if listed[0] < 0:
            raise ValueError(f"a tensor with the negative batch index {listed[0]} cannot be split by batch index")
        return indices, list(batch.argsort(stable=True).split(batch.bincount(minlength=listed[-1] + 1).tolist()))

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> Maps:
        """The rows of the first set that lie in a site of the second, and those sites' rows."""
        return self._inside(self._store[in_key.name].sites, stride_key.name)

    def field_to_sparse_map(self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey) -> Maps:
        """The same for a field's points, but the sites' rows come first, and both are int32."""
        points, rows = self._inside(self._store.field(field_map_key.name).root, sparse_map_key.name)
        return rows.int(), points.int()

    def _inside(self, points: Indices, name: Name) -> Maps:
        rows = self._containing(points, name)
        inside = lookups.true_rows(rows >= 0)
        return inside, rows[inside]

    def _containing(self, points: Indices, name: Name) -> Tensor:
        """The row of the site in whose cell each point lies, or -1."""
        if min(name[0]) == 0:
            return self._store.samples(points, name)
        return lookups.rows_of(self._store[name].sites, Indices(lookups.floored("coordinates", points.array, name[0])))

    def union_map(self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey) -> list[Tensor]:
        """Sets `out_key` to the union's. For each of the others, [2, n]: its rows, and theirs in the union."""
        name, places = self._store.union([key.name for key in in_keys])
        out_key.set_key(*name)
        return [torch.stack([lookups.numbered(rows), rows]) for rows in places]

    def interpolation_map_weight(self, key: CoordinateMapKey, samples: Tensor) -> list[Tensor]:
        return self._corners(key, samples).listed()

    def _corners(self, key: CoordinateMapKey, points: Tensor) -> Corners:
        return Corners.of(self._store[key.name].sites, key.name[0], points)

    def __repr__(self) -> str:
        sets = [
            f"{list(stride)} {label!r}: {len(each.sites.array)}" for (stride, label), each in self._store.sets.items()
        ]
        return f"CoordinateManager(D={self.D}, sites={{{', '.join(sets)}}})"


_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    _mode = member("operation_mode", operation_mode, SparseTensorOperationMode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared
    _shared = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def default_manager(dimension: int) -> CoordinateManager:
    """For a tensor that is given none."""
    if _mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimension)
    set_global_coordinate_manager(manager := _shared or CoordinateManager(dimension))
    return manager
