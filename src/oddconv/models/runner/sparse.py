"""The steps for our nodes on sparse tensors."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.dispatch.plan import Plan
from oddconv.kernels import keys
from oddconv.models import geometry, graphs, nodes
from oddconv.models.runner.step import Convolution, NodeStep, expect_count
from oddconv.ops.checks import Array, shape_of
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import RulebookProblem
from oddconv.ops.sites import check_inside, merge_sites, site_keys
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.sparse_pool import SparsePoolProblem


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
        self._plan = Plan(keys.RULEBOOK)
        self._window = geometry.window(self.attrs, self.attrs["kernel_shape"])

    def run(self, *arrays: Array) -> Sequence[Array]:
        attrs, window = self.attrs, self._window
        operands = dict(zip(("coords", "targets"), arrays[0::2], strict=False))
        for sites in operands.values():
            _check_sites(sites)
        coords = operands["coords"]
        (batch, grid), *target = (geometry.split_extent(extent, window.rank) for extent in arrays[1::2])
        if target and operands["targets"].shape[1] != coords.shape[1]:
            raise ValueError(f"targets must have {coords.shape[1]} columns, got the shape {operands['targets'].shape}")
        problem = RulebookProblem.of(
            *(attrs["kind"], coords.shape, _batch(batch, *operands.values()), grid, window.kernel),
            **geometry.keywords(window),
            output_padding=attrs["output_padding"] or 0,
            target_size=target[0][1] if target else None,
            dtype="int32" if coords.dtype == np.int32 else "int64",
            lenient=bool(attrs["lenient"]),
        )
        check_fits("the rulebook", (window.taps, max(problem.rows, 1)), 4)
        out_coords, table = self._plan.run(problem, **operands)
        return table, out_coords, np.array([batch, *problem.out_size], np.int64)


class _Layer(Convolution):
    """Also reads the sites that its table was built from, to check that the features belong to them."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        rulebook = graphs.operands(node)["table"].producer()
        if rulebook is None or not graphs.is_ours(rulebook, nodes.RULEBOOK):
            raise ValueError(f"{self.label}: its table must come straight from a Rulebook node")
        self.reads = [*self.reads, graphs.operands(rulebook)["coords"]]

    def run(self, *arrays: Array) -> Sequence[Array]:
        _check_sites(arrays[-1], arrays[0])
        return super().run(*arrays[:-1])


class SparseConv(_Layer):
    key = keys.SPARSE_CONV

    def describe(self, operands: dict[str, Array], dtype: str, relu: bool) -> SparseConvProblem:
        features, weight, table = (operands[name].shape for name in ("features", "weight", "table"))
        problem = SparseConvProblem.of(features, weight, table, shape_of(operands.get("bias")), dtype=dtype, relu=relu)
        expect_count("group", self.attrs["group"], problem.groups)
        return problem


class SparsePool(_Layer):
    key = keys.SPARSE_POOL

    def describe(self, operands: dict[str, Array], dtype: str, relu: bool) -> SparsePoolProblem:
        return SparsePoolProblem.of(
            self.attrs["mode"], operands["features"].shape, operands["table"].shape, dtype=dtype
        )


def _coalesced(coords: Array, features: Array) -> tuple[Array, Array]:
    grid = tuple(int(axis.max(initial=0)) + 1 for axis in coords.T)
    check_inside(coords, grid)
    sites, groups = merge_sites(coords, grid)
    return sites, groups.sum(features)


class Coalesce(NodeStep):
    def run(self, *arrays: Array) -> Sequence[Array]:
        _check_sites(*arrays)
        return _coalesced(*arrays)


class SparseAdd(NodeStep):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features, other_coords, other_features = arrays
        _check_sites(coords, features)
        _check_sites(other_coords, other_features)
        widths = [array.shape[1] for array in arrays]
        if widths[:2] != widths[2:]:
            raise ValueError(f"both tensors need the same (axes, channels), got {widths[:2]} and {widths[2:]}")
        if np.array_equal(coords, other_coords):
            return coords.copy(), np.add(features, other_features, dtype=features.dtype)
        return _coalesced(*(np.concatenate(pair, dtype=pair[0].dtype) for pair in (arrays[0::2], arrays[1::2])))


class ToDense(NodeStep):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features, extent = arrays
        _check_sites(coords, features)
        batch, grid = geometry.split_extent(extent, coords.shape[1] - 1)
        batch, channels, cells = _batch(batch, coords), features.shape[1], math.prod(grid)
        if self.attrs["lenient"] and not (inside := (coords[:, 1:] < grid).all(1)).all():
            coords, features = coords[inside], features[inside]
        check_inside(coords, (batch, *grid))
        last = self.attrs["channels_last"]
        shape = (batch, *grid, channels) if last else (batch, channels, *grid)
        check_fits("the dense tensor", shape, features.itemsize)
        y = np.zeros(shape, features.dtype)
        by_cell = y.reshape(batch, cells, channels) if last else y.reshape(batch, channels, cells).swapaxes(1, 2)
        by_cell[coords[:, 0], site_keys(coords[:, 1:], grid)] = features
        return (y,)
