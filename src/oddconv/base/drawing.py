"""Seeded operands, from which each definition builds its sample cases."""

from typing import NamedTuple, TypeVar

import numpy as np

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.memory import channels_to_end, channels_to_front

T = TypeVar("T")


class Sample(NamedTuple):
    """The operands and attributes of one test call, by name."""

    operands: dict[str, Array | None]
    attributes: dict[str, Attribute]


class Draw:
    """A seeded generator of random operands. Arrays come in any memory order, with gaps and negative strides too."""

    def __init__(self, seed: int, dtype: str = "float32") -> None:
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype

    def pick(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def maybe(self, array: Array) -> Array | None:
        return self.pick(array, None)

    def ints(self, low: int, high: int, count: int) -> Shape:
        return tuple(self.rng.integers(low, high + 1, count).tolist())

    def floats(self, *shape: int, scale: float = 1.0) -> Array:
        return self.arranged((self.rng.standard_normal(shape) * scale).astype(self.dtype))

    def arranged(self, array: Array) -> Array:
        """The same values in one of several memory orders."""
        order = self.rng.integers(6) if array.ndim > 1 else 0
        if order <= 1:
            return self.placed(array)
        if order <= 3:
            return channels_to_front(self.placed(channels_to_end(array)))
        if order == 4:
            return self.placed(array.T).T
        return self.placed(np.repeat(array[..., ::-1], 2, -1))[..., ::-2]

    def placed(self, array: Array) -> Array:
        """A row-major copy of an array, to be an operand's memory. A subclass may allocate it otherwise."""
        return array.copy()

    def window(self, rank: int) -> tuple[Shape, Shape, dict[str, Shape]]:
        """A kernel, an image size that it fits, and a window's other attributes."""
        kernel = self.ints(1, 3, rank)
        dilation = self.ints(1, 2, rank)
        spare = self.ints(1, (150, 15, 4)[rank - 1], rank)
        size = tuple(n + (k - 1) * d for n, k, d in zip(spare, kernel, dilation, strict=True))
        attributes = {"stride": self.ints(1, 2, rank), "padding": self.ints(0, 2, 2 * rank), "dilation": dilation}
        return kernel, size, attributes

    def table(self) -> tuple[int, Array]:
        """A random rulebook: the number of input rows, and a table [taps, outputs] of those rows or -1.

        Several outputs may read one row through one tap, as they do where sites repeat.
        """
        rows, outputs = self.pick((0, 0), (5, 0), (0, 3), (1, 1), (63, 65), (700, 1100), (700, 300), (3, 9000))
        taps = self.pick(1, 8, 27) if outputs < 9000 else 2
        table = self.rng.integers(max(rows, 1), size=(taps, outputs), dtype=np.int32)
        table[self.rng.random(table.shape) >= self.pick(0.05, 0.3, 1) * (rows > 0)] = -1
        return rows, self.arranged(table)
