"""The output sites of a strided or generative layer whose sites have no grid, as in MinkowskiEngine.

They are distinct, sorted, and at multiples of `cell` along each axis.

Operand: `coords` [n, 1 + rank], int32 or int64, rows (batch, *position) in any order. The result has the same dtype.

With no `offsets`, each site is floored to such a multiple. Otherwise they list each tap's displacement on each axis,
and the result has every multiple that is a site plus one of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, per_axis
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.bounds import Bounds, checked_offsets, rank_of
from oddconv.ops.indices import Indices
from oddconv.ops.neighbours import scattered_sites
from oddconv.ops.operator import Operand, Operator, Output, Role


@dataclass(frozen=True)
class CellsProblem:
    """The validated row count and attributes of one listing of output sites."""

    rows: int
    cell: Shape
    offsets: Shape
    dtype: str

    @classmethod
    def of(cls, coords: Shape, *, cell: Ints, offsets: Ints = (), dtype: str) -> "CellsProblem":
        rank = rank_of("coords", coords)
        return cls(coords[0], per_axis("cell", cell, rank, 1), checked_offsets(offsets, rank), dtype)

    @property
    def rank(self) -> int:
        return len(self.cell)

    @property
    def floors(self) -> bool:
        return not self.offsets

    @property
    def spec(self) -> "CellsProblem":
        return replace(self, rows=0)

    @property
    def work(self) -> int:
        """Roughly the cost of listing and sorting the sites, in multiply-adds."""
        return self.rows * len(self.displacements()) * 256

    def displacements(self) -> Array:
        """The taps' offsets, [taps, rank]. Flooring counts as one tap with no offset."""
        return np.array(self.offsets or (0,) * self.rank, np.int64).reshape(-1, self.rank)

    def out_bounds(self, bounds: Bounds) -> Bounds:
        """Bounds of the result, from those of `coords`."""
        reached = bounds.grown(self.displacements()).floored(self.cell)
        reached.check_dtype(self.dtype)
        return reached


def list_cells(p: CellsProblem, coords: Array) -> Array:
    if len(coords):
        p.out_bounds(Bounds.of(coords))
    moved = (coords[:, None] + np.pad(p.displacements(), ((0, 0), (1, 0)))).reshape(-1, 1 + p.rank)
    excess = moved % np.array((1, *p.cell))
    return np.unique(moved - excess if p.floors else moved[~excess.any(1)], axis=0).astype(coords.dtype)


def _sample(draw: Draw) -> Sample:
    rank = draw.pick(1, 2, 3, 4)
    coords = scattered_sites(draw, rank, draw.pick("int32", "int64"), centre=draw.pick(0, -1000, 2**30))
    offsets = draw.ints(-3, 3, rank * draw.pick(0, 0, 1, 8, 30))
    return Sample({"coords": coords}, {"cell": draw.ints(1, draw.pick(1, 3), rank), "offsets": offsets})


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    yield Sample({"coords": draw.rng.integers(-3, 3, (60, 4), np.int32)}, {"cell": (2, 2, 2), "offsets": ()})


CELLS = Operator(
    name="cells_coo",
    layout="coo",
    kernels="cells",
    reads_device=True,
    operands=(Operand("coords", Role.INDEX, rows="rows", holder=Indices),),
    attributes={"cell": "int[]", "offsets": "int[]"},
    outputs=(Output("sites", lambda p: (None, 1 + p.rank)),),
    describe=CellsProblem.of,
    reference=list_cells,
    sample=_sample,
    usual=_usual,
)
