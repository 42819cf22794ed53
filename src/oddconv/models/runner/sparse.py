"""The steps for our nodes on sparse tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv import sparse
from oddconv.base.checks import Array, Shape
from oddconv.base.grouping import check_inside
from oddconv.base.memory import check_fits
from oddconv.dispatch.caller import Caller
from oddconv.kernels.plain.rows import run_row
from oddconv.models import geometry, schema
from oddconv.models.onnx_tools import graphs
from oddconv.models.runner.repeats import Repeats, with_every_row
from oddconv.models.runner.step import Convolution, NodeStep, expect_count
from oddconv.ops import rulebook
from oddconv.ops.cells import CELLS
from oddconv.ops.indices import Indices, bare
from oddconv.ops.neighbours import NEIGHBOURS
from oddconv.ops.signatures import signature
from oddconv.ops.sites import Geometry, Sites
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.ops.tensor import TensorProblem, dtype_name
from oddconv.sparse.sites import build


def _check_sites(coords: Array, features: Array | None = None) -> None:
    if coords.dtype not in (np.int32, np.int64):
        raise TypeError(f"indices must be int32 or int64, got {coords.dtype}")
    if coords.ndim != 2 or coords.shape[1] < 2:
        raise ValueError(f"indices must have shape (sites, 1 + spatial axes), got {coords.shape}")
    if features is not None and (features.ndim != 2 or len(features) != len(coords)):
        raise ValueError(f"there are {len(coords)} sites, so features must have as many rows, got {features.shape}")


def _batch(declared: int, *sites: Array) -> int:
    return declared if declared >= 0 else 1 + max(int(coords[:, 0].max(initial=0)) for coords in sites)


class Rulebook(NodeStep):
    fresh = False

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        window = geometry.window(self.attrs, self.attrs["kernel_shape"])
        self._geometry = Geometry.of(self.attrs["kind"], window, self.attrs["output_padding"] or 0)

    def run(self, *arrays: Array) -> Sequence[Any]:
        for coords in arrays[0::2]:
            _check_sites(coords)
        extents = [geometry.split_extent(extent, len(self._geometry.kernel_size)) for extent in arrays[1::2]]
        declared = extents[0][0]
        batch = _batch(declared, *arrays[0::2])
        sites, *targets = (
            Sites(coords, (batch, *grid)) for coords, (_, grid) in zip(arrays[0::2], extents, strict=True)
        )
        made, book = build(sites, self._geometry, targets[0] if targets else None, bool(self.attrs["lenient"]))
        table = book.array
        if self.attrs["lenient"] == schema.EVERY_ROW and not book.has_distinct_sources:
            centre = rulebook.centre_tap(self._geometry.kind, self._geometry.kernel_size)
            table = with_every_row(table, sites.array, centre)
        if self._geometry.kind in rulebook.MAKE_SITES:
            if self.attrs["lenient"] == schema.EVERY_ROW and not len(made.array):
                check_inside(sites.array, sites.grid)
            return table, made.array, np.array([declared, *self._geometry.out_size(sites.grid[1:])], np.int64)
        out = targets[0] if targets else sites
        return table, out.array, np.array([declared, *out.grid[1:]], np.int64)


def _check_rank(coords: Array, rank: int) -> None:
    _check_sites(coords)
    if coords.shape[1] != 1 + rank:
        raise ValueError(f"indices need {1 + rank} numbers per site (batch, then position), got {coords.shape}")


class Neighbours(NodeStep):
    _call = Caller(NEIGHBOURS)

    def run(self, *arrays: Array) -> Sequence[Array]:
        _check_rank(arrays[0], self.attrs["rank"])
        operands = {name: Indices(coords) for name, coords in zip(("coords", "targets"), arrays, strict=False)}
        return (bare(self._call(operands, {"offsets": self.attrs["offsets"]})),)


class Cells(NodeStep):
    _call = Caller(CELLS)

    def run(self, *arrays: Array) -> Sequence[Array]:
        _check_rank(arrays[0], len(self.attrs["cell"]))
        return (bare(self._call({"coords": Indices(arrays[0])}, self.attrs)),)


class _Layer(Convolution):
    """Also reads the sites that its table was built from, to check that the features belong to them."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        producer = graphs.operands(node)["table"].producer()
        if producer is None or not graphs.is_ours(producer, schema.RULEBOOK, schema.NEIGHBOURS):
            raise ValueError(f"{self.label}: its table must come straight from a Rulebook or a Neighbours node")
        self.reads = [*self.reads, graphs.operands(producer)["coords"]]
        self._table_place = self._names.index("table")

    def arranged(self, name: str, array: Array) -> Any:
        return rulebook.Rulebook(array) if name == "table" else array

    def run(self, *arrays: Any) -> Sequence[Array]:
        _check_sites(arrays[-1], arrays[0])
        if not isinstance(arrays[self._table_place], Repeats):
            return super().run(*arrays[:-1])
        given = dict(zip(self._names, arrays, strict=False))
        return (self._on_repeats(given["table"], given).astype(given["features"].dtype, copy=False),)

    def _on_repeats(self, repeats: Repeats, given: dict[str, Array]) -> Array:
        features = repeats.extended(given["features"], np.maximum if self.attrs.get("mode") == "max" else np.add)
        wide = {name: x.astype(features.dtype, copy=False) for name, x in given.items() if name != "table"}
        operands = given | wide | {"features": features, "table": repeats.table}
        step = self if features.dtype == given["features"].dtype else self.widened
        return Convolution.run(step, *operands.values())[0]


