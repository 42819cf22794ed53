"""Sites with no grid on the device, indexed by their keys in the box that bounds them.

The host waits for the device once for each new set: for a caller's coordinates to learn their bounds and whether any
repeats, and for a layer's to learn how many there are.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.kernels.gpu.rulebook.sites import stream_of
from oddconv.ops.bounds import Bounds, row_major_steps
from oddconv.ops.indices import Indices


class BoxIndex(NamedTuple):
    """A set of sites as sorted keys within their bounding box, ready for binary search."""

    keys: Tensor  # [n], sorted: `(coords - low) @ steps`
    rows: Tensor | None  # [n]: the row of each key, the first duplicate first. None if the rows are sorted
    bounds: Bounds
    box: Tensor  # [3, 1 + rank]: low, extent, steps
    distinct: bool


def box_of(bounds: Bounds, device: torch.device) -> Tensor:
    extent: Shape = bounds.extent()
    return torch.tensor([bounds.low, extent, row_major_steps(extent)]).to(device, non_blocking=True)


def index_name(sites: Indices) -> Hashable:
    """The key under which the sites cache their `BoxIndex` for the current stream."""
    return BoxIndex, stream_of(sites)


def index_of(sites: Indices) -> BoxIndex:
    """The sorted keys of at least one site, cached on the sites."""
    return sites.derived(index_name(sites), lambda: _new_index(sites.array))


def _new_index(coords: Tensor) -> BoxIndex:
    """Sort the keys of `coords` [n, 1 + rank] in their bounding box.

    The box is worked out on the device, so that the keys need not wait for it.
    """
    low, high = coords.long().aminmax(dim=0)
    extent = high - low + 1
    steps = torch.cat([extent[1:].flip(0).cumprod(0).flip(0), extent.new_ones(1)])
    keys, rows = ((coords - low) * steps).sum(1).sort(stable=True)
    repeated, *ends = torch.cat([(keys[1:] == keys[:-1]).any()[None], low, high]).tolist()  # the one synchronisation
    bounds = Bounds(tuple(ends[: len(low)]), tuple(ends[len(low) :]))
    bounds.extent()  # which refuses keys that have wrapped
    return BoxIndex(keys, rows, bounds, torch.stack([low, extent, steps]), distinct=not repeated)
