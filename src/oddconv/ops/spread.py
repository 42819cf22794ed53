"""A shortcut for a sparse transposed convolution whose kernel size equals its stride. Its table would be nearly empty.

Each output has one input and one tap. So every site is multiplied by all the taps side by side, as a layer of one tap,
and the rows that this makes are put in the outputs' order. What is here serves arrays and tensors alike.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.ops.rulebook import RulebookProblem
from oddconv.ops.sites import Build, Geometry, Sites, submanifold
from oddconv.ops.table import Rulebook

_FEWEST_TAPS = 17  # below that, a table is smaller than the second copy of the output that this needs


def spreads(g: Geometry) -> bool:
    """Whether a layer of this geometry takes the shortcut."""
    if g.kind != "transposed" or g.kernel_size != g.stride or any(g.padding):
        return False
    return max(g.dilation) == 1 and math.prod(g.kernel_size) >= _FEWEST_TAPS


class Spread(NamedTuple):
    """What the shortcut needs: an identity rulebook, each output's row among the products, and the output sites."""

    own: Rulebook  # [1, inputs], in which each site reads itself
    rows: Any  # [outputs]: `input * taps + tap`
    sites: Sites


def spread(sites: Sites, g: Geometry, build: Build, constant: Callable[[Array], Any]) -> Spread:
    """The `Spread` of a layer on `sites`, cached on them.

    `constant` converts a NumPy array to the type, dtype and device of the coordinates.
    """

    def make() -> Spread:
        batch, *size = sites.grid
        ones = [1] * len(g.stride)
        dtype = f"int{8 * sites.array.itemsize}"
        shape = tuple(sites.array.shape)
        p = RulebookProblem.of(
            g.kind, shape, batch, size, g.kernel_size, stride=g.stride, output_padding=g.output_padding, dtype=dtype
        )
        own, _ = sites.follow(submanifold(ones, ones), build)
        taps = np.pad(p.window.displacements(), ((0, 0), (1, 0)))
        reached = sites.array[:, None] * constant(np.array((1, *g.stride))) + constant(taps)
        unsorted = Sites(reached.reshape(-1, shape[1]), (batch, *p.out_size))
        order, out = unsorted.follow(submanifold(ones, ones)._replace(kind="strided"), build)
        return Spread(own, order.array[0], out)

    return sites.derived((Spread, g, sites.grid), make)


def side_by_side(filters: Any, groups: int) -> Any:
    """[taps, C / groups, M] as [1, C / groups, groups * taps * M / groups]."""
    return by_group(filters.swapaxes(0, 1), groups)[None]


def taps_apart(wide: Any, taps: int, groups: int) -> Any:
    """[n, groups * taps * M / groups] as [n, taps, M]."""
    rows, width = wide.shape
    return wide.reshape(rows, groups, taps, width // (groups * taps)).swapaxes(1, 2).reshape(rows, taps, width // taps)


def by_group(rows: Any, groups: int) -> Any:
    """[n, taps, M] as [n, groups * taps * M / groups]: the inverse of `taps_apart`."""
    count, taps, width = rows.shape
    return rows.reshape(count, taps, groups, width // groups).swapaxes(1, 2).reshape(count, taps * width)
