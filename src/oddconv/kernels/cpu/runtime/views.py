"""A stand-in for an array that a job will be given only when it runs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from oddconv.base.checks import ITEMSIZE, Shape
from oddconv.base.sizes import Size


def itemsize(dtype: str) -> int:
    return ITEMSIZE.get(dtype) or np.dtype(dtype).itemsize


def _may_be_long(size: int) -> bool:
    return isinstance(size, Size) or size > 1


@dataclass(frozen=True)
class View:
    """An array with a known layout. As a job's field it is the pointer.

    `start` is its address, and steps count elements. Any of these numbers may be a `Size`.
    """

    start: int
    shape: Shape
    steps: Shape
    dtype: str

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @staticmethod
    def dense(start: int, shape: Shape, dtype: str, channels_last: bool = False) -> "View":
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

    def part(self, axis: int, first: int, count: int) -> "View":
        """The view of `count` places along one axis, from `first` on."""
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return replace(self, start=self.start + first * self.steps[axis] * self.itemsize, shape=shape)

    def flip(self, axis: int) -> "View":
        step = self.steps[axis]
        start = self.start + (self.shape[axis] - 1) * step * self.itemsize
        return replace(self, start=start, steps=(*self.steps[:axis], -step, *self.steps[axis + 1 :]))

    def merged(self, axes: int) -> "View | None":
        """The view with its trailing axes merged so that `axes` remain; None if their steps do not allow it.

        An axis of one element gets the step 1, so that it counts as contiguous.
        """
        trailing = zip(self.shape[axes - 1 :], self.steps[axes - 1 :], strict=True)
        rest = [(n, step) for n, step in trailing if _may_be_long(n)]
        if any(outer != n * step for (_, outer), (n, step) in zip(rest, rest[1:], strict=False)):  # noqa: RUF007
            return None
        shape = (*self.shape[: axes - 1], math.prod(self.shape[axes - 1 :]))
        steps = (*self.steps[: axes - 1], rest[-1][1] if rest else 1)
        steps = tuple(step if _may_be_long(n) else 1 for n, step in zip(shape, steps, strict=True))
        return replace(self, shape=shape, steps=steps)

    def is_dense(self, channels_last: bool = False) -> bool:
        expected = View.dense(self.start, self.shape, self.dtype, channels_last).steps
        return all(a == b for n, a, b in zip(self.shape, self.steps, expected, strict=True) if _may_be_long(n))