class SparseConv(_Layer):
    operator = SPARSE_CONV

    def attributes(self, operands: dict[str, Any]) -> dict[str, Any]:
        return {"relu": bool(self.attrs["relu"])}

    def check(self, problem: SparseConvProblem) -> None:
        expect_count("group", self.attrs["group"], problem.groups)

    def out_shape(self, operands: dict[str, Any], attributes: dict[str, Any]) -> Shape:
        return operands["table"].array.shape[1], operands["weight"].shape[-1]


class SparsePool(_Layer):
    operator = SPARSE_POOL

    def attributes(self, operands: dict[str, Any]) -> dict[str, Any]:
        return {"mode": self.attrs["mode"]}

    def _on_repeats(self, repeats: Repeats, given: dict[str, Array]) -> Array:
        if self.attrs["mode"] != "average":
            return super()._on_repeats(repeats, given)
        table = rulebook.Rulebook(repeats.table)
        return repeats.average(
            given["features"], lambda rows: self._call({"features": rows, "table": table}, {"mode": "sum"})
        )


def _tensors(*arrays: Array) -> list[sparse.CooTensor]:
    """Pairs of coordinates and features, on the smallest grid that holds them all.

    Indices have the first one's dtype, and features one that holds those of all.
    """
    pairs = list(zip(arrays[0::2], arrays[1::2], strict=True))
    for coords, features in pairs:
        _check_sites(coords, features)
    widths = [(coords.shape[1], features.shape[1]) for coords, features in pairs]
    if len(set(widths)) > 1:
        raise ValueError(f"both tensors need the same (axes, channels), got {list(widths[0])} and {list(widths[1])}")
    grid = np.max([[axis.max(initial=0) for axis in coords.T] for coords, _ in pairs], 0).astype(np.int64) + 1
    shape, index, dtype = (*grid.tolist(), widths[0][1]), arrays[0].dtype, np.result_type(*arrays[1::2])
    if grid.max() - 1 > np.iinfo(index).max:
        raise ValueError(f"the index {grid.max() - 1} does not fit the first tensor's {index}; give both int64 indices")
    return [sparse.coo_tensor(np.asarray(at.T, index), np.asarray(values, dtype), shape) for at, values in pairs]


class Coalesce(NodeStep):
    def run(self, *arrays: Array) -> Sequence[Array]:
        out = sparse.coalesce(*_tensors(*arrays))
        return out.indices.T.copy(), out.values


class SparseAdd(NodeStep):
    def run(self, *arrays: Array) -> Sequence[Array]:
        out = sparse.add(*_tensors(*arrays))
        return out.indices.T.copy(), out.values.astype(arrays[1].dtype, copy=False)


class ToDense(NodeStep):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features, extent = arrays
        _check_sites(coords, features)
        batch, size = geometry.split_extent(extent, coords.shape[1] - 1)
        grid, first = (_batch(batch, coords), *size), not self.attrs["channels_last"]
        if self.attrs["lenient"] and not (inside := (coords[:, 1:] < size).all(1)).all():
            coords, features = coords[inside], features[inside]
        check_inside(coords, grid)
        problem = TensorProblem((*grid, features.shape[1]), len(grid), len(coords), dtype_name(features.dtype), first)
        check_fits("the dense tensor", problem.shape, features.itemsize)
        y = run_row(signature("sparse_to_dense", x="coo"), problem, coords=coords, features=features)
        return (np.moveaxis(y, -1, 1) if first else y,)
