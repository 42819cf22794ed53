"""A rulebook as data: the table that a sparse layer reads, and what is known of it.

The operators in `rulebook` and `neighbours` build one, and those in `sparse_conv` and `sparse_pool` read it.
"""

from typing import Any, NamedTuple

from oddconv.ops.indices import Indices
from oddconv.ops.operator import Operand, Role


class Structure(NamedTuple):
    """What the builder of a table knows about it. The default assumes nothing."""

    injective: bool = False  # no two outputs read the same row through the same tap
    symmetric: bool = False  # the table with its taps reversed is its own reverse table


_UNKNOWN = Structure()
_INJECTIVE = Structure(injective=True)
_SYMMETRIC = Structure(injective=True, symmetric=True)


# The entries of a rulebook's `known` that its builder wrote. Unlike the others, no later kernel works them out again.
BUILDER_FACTS = frozenset({"structure", "distinct sources"})


class Rulebook(Indices):
    """A sparse layer's neighbour table [taps, outputs], of input rows or -1, with a cache of its other forms.

    Kernels keep there its pairs by tap, its reverse table and a GPU's schedule.
    """

    @property
    def structure(self) -> Structure:
        known: Structure = self.known.get("structure", _UNKNOWN)
        return known

    @property
    def has_distinct_sources(self) -> bool:
        """Whether the input sites are known to have no duplicates, so that the table leaves no row out."""
        return "distinct sources" in self.known


TABLE = Operand("table", Role.INDEX, rows="out_rows", rows_axis=1, holder=Rulebook)


def with_structure(table: Any, distinct: bool, mirrored: bool) -> Rulebook:
    """Wrap a table as a `Rulebook`: injective if its output sites are `distinct`, symmetric if also `mirrored`."""
    return Rulebook(table, {"structure": (_SYMMETRIC if mirrored else _INJECTIVE) if distinct else _UNKNOWN})
