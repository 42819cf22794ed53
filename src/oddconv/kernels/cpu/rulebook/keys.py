"""What the rulebook kernels share: keys of the narrowest type that numbers a grid, and coordinates as a job's field."""

from typing import NamedTuple, TypeAlias

from oddconv.base.checks import Array
from oddconv.base.sizes import most
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, address
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan

Numbers: TypeAlias = Floats  # of the variant's dtype, which here is an integer type
SENTINELS = 16  # keys above all others after the last, so that a cursor can look ahead

_FEWEST_IN_A_CHUNK = 1024
_MOST_CHUNKS = 128


def key_variant(cells: int, rank: int) -> Variant:
    """The variant for the keys of a grid of `cells` cells: int32 if they fit. A vector is up to two registers."""
    v = Variant("int32" if cells < 2**31 - 1 else "int64", rank=rank)
    return v._replace(lanes=min(2 * host().vector_bytes // v.itemsize, SENTINELS))


def chunk_size(rows: int) -> int:
    """The rows in one task."""
    return most(-(-rows // _MOST_CHUNKS), _FEWEST_IN_A_CHUNK)


def require_row_count(plan: Plan, rows: int) -> None:
    """Record a check that rows can be numbered in int32."""
    plan.require(rows < 2**31, "a rulebook holds fewer than 2**31 sites, got {}; split the batch", rows)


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


def coords_of(array: Array) -> Coords:
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return Coords(
        narrow=array if array.itemsize == 4 else None,
        wide=array if array.itemsize == 8 else None,
        row_step=array.strides[0] // array.itemsize,
        axis_step=array.strides[1] // array.itemsize,
        rows=len(array),
    )


@inline
def coordinate(c: Coords, row: int, axis: int) -> int:
    cell = row * c.row_step + axis * c.axis_step
    value: int = c.wide[cell] if address(c.wide) else c.narrow[cell]
    return value
