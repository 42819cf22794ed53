"""Support for sparse input with duplicate coordinates, where one site has several feature rows.

The rows of each such site are merged into one new row, which is appended to the features. The neighbour table is
rewritten to point to it, so the kernels need not know of duplicates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.ops.rulebook import NO_CENTRE


class RepeatedRows(NamedTuple):
    """What a `Rulebook` step outputs in place of a plain table when its input has duplicate coordinates."""

    table: Array  # [taps, outputs], indexing the features with the merged rows appended
    rows: Array  # the feature rows of the duplicated sites, grouped by site
    starts: Array  # where each group begins in `rows`

    def extended(self, features: Array, merge: np.ufunc) -> Array:
        """The features with the merged rows appended, in at least float32, since a sum may overflow float16."""
        wide = features.astype(np.promote_types(features.dtype, np.float32), copy=False)
        return np.concatenate([wide, merge.reduceat(wide[self.rows], self.starts)])

    def average(self, features: Array, pool_by_sum: Callable[[Array], Array]) -> Array:
        """Average pooling in which every duplicate row counts: the pooled sum over the pooled count."""
        sums = pool_by_sum(self.extended(features, np.add))
        counts = pool_by_sum(self.extended(np.ones((len(features), 1), sums.dtype), np.add))
        return np.asarray(sums / np.maximum(counts, 1))


def with_every_row(table: Array, coords: Array, centre: int) -> Array | RepeatedRows:
    """Extend a table that names only each site's first row, so that a layer reads the site's other rows too.

    If no site repeats, the table is returned as it is. docs/onnx-nodes.md says which taps read the other rows.
    """
    order = np.lexsort(coords.T[::-1])
    follows = np.zeros(len(coords), bool)
    follows[1:] = (coords[order[1:]] == coords[order[:-1]]).all(1)
    if not follows.any():
        return table
    repeats = follows | np.roll(follows, -1)
    rows = order[repeats]
    starts = np.flatnonzero(~follows[repeats])
    renamed = np.append(np.arange(len(coords)), -1).astype(np.int32)
    renamed[rows[starts]] = len(coords) + np.arange(len(starts))
    if centre == NO_CENTRE:
        return RepeatedRows(renamed[table], rows, starts)
    before = renamed[table[:centre]]
    before[:, order[follows]] = -1
    return RepeatedRows(np.concatenate([before, table[centre:]]), rows, starts)
