"""Where a sparse tensor stores values, and the rulebooks of those places.

Sites never change, so tensors share them and everything derived from them is cached. Nothing that sites
cache refers back to them: a network's rulebooks are freed with its last tensor, not by the cycle collector.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from oddconv.dispatch.plan import run
from oddconv.kernels import keys
from oddconv.ops.checks import Array, Ints, Shape
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import Kind, RulebookProblem
from oddconv.ops.sites import Groups, merge_sites
from oddconv.ops.tensor import dtype_name


def frozen(array: Array) -> Array:
    """Make an array that only we hold read-only, with the memory that it views."""
    if isinstance(array.base, np.ndarray):
        array.base.flags.writeable = False
    array.flags.writeable = False
    return array


class Sites:
    """`coords` [n, len(grid)] lie inside `grid`, and nobody else may write to them."""

    def __init__(self, coords: Array, grid: Shape) -> None:
        self.coords, self.grid = frozen(coords), grid
        self._links: dict[RulebookProblem, Link] = {}

    def __len__(self) -> int:
        return len(self.coords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sites, (self.coords, self.grid)

    def equals(self, other: "Sites") -> bool:
        """Whether both list the same sites in the same order."""
        return self is other or (self.grid == other.grid and np.array_equal(self.coords, other.coords))

    @cached_property
    def _merge(self) -> "tuple[Sites | None, Groups]":
        coords, groups = merge_sites(self.coords, self.grid)
        unchanged = np.array_equal(groups.first, np.arange(len(self)))
        return None if unchanged else Sites(coords, self.grid), groups

    def merged(self) -> "tuple[Sites, Groups]":
        """The distinct sites in sorted order, and the rows behind each."""
        sites, groups = self._merge
        return self if sites is None else sites, groups

    def problem(self, kind: Kind, kernel_size: Ints, **geometry: Any) -> RulebookProblem:
        """The rulebook's problem for a layer on these sites, whose first axis is the batch."""
        dtype = dtype_name(self.coords.dtype)
        return RulebookProblem.of(
            kind, self.coords.shape, self.grid[0], self.grid[1:], kernel_size, dtype=dtype, **geometry
        )

    def link(self, problem: RulebookProblem) -> "Link":
        """The rulebook of a submanifold, strided or transposed layer."""
        link = self._links.get(problem)
        if link is None:
            coords, table = self.look_up(problem)
            out = None if problem.kind == "submanifold" else Sites(coords, (problem.batch, *problem.out_size))
            link = self._links.setdefault(problem, Link(problem, table, out))
        return link

    def look_up(self, problem: RulebookProblem, **operands: Any) -> tuple[Array, Array]:
        """Run the rulebook kernel, with no cache."""
        check_fits("the rulebook", (problem.window.taps, max(problem.rows, 1)), 4)
        coords, table = run(keys.RULEBOOK, problem, coords=self.coords, **operands)
        return coords, table


class Rulebook(NamedTuple):
    """A layer's rulebook in PaddlePaddle's form."""

    pairs: Array  # [3, pairs], in the indices' dtype: tap, input row, output row; by tap, then by input row
    counter: Array  # [taps], int32: the number of pairs of each tap


class Link:
    """A layer's `table` [taps, outputs], and its output sites: None if they are the input's."""

    def __init__(self, problem: RulebookProblem, table: Array, out: Sites | None) -> None:
        self.problem, self.table, self.out = problem, table, out
        self.inverse_table: Array | None = None

    @cached_property
    def rulebook(self) -> Rulebook:
        columns = []
        for tap, sources in enumerate(self.table):
            outputs = np.flatnonzero(sources >= 0)
            outputs = outputs[sources[outputs].argsort(kind="stable")]
            columns.append(np.array([np.full(len(outputs), tap), sources[outputs], outputs], self.problem.dtype))
        counter = np.array([column.shape[1] for column in columns], np.int32)
        return Rulebook(frozen(np.concatenate(columns, axis=1)), frozen(counter))


class Partner(NamedTuple):
    """A strided layer, as the inverse layer with its key needs to know it."""

    source: Sites
    link: Link

    def inverse_table(self, sites: Sites) -> Array:
        """The table that leads from `sites`, on the layer's output grid, back to its input sites."""
        link, window = self.link, self.link.problem.window
        if sites is link.out and link.inverse_table is not None:
            return link.inverse_table
        problem = sites.problem(
            "inverse",
            window.kernel,
            stride=window.stride,
            padding=window.pad_begin + window.pad_end,
            dilation=window.dilation,
            target_size=link.problem.size,
        )
        table = sites.look_up(problem, targets=self.source.coords)[1]
        if sites is link.out:
            link.inverse_table = table
        return table
