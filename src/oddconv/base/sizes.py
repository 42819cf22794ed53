"""Sizes that are known only when a kernel runs, such as a scan's row count.

A `Size` stands wherever an int does. Arithmetic on it builds a formula, which a plan evaluates in each call
(`kernels.cpu.runtime.plan`). So the code that chooses tiles and counts tasks is written once, and serves both a
given image and a native library that takes any.

Three things differ from an int:

- `min`, `max` and `if` need an answer now. Use `least`, `most` and `choose`, which take plain ints too.
- `a == b` says whether both are the same formula. `equal(a, b)` compares their values.
- `<`, `<=`, `>` and `>=` give a `Size` that is 0 or 1. Combine those with `&` and `|`.

>>> rows = Variable("rows")
>>> least(-(-rows // 64), 32)
least(multiply(divide(multiply(rows, -1), 64), -1), 32)
>>> rows + 2 - 2 == rows, least(-(-100 // 64), 32)
(True, 2)
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

LARGEST = 2**63 - 1

# What each operation of a formula computes. The planner has the same list, and numbers it in this order.
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "remainder": operator.mod,
    "least": min,
    "most": max,
    "less": operator.lt,
    "equal": operator.eq,
    "both": operator.and_,
    "either": operator.or_,
    "keep": lambda value, condition: value if condition else 0,
    "bit_length": lambda value, _: value.bit_length(),
    "power_of_two": lambda exponent, _: 1 << exponent,
    "capped_product": lambda a, b: min(a * b, LARGEST),
}

_serials = itertools.count()
_assumed: ContextVar[list["Size"] | None] = ContextVar("assumed", default=None)

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Size(_Integer):
    """A 64-bit integer whose value is not known yet. It is a `Variable` or a `Formula`."""

    __array_ufunc__ = None  # so that NumPy's integers leave the arithmetic to us

    def __init__(self) -> None:
        self.serial = next(_serials)

    def __bool__(self) -> bool:
        assumed = _assumed.get()
        if assumed is None:
            raise TypeError(f"{self} is known only when the kernel runs; use least, most or choose")
        assumed.append(self)
        return False

    def __neg__(self) -> int:
        return _product(self, -1)

    def bit_length(self) -> int:
        return _apply("bit_length", self, 0)


class Variable(Size):
    """A size that is given to a plan, or that one of its steps sets. It is 0 until then."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Formula(Size):
    """One of `OPERATIONS` on two sizes. Equal formulas are one object."""

    def __init__(self, operation: str, left: int, right: int) -> None:
        super().__init__()
        self.operation = operation
        self.left = left
        self.right = right

    def __repr__(self) -> str:
        return f"{self.operation}({self.left}, {self.right})"


_formulas: "weakref.WeakValueDictionary[tuple[str, int, int], Formula]" = weakref.WeakValueDictionary()


def _apply(operation: str, left: int, right: int) -> int:
    if not isinstance(left, Size) and not isinstance(right, Size):
        return int(OPERATIONS[operation](left, right))
    left, right = (each if isinstance(each, Size) else operator.index(each) for each in (left, right))
    key = operation, left, right
    formula = _formulas.get(key)
    if formula is None:
        formula = _formulas[key] = Formula(*key)
    return formula


def split_constant(size: int) -> tuple[int, int]:
    """A size as the sum of its unknown part, or 0, and a constant."""
    if not isinstance(size, Size):
        return 0, operator.index(size)
    if isinstance(size, Formula) and size.operation == "add" and not isinstance(size.right, Size):
        return size.left, size.right
    return size, 0


def _sum(a: int, b: int) -> int:
    """Constants are gathered at the end, so that `n + 1 - 1` is `n`."""
    first, first_constant = split_constant(a)
    second, second_constant = split_constant(b)
    unknown = second if first == 0 else first if second == 0 else _apply("add", first, second)
    constant = first_constant + second_constant
    return _apply("add", unknown, constant) if constant else unknown


def _factors(size: int) -> list[int]:
    if isinstance(size, Formula) and size.operation == "multiply":
        return [*_factors(size.left), *_factors(size.right)]
    return [size]


def _product(a: int, b: int) -> int:
    """Factors are put in one order, so that an array's steps compare equal however they were multiplied."""
    factors = [*_factors(a), *_factors(b)]
    unknown = sorted((each for each in factors if isinstance(each, Size)), key=lambda each: each.serial)
    constant = functools.reduce(operator.mul, (int(each) for each in factors if not isinstance(each, Size)), 1)
    if constant == 0:
        return 0
    ordered: list[int] = [*unknown] if constant == 1 else [*unknown, constant]
    return functools.reduce(functools.partial(_apply, "multiply"), ordered)


def _quotient(a: int, b: int) -> int:
    return a if b == 1 else _apply("divide", a, b)


def _binary(name: str, function: Callable[[int, int], int], reflected: str | None = None) -> None:
    setattr(Size, f"__{name}__", function)
    setattr(Size, f"__{reflected or 'r' + name}__", lambda self, other: function(other, self))


_binary("add", _sum)
_binary("sub", lambda a, b: _sum(a, -b))
_binary("mul", _product)
_binary("floordiv", _quotient)
_binary("mod", lambda a, b: _apply("remainder", a, b))
_binary("and", lambda a, b: _apply("both", a, b))
_binary("or", lambda a, b: _apply("either", a, b))
_binary("lshift", lambda a, b: _product(a, _apply("power_of_two", b, 0)))
_binary("rshift", lambda a, b: _quotient(a, _apply("power_of_two", b, 0)))
_binary("lt", lambda a, b: _apply("less", a, b), reflected="gt")
_binary("le", lambda a, b: equal(_apply("less", b, a), 0), reflected="ge")


def least(*sizes: int) -> int:
    return functools.reduce(functools.partial(_apply, "least"), sizes)


def most(*sizes: int) -> int:
    return functools.reduce(functools.partial(_apply, "most"), sizes)


def equal(a: int, b: int) -> int:
    """1 if the values are equal, and otherwise 0."""
    return 1 if a is b else _apply("equal", a, b)


def choose(condition: int, if_true: int, if_false: int) -> int:
    """`if_true if condition else if_false`. Both are computed."""
    if not isinstance(condition, Size):
        return if_true if condition else if_false
    return _apply("keep", if_true, condition) + _apply("keep", if_false, equal(condition, 0))


def volume(sizes: Iterable[int]) -> int:
    """The product of sizes that are not negative, or `LARGEST` where that would overflow."""
    return functools.reduce(functools.partial(_apply, "capped_product"), sizes, 1)


@contextmanager
def assuming() -> Iterator[list[Size]]:
    """In a `with` block, `if size:` takes the size for 0, and adds it to a list that the caller must check later.

    Validation has the form `if wrong: raise`, so running it here collects its conditions.
    """
    assumed: list[Size] = []
    token = _assumed.set(assumed)
    try:
        yield assumed
    finally:
        _assumed.reset(token)
