"""Gathering rows: features [n, C], rows [m, k] -> [m, k, C], or with weights [m, k] their weighted sum [m, C].

A row of -1 gives zeros, whatever its weight, and that weight's gradient is 0. Any other row outside the features is an
error.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oddconv.base.checks import Array, Shape, expect_shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.operator import Operand, Operator, Role

BAD_ROWS = "rows must be -1, or from 0 to below the {} rows of features, got {}"


@dataclass(frozen=True)
class GatherProblem:
    rows: int  # of the features
    channels: int
    queries: int
    k: int
    weighted: bool
    dtype: str

    @classmethod
    def of(cls, features: Shape, rows: Shape, weights: Shape | None, *, dtype: str) -> "GatherProblem":
        if len(features) != 2:
            raise ValueError(f"features must have shape (n, channels), got {features}")
        if len(rows) != 2:
            raise ValueError(f"rows must have shape (m, k), got {rows}")
        expect_shape("weights", weights, rows, "that of rows")
        return cls(features[0], features[1], rows[0], rows[1], weights is not None, dtype)

    @property
    def out_shape(self) -> Shape:
        return (self.queries, self.channels) if self.weighted else (self.queries, self.k, self.channels)

    @property
    def work(self) -> int:
        return self.queries * self.k * self.channels

    @property
    def spec(self) -> str:
        return self.dtype


def _grouped(p: GatherProblem, features: Array, rows: Array) -> Array:
    if (outside := rows[(rows < -1) | (rows >= p.rows)]).size:
        raise ValueError(BAD_ROWS.format(p.rows, outside[0]))
    grouped: Array = np.concatenate([features, np.zeros((1, p.channels))])[rows]
    return grouped


def gather(p: GatherProblem, features: Array, rows: Array, weights: Array | None) -> Array:
    grouped = _grouped(p, features, rows)
    return grouped if weights is None else (grouped * np.where(rows < 0, 0, weights)[..., None]).sum(1)


def gradients(p: GatherProblem, grad: Array, features: Array, rows: Array, weights: Array | None) -> dict[str, Array]:
    grouped = _grouped(p, features, rows)
    sums = np.zeros((p.rows + 1, p.channels))
    np.add.at(sums, rows, grad if weights is None else grad[:, None] * weights[..., None])
    if weights is None:
        return {"features": sums[:-1]}
    return {"features": sums[:-1], "weights": np.where(rows < 0, 0, (grouped * grad[:, None]).sum(2))}


def _operands(draw: Draw, count: int, channels: int, shape: Shape, weighted: bool) -> Sample:
    rows = draw.rng.integers(-count // 4 - 1, count, shape).clip(-1).astype(draw.pick("int32", "int64"))
    weights = draw.floats(*shape) if weighted else None
    return Sample({"features": draw.floats(count, channels), "rows": draw.arranged(rows), "weights": weights}, {})


def _sample(draw: Draw) -> Sample:
    count, queries = draw.pick((0, 0), (0, 3), (5, 0), (1, 1), (63, 65), (63, 65), (700, 300), (3, 300))
    return _operands(draw, count, draw.pick(1, 3, 16, 35), (queries, draw.pick(1, 3, 17)), draw.pick(False, True))


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    return (_operands(draw, 200, width, (100, 3), weighted) for weighted in (False, True))


GATHER = Operator(
    name="points_gather",
    kernels="gather",
    operands=(Operand("features"), Operand("rows", Role.INDEX), Operand("weights", optional=True)),
    attributes={},
    describe=GatherProblem.of,
    reference=gather,
    gradients=gradients,
    multiply_adds=lambda problem, pairs: problem.work * problem.weighted,
    sample=_sample,
    usual=_usual,
)
