"""An integer array that nobody writes to, together with whatever has been derived from it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Indices:
    """A read-only integer array with a cache, `known`, of what has been computed from it. It is the array's *holder*.

    `array` is NumPy's or PyTorch's, on any device. Nothing in `known` may refer to it.
    """

    def __init__(self, array: Any, known: dict[Hashable, Any] | None = None) -> None:
        self.array = array
        self.known = {} if known is None else known

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.array,)

    def derived(self, name: Hashable, make: Callable[[], T]) -> T:
        """What `make` computes from the array, computed once for all who ask."""
        value: T | None = self.known.get(name)
        if value is None:
            value = self.known[name] = make()
        return value


def bare(operand: Any) -> Any:
    """An operand's array, whether or not it comes as `Indices`."""
    return operand.array if isinstance(operand, Indices) else operand
