"""Sparse pooling over a rulebook's table. Only stored sites take part; an output with none is zero.

Operands: features [n, C]; table [taps, m].
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.operator import Operand, Operator, Output
from oddconv.ops.table import TABLE

Mode: TypeAlias = Literal["max", "average", "sum"]


@dataclass(frozen=True)
class SparsePoolProblem:
    """The validated shapes of one sparse pooling, from `rows` input sites to `out_rows` output sites."""

    mode: Mode
    rows: int
    out_rows: int
    taps: int
    channels: int
    dtype: str

    @classmethod
    def of(cls, mode: Mode, features: Shape, table: Shape, *, dtype: str) -> "SparsePoolProblem":
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, got {mode!r}")
        if len(features) != 2:
            raise ValueError(f"features must have shape (sites, channels), got {features}")
        if len(table) != 2:
            raise ValueError(f"the rulebook's table must have shape (taps, outputs), got {table}")
        return cls(mode, features[0], table[1], table[0], features[1], dtype)

    @property
    def out_shape(self) -> Shape:
        return (self.out_rows, self.channels)

    @property
    def spec(self) -> "SparsePoolProblem":
        return replace(self, rows=0, out_rows=0)

    @property
    def work(self) -> int:
        """Roughly the cost in multiply-adds."""
        return self.out_rows * self.taps * (self.channels + 16)


def _shares(p: SparsePoolProblem, features: Array, table: Array) -> tuple[Array, Array]:
    """The gathered rows [taps, m, C], and the share of each in the result. A tie goes to the first tap."""
    present = (table >= 0)[:, :, None]
    rows = np.concatenate([features, np.zeros((1, p.channels))])[table]
    if p.mode == "sum":
        return rows, present
    if p.mode == "average":
        return rows, present / np.maximum(present.sum(0), 1)
    best = np.where(present, rows, -np.inf).max(0)
    winners = present & ((rows == best) | np.isnan(rows))
    return rows, winners & (winners.cumsum(0) == 1)


def forward(p: SparsePoolProblem, features: Array, table: Array) -> Array:
    """The maximum, the mean or the sum of the rows that each output's taps meet."""
    rows, shares = _shares(p, features, table)
    return np.asarray((np.where(shares, rows, 0) * shares).sum(0))


def backward(p: SparsePoolProblem, grad: Array, features: Array, table: Array) -> dict[str, Array]:
    """The gradient of the features."""
    features_grad = np.zeros((p.rows + 1, p.channels))
    np.add.at(features_grad, table, _shares(p, features, table)[1] * grad)
    return {"features": features_grad[:-1]}


def _sample(draw: Draw) -> Sample:
    rows, table = draw.table()
    features = draw.floats(rows, draw.pick(1, 5, 16, 35))
    with_ties = draw.pick(features, features.round())
    return Sample({"features": with_ties, "table": table}, {"mode": draw.pick(*get_args(Mode))})


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    table = draw.rng.integers(-1, 60, (8, 20), np.int32)
    for mode in get_args(Mode):
        yield Sample({"features": draw.floats(60, width), "table": table}, {"mode": mode})


SPARSE_POOL = Operator(
    name="pool_coo",
    layout="coo",
    kernels="sparse_pool",
    operands=(Operand("features", rows="rows"), TABLE),
    attributes={"mode": "str"},
    outputs=(Output("out", rows=TABLE.rows),),
    describe=SparsePoolProblem.of,
    reference=forward,
    gradients=backward,
    multiply_adds=lambda problem, pairs: 0,
    sample=_sample,
    usual=_usual,
)
