"""NumPy's side of `ops.sites`: read-only coordinates, their merging, and rulebooks in PaddlePaddle's form."""

from typing import Any, NamedTuple

import numpy as np

import oddconv.kernels  # noqa: F401 (which lists the kernels)
from oddconv.base.checks import Array
from oddconv.base.grouping import Groups, merge_sites
from oddconv.dispatch.caller import Caller
from oddconv.ops import rulebook, table
from oddconv.ops.indices import Indices
from oddconv.ops.sites import Geometry, Sites, rulebook_attributes

_RULEBOOK = Caller[tuple[Array | Indices, Array | table.Rulebook]](rulebook.RULEBOOK)


def frozen(array: Array) -> Array:
    """Make an array that only we hold read-only, with the memory that it views."""
    if isinstance(array.base, np.ndarray):
        array.base.flags.writeable = False
    array.flags.writeable = False
    return array


def build(
    sites: Sites, geometry: Geometry, targets: Sites | None, lenient: bool = False
) -> tuple[Indices, table.Rulebook]:
    attributes = {**rulebook_attributes(sites, geometry, targets), "lenient": lenient}
    return rulebook.held_outputs(_RULEBOOK({"coords": sites, "targets": targets}, attributes))


def same_sites(first: Sites, second: Sites) -> bool:
    """Whether both list the same sites in the same order."""
    return first is second or (first.grid == second.grid and np.array_equal(first.array, second.array))


def merged(sites: Sites) -> tuple[Sites, Groups]:
    """The distinct sites in sorted order, and the rows behind each."""

    def make() -> tuple[Sites | None, Groups]:
        coords, groups = merge_sites(sites.array, sites.grid)
        unchanged = np.array_equal(groups.first, np.arange(len(sites.array)))
        return None if unchanged else Sites(coords, sites.grid), groups

    distinct, groups = sites.derived("merged", make)
    return distinct or sites, groups


class PaddleRulebook(NamedTuple):
    """A layer's rulebook in PaddlePaddle's form."""

    pairs: Array  # [3, pairs], in the indices' dtype: tap, input row, output row; by tap, then by input row
    counter: Array  # [taps], int32: the number of pairs of each tap


Rulebook = PaddleRulebook  # the name in pickles of earlier releases


def as_paddle(book: table.Rulebook, dtype: np.dtype) -> PaddleRulebook:
    def make() -> PaddleRulebook:
        columns = []
        for tap, sources in enumerate(book.array):
            outputs = np.flatnonzero(sources >= 0)
            outputs = outputs[sources[outputs].argsort(kind="stable")]
            columns.append(np.array([np.full(len(outputs), tap), sources[outputs], outputs], dtype))
        counter = np.array([column.shape[1] for column in columns], np.int32)
        return PaddleRulebook(frozen(np.concatenate(columns, axis=1)), frozen(counter))

    return book.derived("pairs by tap", make)


class Partner(NamedTuple):
    """A strided layer, as the inverse layer with its key needs to know it."""

    source: Sites
    layer: "Link"


class Link:
    """That layer's geometry. Pickled tensors name this class, and the first release stored its whole problem."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.geometry = state.get("geometry") or Geometry.of("strided", state["problem"].window)
