"""Numbering, sorting and merging the sites of a sparse tensor.

`coords` is [n, axes], whole numbers of any dtype and strides; `grid` has a size for each of those axes.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddconv.base.checks import Array, Shape

_FEW_GROUPS = 32


@dataclass(frozen=True, eq=False)
class Groups:
    """Rows grouped by equal keys. Groups ascend by key, and a group's rows by their number."""

    order: Array  # [n]: the rows, group by group
    starts: Array  # [m]: where each group begins in `order`

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def counts(self) -> Array:
        """[m]: the number of rows in each group."""
        counts = np.full(len(self), len(self.order))
        counts[:-1] = self.starts[1:]
        counts -= self.starts
        return counts

    @cached_property
    def first(self) -> Array:
        """[m]: each group's first row."""
        return self.order.take(self.starts)

    @cached_property
    def of_row(self) -> Array:
        """[n]: each row's group."""
        groups = np.empty(len(self.order), np.int64)
        groups[self.order] = np.repeat(np.arange(len(self)), self.counts)
        return groups

    def sum(self, values: Array) -> Array:
        """Sum `values` [n, ...] within each group.

        Round k adds the k-th row of every group that has one. The last few, long groups are summed singly, and
        in float64, since a long running sum in float32 drifts.
        """
        sums = values.take(self.first, axis=0)
        if len(self) == len(values):
            return sums
        sums = sums.astype(summing_dtype(values.dtype), copy=False)
        done = 1
        longer = np.flatnonzero(self.counts > 1)
        while len(longer) > _FEW_GROUPS:
            sums[longer] += values.take(self.order[self.starts[longer] + done], axis=0)
            done += 1
            longer = longer[self.counts[longer] > done]
        long_dtype = np.promote_types(sums.dtype, np.float64) if sums.dtype.kind in "fc" else sums.dtype
        for group, start, count in zip(longer, self.starts[longer], self.counts[longer], strict=True):
            sums[group : group + 1] += values[self.order[start + done : start + count]].sum(0, long_dtype)
        return sums.astype(values.dtype, copy=False)


def summing_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which to accumulate: float32 for float16, and otherwise the dtype itself."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def check_inside(coords: Array, grid: Shape) -> None:
    """Raise a ValueError that names the first row outside the grid, if there is one."""
    if not len(coords) or all(axis.min() >= 0 and axis.max() < size for axis, size in zip(coords.T, grid, strict=True)):
        return
    row = int(((coords < 0) | (coords >= np.array(grid))).any(1).argmax())
    raise ValueError(
        f"indices: row {row} is {tuple(coords[row].tolist())}, outside the grid {grid}; drop such sites or "
        "enlarge the shape"
    )


def site_keys(coords: Array, grid: Shape) -> Array:
    """The row-major number of each site's cell, as int64."""
    if math.prod(grid) >= 2**63:
        raise ValueError(f"the grid {grid} is too large for 64-bit keys; use a smaller shape or larger voxels")
    keys = coords[:, 0].astype(np.int64)
    for axis, size in zip(coords.T[1:], grid[1:], strict=True):
        keys *= size
        np.add(keys, axis, out=keys, dtype=np.int64, casting="unsafe")
    return keys


def group_keys(keys: Array) -> Groups:
    """Group rows by their non-negative int64 keys, which are overwritten."""
    order = np.arange(len(keys))
    row_bits = len(keys).bit_length()
    if (keys[1:] < keys[:-1]).any():
        if int(keys.max()).bit_length() + row_bits < 64:  # a plain sort is vectorised; a stable argsort is not
            keys <<= row_bits
            keys |= order
            keys.sort()
            np.bitwise_and(keys, (1 << row_bits) - 1, out=order)
            keys >>= row_bits
        else:
            order = keys.argsort(kind="stable")
            keys = keys[order]
    begins = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:])
    return Groups(order, np.flatnonzero(begins))


def merge_sites(coords: Array, grid: Shape) -> tuple[Array, Groups]:
    """The distinct sites in sorted order, and the rows behind each. A union is the merge of a concatenation."""
    groups = group_keys(site_keys(coords, grid))
    return coords.T.take(groups.first, axis=1).T, groups


def find_sites(coords: Array, sorted_coords: Array, grid: Shape) -> Array:
    """The row of each of `coords` among the distinct `sorted_coords`, or -1."""
    keys = site_keys(coords, grid)
    known = site_keys(sorted_coords, grid)
    rows = np.searchsorted(known, keys)
    return np.where(np.append(known, -1)[rows] == keys, rows, -1)
