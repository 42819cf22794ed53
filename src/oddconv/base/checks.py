"""Argument checks that several operators share. Each error names the argument and its value."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = int | Sequence[int]
Attribute: TypeAlias = str | bool | int | float | Sequence[float] | None  # an argument of an operator that is no array
AttributeValues: TypeAlias = Mapping[str, Attribute]

FLOATS = ("float16", "float32", "float64")
ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_FLOAT_NAMES = {np.dtype(name).type: name for name in FLOATS}  # `dtype.name` takes microseconds
_LARGEST = 2**31 - 1


def integers(name: str, value: Any) -> Shape:
    """An integer or a sequence of integers, as a tuple."""
    if type(value) is int:
        return (value,)
    try:
        return tuple(map(operator.index, value if type(value) in (tuple, list) or np.iterable(value) else (value,)))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}") from None


def hashable(name: str, value: Ints) -> Ints:
    """An integer or a sequence of them as an int or a tuple, so that it can be part of a cache's key."""
    return value if type(value) is int else integers(name, value)


def per_axis(name: str, value: Ints, rank: int, minimum: int) -> Shape:
    """One integer for each of `rank` axes; a lone integer stands for all of them."""
    values = integers(name, value)
    if len(values) == 1:
        values *= rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one integer or {rank} of them, got {value!r}")
    if min(values) < minimum or max(values) > _LARGEST:
        raise ValueError(f"{name} must be at least {minimum} and below 2**31, got {value!r}")
    return values


def expect_shape(name: str, shape: Sequence[int] | None, expected: Sequence[int], meaning: str) -> None:
    """Refuse an operand of another shape. `None` is an optional operand that was left out."""
    if shape is not None and tuple(shape) != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)} ({meaning}), got {tuple(shape)}")


def shape_of(operand: Array | None) -> Shape | None:
    return None if operand is None else tuple(operand.shape)


def float_dtype(**operands: Array | None) -> str:
    """The dtype of the first operand. The others share it, or are float32 beside float16."""
    first = ""
    dtype = ""
    for name, array in operands.items():
        if array is None:
            if not first:
                raise TypeError(f"{name} must be an array, got None")
            continue
        found = _FLOAT_NAMES.get(array.dtype.type)
        if found is None:
            raise TypeError(f"{name} must be float16, float32 or float64, got {array.dtype}; convert it with astype")
        if not first:
            first = name
            dtype = found
        elif found != dtype and (dtype, found) != ("float16", "float32"):
            raise TypeError(f"{name} is {found} but {first} is {dtype}; use {name}.astype('{dtype}')")
    return dtype


def wanted(wrt: str | Iterable[str] | None, operands: Mapping[str, object]) -> frozenset[str]:
    """The names of the gradients to compute: those in `wrt`, or one for every operand given."""
    given = [name for name, operand in operands.items() if operand is not None]
    if wrt is None:
        return frozenset(given)
    names = frozenset([wrt] if isinstance(wrt, str) else wrt)
    if unknown := names.difference(given):
        raise ValueError(f"wrt names {sorted(unknown)}, but the inputs given are {given}")
    return names
