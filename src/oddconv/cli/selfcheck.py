"""Small problems for every convolution kernel, and the comparison of a kernel with its reference."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oddconv.dispatch import plan
from oddconv.dispatch.registry import Key
from oddconv.kernels import keys
from oddconv.ops import rulebook
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.checks import Array
from oddconv.ops.deform import DeformProblem
from oddconv.ops.memory import empty_image
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.sparse_pool import SparsePoolProblem
from oddconv.ops.transposed import TransposedProblem

_TOLERANCE = 1e-4  # of the largest value: far above float32's rounding here, and far below any wrong term


class Case(NamedTuple):
    key: Key
    problem: Any
    operands: dict[str, Any]

    def run(self, kernel: str | None) -> Any:
        return plan.run(self.key, self.problem, kernel=kernel, **self.operands)


def cases(widths: Sequence[int], dtype: str = "float32") -> Iterator[Case]:
    """Forward and backward problems of every operator, at each of the channel counts."""
    rng = np.random.default_rng(0)
    grid = (1, 5, 6, 7)
    coords = rng.permutation(np.argwhere(rng.random(grid) < 0.3)).astype(np.int32)
    yield from _rulebooks(coords, grid)
    table = rulebook.build(next(_rulebooks(coords, grid)).problem, coords).table
    for width in widths:
        for key, problem, operands in (*_dense(rng, width, dtype), *_sparse(rng, width, dtype, table)):
            yield Case(key, problem, operands)
            grad = _random(rng, problem.out_shape, dtype, getattr(problem, "channels_last", False))
            wrt = frozenset(operands) - {"table"}
            yield Case(key._replace(op=f"{key.op}_grad"), problem, {**operands, "grad": grad, "wrt": wrt})


def agrees(result: Any, expected: Any) -> bool:
    """Compare arrays, or the dicts and tuples of them that kernels return."""
    if isinstance(expected, dict):
        return all(agrees(result[name], expected[name]) for name in expected)
    if isinstance(expected, tuple):
        return all(map(np.array_equal, result, expected))
    allowed = _TOLERANCE * np.abs(expected).max()
    return bool(result.shape == expected.shape and (np.abs(result - expected) <= allowed).all())


def _random(rng: np.random.Generator, shape: Sequence[int], dtype: str, channels_last: bool = False) -> Array:
    array = empty_image(shape, dtype, channels_last)
    array[...] = np.round(rng.standard_normal(shape) * 64) / 64  # so that positions are exact in every precision
    return array


def _dense(rng: np.random.Generator, width: int, dtype: str) -> Iterator[Case]:
    for last in (False, True):
        like: dict[str, Any] = {"padding": 1, "dtype": dtype, "channels_last": last}
        x, offset, mask = (_random(rng, (1, channels, 5, 6), dtype, last) for channels in (width, 18, 9))
        sampling = {"x": x, "offset": offset, "mask": mask}
        for per_group in (width, 1):
            weight = _random(rng, (width, per_group, 3, 3), dtype)
            deform = DeformProblem.of(x.shape, offset.shape, weight.shape, None, mask.shape, **like)
            yield Case(keys.DEFORM, deform, {**sampling, "weight": weight})
        aggregate = AggregateProblem.of(x.shape, offset.shape, mask.shape, kernel_size=3, **like)
        yield Case(keys.AGGREGATE, aggregate, sampling)
        for stride, side in ((2, 4), (1, 3)):
            weight = _random(rng, (width, 1, side, side), dtype)
            transposed = TransposedProblem.of(x.shape, weight.shape, stride=stride, **like)
            yield Case(keys.TRANSPOSED, transposed, {"x": x, "weight": weight})


def _sparse(rng: np.random.Generator, width: int, dtype: str, table: Array) -> Iterator[Case]:
    features = _random(rng, (table.shape[1], width), dtype)
    for per_group in (width, 1):
        weight = _random(rng, (len(table), per_group, width), dtype)
        conv = SparseConvProblem.of(features.shape, weight.shape, table.shape, dtype=dtype)
        yield Case(keys.SPARSE_CONV, conv, {"features": features, "weight": weight, "table": table})
    for mode in ("max", "average"):
        pool = SparsePoolProblem.of(mode, features.shape, table.shape, dtype=dtype)
        yield Case(keys.SPARSE_POOL, pool, {"features": features, "table": table})


def _rulebooks(coords: Array, grid: tuple[int, ...]) -> Iterator[Case]:
    """The submanifold kind comes first."""
    batch, size = grid[0], grid[1:]
    window: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1, "dtype": "int32"}
    for kind in ("submanifold", "transposed", "strided"):
        problem = rulebook.RulebookProblem.of(kind, coords.shape, batch, size, **window)
        yield Case(keys.RULEBOOK, problem, {"coords": coords})
    coarse = rulebook.build(problem, coords).coords
    inverse = rulebook.RulebookProblem.of("inverse", coarse.shape, batch, problem.out_size, target_size=size, **window)
    yield Case(keys.RULEBOOK, inverse, {"coords": coarse, "targets": coords})
