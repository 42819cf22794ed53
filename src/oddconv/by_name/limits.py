"""The settings of a sparse layer with which PaddlePaddle does not compute what they say. They are refused."""

from collections.abc import Sequence

import numpy as np

from oddconv.base.checks import Ints, Shape, integers
from oddconv.base.window import Window
from oddconv.ops.sites import Geometry
from oddconv.sparse.sites import Link, Partner
from oddconv.sparse.tensor import CooTensor


def check_submanifold(kernel: Sequence[int], dilations: Sequence[int]) -> None:
    """Paddle always pads by half the kernel, and then compares the cell numbers of two grids that may differ."""
    if any(taps % 2 == 0 or (taps > 1 and dilation > 1) for taps, dilation in zip(kernel, dilations, strict=True)):
        raise ValueError(
            f"a submanifold convolution with the kernel {list(kernel)} and dilations={list(dilations)} is not "
            "supported: with dilation or an even kernel Paddle changes the grid and loses sites. Use an odd kernel "
            "without dilation, or oddconv.sparse.conv, which keeps every site"
        )


def shared_key(key: str, kernel: Sequence[int]) -> ValueError:
    """A submanifold layer of Paddle's takes the pairs that are stored under its key, even if they are not its own."""
    return ValueError(
        f"key={key!r:.60} is also that of an earlier layer with another kernel or other sites, whose pairs Paddle "
        f"would use for this kernel {list(kernel)}; give each of them a key of its own"
    )


def keyed(x: CooTensor, kernel: Shape, key: str) -> CooTensor:
    """`x` with a note that a submanifold layer has used `key` on its sites, which later tensors inherit."""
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
    """One padding for each axis. Paddle also takes one for each end, but reads the first half as one for each axis."""
    pads = integers("paddings", paddings)
    if len(pads) != 2 * rank:
        return pads
    if not pads[::2] == pads[1::2] == pads[:rank]:
        raise ValueError(
            f"paddings={list(pads)} is not supported, since Paddle would pad both ends by {list(pads[:rank])}; give "
            "one for each axis, or use oddconv.sparse, which pads each end by itself"
        )
    return pads[:rank]
