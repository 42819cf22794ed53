"""Refusing the sparse layer settings for which PaddlePaddle's result differs from what the settings say."""

from collections.abc import Sequence

import numpy as np

from oddconv.base.checks import Ints, Shape, integers
from oddconv.base.window import Window
from oddconv.ops.sites import Geometry
from oddconv.sparse.sites import Link, Partner
from oddconv.sparse.tensor import CooTensor


def check_submanifold(kernel: Sequence[int], dilations: Sequence[int]) -> None:
    """Refuse an even or dilated submanifold kernel, for which Paddle's fixed padding changes the grid."""
    if any(taps % 2 == 0 or (taps > 1 and dilation > 1) for taps, dilation in zip(kernel, dilations, strict=True)):
        raise ValueError(
            f"a submanifold convolution with the kernel {list(kernel)} and dilations={list(dilations)} is not "
            "supported: with dilation or an even kernel Paddle changes the grid and loses sites. Use an odd kernel "
            "without dilation, or oddconv.sparse.conv, which keeps every site"
        )


def shared_key(key: str, kernel: Sequence[int]) -> ValueError:
    """The error for a `key` that is reused with another kernel or other sites, where Paddle would take stale pairs."""
    return ValueError(
        f"key={key!r:.60} is also that of an earlier layer with another kernel or other sites, whose pairs Paddle "
        f"would use for this kernel {list(kernel)}; give each of them a key of its own"
    )


def keyed(x: CooTensor, kernel: Shape, key: str) -> CooTensor:
    """Record on `x` that a submanifold layer has used `key`, and refuse a conflicting use. Later tensors inherit it."""
    note = f"{key} (submanifold)"  # the key itself is kept for a strided layer
    geometry = Geometry.of("submanifold", Window.of(len(kernel), kernel, 1, 0, 1), 0)
    earlier = x._partners.get(note)
    if earlier is None and key not in x._partners:
        return CooTensor(x._sites, x.values, {**x._partners, note: Partner(x._sites, Link(geometry))})
    if earlier is None or earlier.layer.geometry != geometry:
        raise shared_key(key, kernel)
    if earlier.source is not x._sites and not np.array_equal(earlier.source.array, x._sites.array):
        raise shared_key(key, kernel)
    return x


def sparse_padding(paddings: Ints, rank: int) -> Shape:
    """One padding for each axis. A list with one for each end is refused if Paddle would misread it.

    Paddle accepts such a list, but reads only its first half, as one for each axis.
    """
    pads = integers("paddings", paddings)
    if len(pads) != 2 * rank:
        return pads
    if not pads[::2] == pads[1::2] == pads[:rank]:
        raise ValueError(
            f"paddings={list(pads)} is not supported, since Paddle would pad both ends by {list(pads[:rank])}; give "
            "one for each axis, or use oddconv.sparse, which pads each end by itself"
        )
    return pads[:rank]
