"""Stand-ins for what a job will be given only when it runs: numbers, pointers, and arrays with a known layout."""

import math
from dataclasses import dataclass, replace

from oddconv.base.checks import ITEMSIZE, Shape


@dataclass(frozen=True)
class Slot:
    """Whatever will be at `place` in a call's block, plus `offset`."""

    place: int
    offset: int = 0


@dataclass(frozen=True)
class View:
    """An array that starts at a slot. As a job's field it is the pointer. Steps count elements."""

    start: Slot
    shape: Shape
    steps: Shape
    dtype: str

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @staticmethod
    def dense(start: Slot, shape: Shape, dtype: str, channels_last: bool = False) -> "View":
        stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
        steps = tuple(math.prod(stored[axis + 1 :]) for axis in range(len(shape)))
        return View(start, shape, (steps[0], 1, *steps[1:-1]) if channels_last else steps, dtype)

    def transpose(self, *axes: int) -> "View":
        return replace(self, shape=tuple(self.shape[a] for a in axes), steps=tuple(self.steps[a] for a in axes))

    def split(self, axis: int, count: int) -> "View":
        """The view with one axis split in two, the outer of size `count`."""
        size = self.shape[axis] // count
        step = self.steps[axis]
        shape = (*self.shape[:axis], count, size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, steps=(*self.steps[:axis], step * size, step, *self.steps[axis + 1 :]))

    def flip(self, axis: int) -> "View":
        step = self.steps[axis]
        start = Slot(self.start.place, self.start.offset + (self.shape[axis] - 1) * step * self.itemsize)
        return replace(self, start=start, steps=(*self.steps[:axis], -step, *self.steps[axis + 1 :]))

    def merged(self, axes: int) -> "View | None":
        """The view with its trailing axes merged so that `axes` remain; None if their steps do not allow it.

        An axis of one element gets the step 1, so that it counts as contiguous.
        """
        rest = [(n, step) for n, step in zip(self.shape[axes - 1 :], self.steps[axes - 1 :], strict=True) if n > 1]
        if any(outer != n * step for (_, outer), (n, step) in zip(rest, rest[1:], strict=False)):  # noqa: RUF007
            return None
        shape = (*self.shape[: axes - 1], math.prod(self.shape[axes - 1 :]))
        steps = (*self.steps[: axes - 1], rest[-1][1] if rest else 1)
        return replace(self, shape=shape, steps=tuple(s if n > 1 else 1 for n, s in zip(shape, steps, strict=True)))

    def is_dense(self, channels_last: bool = False) -> bool:
        expected = View.dense(self.start, self.shape, self.dtype, channels_last).steps
        return all(n <= 1 or a == b for n, a, b in zip(self.shape, self.steps, expected, strict=True))
