"""Arrays of float32 or float64 in a kernel that computes in float64, and is compiled once for both."""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Float32s, Floats, Variant
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.simd.tile import plain


class Reals(NamedTuple):
    """One contiguous array, as a pointer of each width."""

    narrow: Float32s
    wide: Floats
    is_wide: int


def in_float64() -> Variant:
    return plain(host(), "float64")


def stored_as(dtype: str) -> str:
    """The dtype in which such a kernel takes an operand of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def reals(address: int, dtype: str) -> Reals:
    return Reals(narrow=address, wide=address, is_wide=dtype == "float64")


@inline
def read(array: Reals, index: int) -> float:
    value: float = array.wide[index] if array.is_wide else array.narrow[index]
    return value


@inline
def write(array: Reals, index: int, value: float) -> None:
    if array.is_wide:
        array.wide[index] = value
    else:
        array.narrow[index] = value


@inline
def clear(array: Reals, first: int, count: int) -> None:
    for index in range(first << array.is_wide, first + count << array.is_wide):
        array.narrow[index] = 0


@inline
def is_solid(boxes: Reals, first: int, axes: int) -> bool:
    """Whether the box at `first` has finite numbers and positive sides. It is a centre, the sides and a heading."""
    solid = True
    for column in range(2 * axes + 1):
        value = read(boxes, first + column)
        solid &= (value - value == 0) & ((value > 0) | (column < axes) | (column == 2 * axes))
    return solid
