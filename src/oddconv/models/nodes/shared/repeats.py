"""A table as a loaded model passes it on when some site has several feature rows.

The work is that of `kernels.cpu.rulebook.every_row`, which is imported late because it needs Numba.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.ops.sites import Sites


class RepeatedRows(NamedTuple):
    """What a `Rulebook` step outputs in place of a plain table when its input has duplicate coordinates."""

    table: Array  # [taps, outputs], indexing the features with the merged rows appended
    rows: Array  # the feature rows of the duplicated sites, grouped by site
    ends: Array  # where each group ends in `rows`

    def extended(self, features: Array, takes_max: bool) -> Array:
        """The features with the merged rows appended, in at least float32, since a sum may overflow float16."""
        from oddconv.kernels.cpu.rulebook.every_row import Groups, append_merged_now

        return append_merged_now(at_least_float32(features), Groups(self.rows, self.ends), takes_max)

    def average(self, features: Array, pool_by_sum: Callable[[Array], Array]) -> Array:
        """Average pooling in which every duplicate row counts: the pooled sum over the pooled count."""
        from oddconv.kernels.cpu.rulebook.every_row import divide_by_counts_now

        extended = self.extended(features, takes_max=False)
        sums: Array = np.require(pool_by_sum(extended), extended.dtype, ["C", "A", "W"])
        divide_by_counts_now(sums, self.table, len(features), self.ends)
        return sums


def at_least_float32(features: Array) -> Array:
    return features.astype(np.promote_types(features.dtype, np.float32), copy=False)


def with_every_row(table: Array, sites: Sites, centre: int) -> Array | RepeatedRows:
    """Extend a table that names only each site's first row, so that a layer reads the site's other rows too.

    If no site repeats, the table is returned as it is. docs/onnx-nodes.md says which taps read the other rows.
    """
    from oddconv.kernels.cpu.rulebook.every_row import group_rows_now

    rewritten = np.array(table, np.int32, order="C")
    groups = group_rows_now(sites, rewritten, centre)
    return RepeatedRows(rewritten, *groups) if len(groups.ends) else table
