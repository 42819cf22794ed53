"""Farthest-point sampling: points [n, 3], counts [samples] -> rows [sum of picks], int64.

A sample's first pick is its first finite point. Each later one is the farthest from its nearest earlier pick, and the
lowest row among equals. Once no finite point is at any distance from the picks, the rest are -1.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.operator import Operand, Operator, Output, Role
from oddconv.ops.points.clouds import cloud, computed_in, counts_of, point_count, sample_count, spans, squared_distances


@dataclass(frozen=True)
class FarthestProblem:
    """`picks` has a number for each of the `samples`, or one for them all."""

    rows: int
    samples: int
    picks: Shape
    dtype: str

    @classmethod
    def of(cls, points: Shape, counts: Shape | None, *, picks: Shape, dtype: str) -> "FarthestProblem":
        samples = sample_count("counts", counts)
        if len(picks) != 1 and len(picks) != samples:
            raise ValueError(f"picks must be one number, or one for each of the {samples} samples, got {list(picks)}")
        if any(count < 0 for count in picks):
            raise ValueError(f"picks must be at least 0, got {list(picks)}")
        return cls(point_count("points", points), samples, tuple(picks), dtype)

    @property
    def each_picks(self) -> Shape:
        return self.picks * self.samples if len(self.picks) == 1 else self.picks

    @property
    def out_shape(self) -> Shape:
        return (self.picks[0] * self.samples if len(self.picks) == 1 else sum(self.picks),)

    @property
    def work(self) -> int:
        return 8 * self.rows * max(self.picks, default=0)

    @property
    def spec(self) -> str:
        return self.dtype


def farthest(p: FarthestProblem, points: Array, counts: Array | None) -> Array:
    rows = []
    for span, picks in zip(spans("counts", counts, "points", p.rows), p.each_picks, strict=True):
        own = points[span]
        gaps = np.where(np.isfinite(own).all(1), np.inf, 0)
        for _ in range(picks):
            rows.append(span.start + gaps.argmax() if gaps.any() else -1)
            if gaps.any():
                gaps = np.fmin(gaps, squared_distances(own, points[rows[-1]], computed_in(p.dtype)))
    return np.array(rows, np.int64)


def _sample(draw: Draw) -> Sample:
    rows = draw.pick(0, 1, 16, 17, 300, 300, 5000)
    samples = draw.pick(1, 1, 3)
    counts = counts_of(draw, rows, samples) if samples > 1 else draw.maybe(counts_of(draw, rows, 1))
    picks = draw.ints(0, 40, draw.pick(1, samples))
    return Sample({"points": cloud(draw, rows), "counts": counts}, {"picks": picks})


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    yield Sample({"points": draw.floats(700, 3), "counts": np.array([300, 400], np.int32)}, {"picks": (20,)})


FARTHEST = Operator(
    name="points_farthest",
    kernels="farthest",
    operands=(Operand("points", Role.CONSTANT), Operand("counts", Role.INDEX, optional=True)),
    attributes={"picks": "int[]"},
    outputs=(Output("rows", dtype="int64"),),
    describe=FarthestProblem.of,
    reference=farthest,
    sample=_sample,
    usual=_usual,
)
