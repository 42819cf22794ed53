"""What the rulebook kernels share: keys of the narrowest type that numbers a grid, and coordinates as a job's field."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from oddconv.base.checks import Shape
from oddconv.base.sizes import equal, most, volume
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, address
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan, Write
from oddconv.kernels.cpu.runtime.views import View

Numbers: TypeAlias = Floats  # of the variant's dtype, which here is an integer type
SENTINELS = 16  # keys above all others after the last, so that a cursor can look ahead

_FEWEST_IN_A_CHUNK = 1024
_MOST_CHUNKS = 128


class KeyWidth(NamedTuple):
    """Whether a call's keys are int64. They are int32 where the grid's cells fit."""

    is_wide: int
    rank: int

    @staticmethod
    def of(cells: int, rank: int) -> "KeyWidth":
        return KeyWidth(cells >= 2**31 - 1, rank)

    @property
    def itemsize(self) -> int:
        return 4 + 4 * self.is_wide

    def temporary(self, plan: Plan, count: int) -> int:
        """The address of room for `count` keys."""
        return plan.temporary((count * self.itemsize,), "uint8").start

    def variants(self, plan: Plan) -> Iterator[Variant]:
        """Each width's variant. What a loop over them records runs only in calls of that width.

        A vector is up to two registers.
        """
        for is_wide, dtype in enumerate(("int32", "int64")):
            v = Variant(dtype, rank=self.rank)
            with plan.when(equal(self.is_wide, is_wide)):
                yield v._replace(lanes=min(2 * host().vector_bytes // v.itemsize, SENTINELS))


def chunk_size(rows: int) -> int:
    """The rows in one task."""
    return most(-(-rows // _MOST_CHUNKS), _FEWEST_IN_A_CHUNK)


def require_row_count(plan: Plan, rows: int) -> None:
    """Record a check that rows can be numbered in int32."""
    plan.require(rows < 2**31, "a rulebook holds fewer than 2**31 sites, got {}; split the batch", rows)


def require_fits(plan: Plan, what: str, shape: Shape, itemsize: int, memory: int) -> None:
    """Record a check that an array of two axes takes at most `memory` bytes."""
    size = volume((*shape, itemsize))
    tenths = [(count // 2**20 * 10 + 512) // 1024 for count in (size, memory)]
    message = " of shape ({}, {}) needs {}.{} GiB, but this machine has {}.{} GiB; use a smaller batch or grid"
    with plan.when(size > memory):
        plan.require(0, what + message, *shape, *(digits for count in tenths for digits in (count // 10, count % 10)))


def write_integers(plan: Plan, start: int, values: Sequence[int]) -> None:
    """Record stores of int64 values, from the address `start` on."""
    plan.steps += [Write(start + 8 * i, value) for i, value in enumerate(values)]


@inline
def write_sentinels(v: Variant, end: Numbers) -> None:
    for i in range(SENTINELS):
        end[i] = 2**31 - 1 if v.itemsize == 4 else 2**63 - 1


@inline
def quotient(v: Variant, number: int, divisor: int, reciprocal: float) -> int:
    """`number // divisor`, for a number that is not negative.

    Below 2**31 a product with the reciprocal is exact, and several times faster than a division.
    """
    return int((number + 0.5) * reciprocal) if v.itemsize == 4 else number // divisor


class Coords(NamedTuple):
    """An int32 or int64 array [rows, 1 + rank]; the pointer of the other width is null."""

    narrow: Int32s
    wide: Int64s
    row_step: int
    axis_step: int
    rows: int


def coords_in(view: View) -> Coords:
    """The field for an array of a plan."""
    return Coords(
        narrow=view if view.itemsize == 4 else None,
        wide=view if view.itemsize == 8 else None,
        row_step=view.steps[0],
        axis_step=view.steps[1],
        rows=view.shape[0],
    )


@inline
def coordinate(c: Coords, row: int, axis: int) -> int:
    cell = row * c.row_step + axis * c.axis_step
    value: int = c.wide[cell] if address(c.wide) else c.narrow[cell]
    return value
