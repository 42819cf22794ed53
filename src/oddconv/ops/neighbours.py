"""The rulebook of sites that have no grid, as in MinkowskiEngine: positions may be negative, and taps are any offsets.

Operands: `coords` [n, 1 + rank], int32 or int64, rows (batch, *position) in any order; and `targets` [m, 1 + rank],
which are `coords` if left out. `offsets` lists each tap's displacement on each axis.

Entry [k, o] of the table [taps, m] is the first row of `coords` at `targets[o] + offsets[k]` in the same batch, or -1.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from oddconv.base.checks import Array, Ints, Shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.bounds import checked_offsets, rank_of
from oddconv.ops.indices import Indices
from oddconv.ops.operator import Operand, Operator, Output, Role


@dataclass(frozen=True)
class NeighboursProblem:
    """The validated row counts and offsets of one neighbour search."""

    rows: int
    out_rows: int
    rank: int
    offsets: Shape
    on_itself: bool  # no targets are given
    dtype: str

    @classmethod
    def of(cls, coords: Shape, targets: Shape | None = None, *, offsets: Ints, dtype: str) -> "NeighboursProblem":
        rank = rank_of("coords", coords)
        if targets is not None and rank_of("targets", targets) != rank:
            raise ValueError(f"targets must have {rank + 1} columns, as coords have; got shape {targets}")
        if not (flat := checked_offsets(offsets, rank)):
            raise ValueError("offsets must list at least one tap")
        return cls(coords[0], (targets or coords)[0], rank, flat, targets is None, dtype)

    @property
    def taps(self) -> int:
        return len(self.offsets) // self.rank

    @property
    def spec(self) -> "NeighboursProblem":
        return replace(self, rows=0, out_rows=0)

    @property
    def work(self) -> int:
        """Roughly the cost of the look-ups, in multiply-adds."""
        return self.out_rows * self.taps * 64

    def displacements(self) -> Array:
        """The taps' offsets, [taps, rank]."""
        return np.array(self.offsets, np.int64).reshape(-1, self.rank)

    @property
    def is_mirrored(self) -> bool:
        """Whether the targets are the sites themselves, and reversing the taps' order negates their offsets."""
        displacements = self.displacements()
        return self.on_itself and np.array_equal(displacements[::-1], -displacements)


def look_up(p: NeighboursProblem, coords: Array, targets: Array | None = None) -> Array:
    """Look every tap of every target up in a dictionary of the sites."""
    row_of: dict[Shape, int] = {}
    for row, site in enumerate(coords.tolist()):
        row_of.setdefault(tuple(site), row)
    table = np.empty((p.taps, p.out_rows), np.int32)
    for tap, offset in enumerate(p.displacements()):
        wanted = (coords if targets is None else targets) + np.array((0, *offset))
        table[tap] = [row_of.get(tuple(site), -1) for site in wanted.tolist()]
    return table


def scattered_sites(draw: Draw, rank: int, dtype: str, centre: int) -> Array:
    """A crowd in which sites may repeat, and sometimes one site so far off that keys need 64 bits."""
    sites = draw.rng.integers(-4, 4, (draw.pick(0, 1, 9, 60, 60), 1 + rank)) + centre
    sites[:, 0] = draw.rng.integers(3, size=len(sites)) * 2 - 1
    sites[:1, 1:] -= draw.pick(0, 0, 2 ** min(36 // rank, 29))
    return draw.arranged(draw.pick(sites, np.unique(sites, axis=0)).astype(dtype))


def _sample(draw: Draw) -> Sample:
    rank = draw.pick(1, 2, 3, 4)
    dtype = draw.pick("int32", "int64")
    centre = draw.pick(0, -1000, 2**30)
    operands = {
        "coords": scattered_sites(draw, rank, dtype, centre),
        "targets": draw.maybe(scattered_sites(draw, rank, dtype, centre)),
    }
    return Sample(operands, {"offsets": draw.ints(-2, 2, rank * draw.pick(1, 2, 7, 30))})


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    offsets = tuple(itertools.chain.from_iterable(itertools.product((-1, 0, 1), repeat=3)))
    yield Sample({"coords": draw.rng.integers(-2, 2, (60, 4), np.int32), "targets": None}, {"offsets": offsets})


NEIGHBOURS = Operator(
    name="neighbours_coo",
    layout="coo",
    kernels="neighbours",
    reads_device=True,
    operands=(
        Operand("coords", Role.INDEX, rows="rows", holder=Indices),
        Operand("targets", Role.INDEX, optional=True, rows="out_rows", holder=Indices, default="coords"),
    ),
    attributes={"offsets": "int[]"},
    outputs=(Output("table", lambda p: (p.taps, p.out_rows), "int32"),),
    describe=NeighboursProblem.of,
    reference=look_up,
    sample=_sample,
    usual=_usual,
)
