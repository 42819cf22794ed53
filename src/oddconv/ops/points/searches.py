"""Each query's neighbours among the points of its own sample.

points [n, 3], queries [m, 3], and counts and query_counts [samples] -> rows [m, k], int64, with -1 in the spare places.

`NEAREST` lists them by rising distance, and equal ones by row. It also gives their squared distances, with infinity in
the spare places. `WITHIN` lists the lowest rows whose squared distance is below the radius's square. It leaves out
those below `hollow`'s square, unless they are at the query itself. A distance that is not finite makes no neighbour.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.operator import Operand, Operator, Output, Role
from oddconv.ops.points.clouds import cloud, computed_in, counts_of, point_count, sample_count, spans, squared_distances


@dataclass(frozen=True)
class SearchProblem:
    rows: int
    queries: int
    samples: int
    k: int
    dtype: str
    radius: float = math.inf
    hollow: float = 0.0

    @classmethod
    def of(
        cls,
        points: Shape,
        queries: Shape,
        counts: Shape | None,
        query_counts: Shape | None,
        *,
        k: int,
        dtype: str,
        radius: float = math.inf,
        hollow: float = 0.0,
    ) -> "SearchProblem":
        samples = sample_count("counts", counts)
        if (counts is None) != (query_counts is None) or samples != sample_count("query_counts", query_counts):
            raise ValueError(
                f"counts and query_counts must both have a number for each sample, or both be left out, got the "
                f"shapes {counts} and {query_counts}"
            )
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")
        if not (radius >= 0 and hollow >= 0):
            raise ValueError(f"a radius must be at least 0, got {hollow if radius >= 0 else radius}")
        return cls(point_count("points", points), point_count("queries", queries), samples, k, dtype, radius, hollow)

    @property
    def limits(self) -> Array:
        """The squares of `hollow` and `radius`, as the kernels compare with them."""
        with np.errstate(over="ignore"):
            squares: Array = np.array([self.hollow, self.radius]).astype(computed_in(self.dtype)) ** 2
        return squares

    @property
    def out_shape(self) -> Shape:
        return self.queries, self.k

    @property
    def work(self) -> int:
        return 8 * self.rows * self.queries

    @property
    def spec(self) -> str:
        return self.dtype


def _distances(
    p: SearchProblem, points: Array, queries: Array, counts: Array | None, query_counts: Array | None
) -> Iterator[tuple[int, Array]]:
    """For each query, its sample's first row and the squared distances to its sample's points."""
    samples = spans("counts", counts, "points", p.rows), spans("query_counts", query_counts, "queries", p.queries)
    for own, asked in zip(*samples, strict=True):
        for query in queries[asked]:
            yield own.start, squared_distances(points[own], query, computed_in(p.dtype))


def nearest(p: SearchProblem, **operands: Array) -> tuple[Array, Array]:
    rows = np.full(p.out_shape, -1, np.int64)
    squares = np.full(p.out_shape, np.inf)
    for query, (first, distances) in enumerate(_distances(p, **operands)):
        found = distances.argsort(kind="stable")[: min(p.k, np.isfinite(distances).sum())]
        rows[query, : len(found)] = first + found
        squares[query, : len(found)] = distances[found]
    return rows, squares


def within(p: SearchProblem, **operands: Array) -> Array:
    rows = np.full(p.out_shape, -1, np.int64)
    low, high = p.limits
    for query, (first, distances) in enumerate(_distances(p, **operands)):
        found = np.flatnonzero((distances < high) & ((distances >= low) | (distances == 0)))[: p.k]
        rows[query, : len(found)] = first + found
    return rows


def _operands(draw: Draw, rows: int, queries: int, samples: int | None) -> dict[str, Array | None]:
    return {
        "points": cloud(draw, rows),
        "queries": cloud(draw, queries),
        "counts": None if samples is None else counts_of(draw, rows, samples),
        "query_counts": None if samples is None else counts_of(draw, queries, samples),
    }


def _sample_nearest(draw: Draw) -> Sample:
    rows, queries = draw.pick((0, 0), (0, 3), (5, 0), (1, 1), (16, 9), (17, 40), (300, 150), (300, 150), (5000, 30))
    return Sample(_operands(draw, rows, queries, draw.pick(None, 1, 3)), {"k": draw.pick(1, 3, 16, 41)})


def _sample_within(draw: Draw) -> Sample:
    operands, attributes = _sample_nearest(draw)
    radii = {"radius": draw.pick(0.0, 0.8, 2.0, 2.0, math.inf), "hollow": draw.pick(0.0, 0.0, 1.0)}
    return Sample(operands, attributes | radii)


_OPERANDS = (
    Operand("points", Role.CONSTANT),
    Operand("queries", Role.CONSTANT),
    Operand("counts", Role.INDEX, optional=True),
    Operand("query_counts", Role.INDEX, optional=True),
)
NEAREST = Operator(
    name="points_nearest",
    kernels="nearest",
    operands=_OPERANDS,
    attributes={"k": "int"},
    outputs=(Output("rows", dtype="int64"), Output("distances")),
    describe=SearchProblem.of,
    reference=nearest,
    sample=_sample_nearest,
    usual=lambda draw, width: [Sample(_operands(draw, 300, 150, 2), {"k": 3})],
)
WITHIN = Operator(
    name="points_within",
    kernels="within",
    operands=_OPERANDS,
    attributes={"radius": "float", "k": "int", "hollow": "float"},
    outputs=(Output("rows", dtype="int64"),),
    describe=SearchProblem.of,
    reference=within,
    sample=_sample_within,
    usual=lambda draw, width: [Sample(_operands(draw, 300, 150, 2), {"radius": 2.0, "k": 16, "hollow": 0.0})],
)
