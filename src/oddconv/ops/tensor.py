"""The problem of the operators that build, convert or map over a sparse tensor.

Their kernels see a tensor of either layout as `coords` [n, sparse axes] and `features` [n, *dense axes].
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Shape, wanted


class TensorProblem(NamedTuple):
    """A sparse tensor of `shape` that stores `rows` sites of its first `sparse_dim` axes.

    With `channels_first`, a dense result is best laid out in memory with its last axis after its first.
    """

    shape: Shape
    sparse_dim: int
    rows: int
    dtype: str
    channels_first: bool = False

    @property
    def grid(self) -> Shape:
        return self.shape[: self.sparse_dim]

    @property
    def row_shape(self) -> Shape:
        return self.shape[self.sparse_dim :]

    @property
    def work(self) -> int:
        return self.rows * math.prod(self.row_shape)

    @property
    def spec(self) -> str:
        return self.dtype


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which takes microseconds to compute."""
    return dtype.name


def check_sole_input(wrt: str | Iterable[str] | None, name: str) -> None:
    """Check `wrt` for a function that returns its one gradient bare, and so cannot leave it out."""
    if not wanted(wrt, {name: True}):
        raise ValueError(f"wrt must be None or name the only input, {name!r}, got {wrt!r}")
