"""What convolution and pooling share: the route from a layer's input sites to its output sites."""

from collections.abc import Mapping
from typing import NamedTuple

from oddconv.base.checks import Array, Ints
from oddconv.base.window import Window
from oddconv.ops.rulebook import Kind
from oddconv.ops.sites import Geometry, Sites
from oddconv.ops.spread import spread, spreads
from oddconv.ops.table import Rulebook
from oddconv.sparse.sites import Link, PaddleRulebook, Partner, as_paddle, build
from oddconv.sparse.tensor import CooTensor, row_for


class Route(NamedTuple):
    """A layer's rulebook, its output sites, and the strided layers that an inverse layer could undo."""

    table: Rulebook
    sites: Sites
    partners: Mapping[str, Partner]
    rows: Array | None = None  # those of a `Spread`, whose table this then has

    def tensor(self, values: Array) -> CooTensor:
        return CooTensor(self.sites, values, self.partners)


def spatial_rank(op: str, x: CooTensor) -> int:
    """Check that `x` is a layer's input, and count its spatial axes."""
    row_for(op, x=x)
    if x.values.ndim != 2 or not 2 <= x.sparse_dim <= 5:
        raise ValueError(
            f"x must have shape (N, 1 to 4 spatial sizes, C), with only C dense, got {x.shape} with "
            f"{x.sparse_dim} sparse axes; from_dense takes sparse_dim={len(x.shape) - 1} for that"
        )
    return x.sparse_dim - 1


def route(
    x: CooTensor,
    kind: Kind,
    kernel_size: Ints,
    *,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    output_padding: Ints = 0,
    key: str | None = None,
) -> Route:
    """The route of a layer that finds its own output sites. A strided one becomes the partner named `key`."""
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string or None, got {key!r}")
    if not 2 <= x.sparse_dim <= 5:
        raise ValueError(f"the grid needs a batch axis and 1 to 4 spatial sizes, got {x._sites.grid}")
    geometry = Geometry.of(kind, Window.of(x.sparse_dim - 1, kernel_size, stride, padding, dilation), output_padding)
    if spreads(geometry):
        own, rows, sites = spread(x._sites, geometry, build, lambda array: array.astype(x._sites.array.dtype))
        return Route(own, sites, x._partners, rows)
    table, sites = x._sites.follow(geometry, build)
    partners = x._partners
    if key and kind == "strided":
        partners = {**partners, key: Partner(x._sites, Link(geometry))}
    return Route(table, sites, partners)


def inverse_route(x: CooTensor, kernel_size: Ints, key: str | None) -> Route:
    """The route back to the sites that the strided layer named `key` received."""
    if key is None or key not in x._partners:
        raise ValueError(
            f"key {key!r} names no strided layer that x has passed through, only {list(x._partners)}; give "
            "that key to the convolution or pooling to invert"
        )
    source = x._partners[key].source
    geometry = x._partners[key].layer.geometry
    grid = (source.grid[0], *geometry.out_size(source.grid[1:]))
    if kernel_size != geometry.kernel_size or x._sites.grid != grid:
        raise ValueError(
            f"key {key!r} names a layer with kernel size {geometry.kernel_size} and output grid {grid}, but weight "
            f"has {kernel_size} and x has {x._sites.grid}"
        )
    return Route(x._sites.back(geometry, source, build), source, x._partners)


def rulebook(
    x: CooTensor, kernel_size: Ints, *, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1, subm: bool = False
) -> PaddleRulebook:
    """The rulebook of a layer on `x` (N, *size, C): which input row each tap adds to which output row.

    The window's arguments are those of `conv`. Later layers of this geometry reuse the work.

    Returns:
        `pairs` [3, pairs], whose rows are the tap, the input row and the output row, and `counter` [taps], the number
            of pairs of each tap.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.array([[1], [3]], "float32"), shape=(1, 4, 4, 4, 1))
    >>> sparse.rulebook(x, 3, subm=True).pairs.T.tolist()
    [[12, 0, 1], [13, 0, 0], [13, 1, 1], [14, 1, 0]]
    """
    row_for("sparse_conv3d", x=x)
    kind: Kind = "submanifold" if subm else "strided"
    return as_paddle(
        route(x, kind, kernel_size, stride=stride, padding=padding, dilation=dilation).table, x.indices.dtype
    )
