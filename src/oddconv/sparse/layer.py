"""What convolution and pooling share: the route from a layer's input sites to its output sites."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from oddconv.ops.checks import Array, Ints
from oddconv.ops.rulebook import Kind
from oddconv.sparse.sites import Link, Partner, Rulebook, Sites
from oddconv.sparse.tensor import CooTensor, row_for


class Route(NamedTuple):
    table: Array  # [taps, outputs]
    sites: Sites
    partners: Mapping[str, Partner]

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


def _link(x: CooTensor, kind: Kind, kernel_size: Ints, **geometry: Any) -> Link:
    return x._sites.link(x._sites.problem(kind, kernel_size, **geometry))


def route(x: CooTensor, kind: Kind, kernel_size: Ints, key: str | None = None, **geometry: Any) -> Route:
    """The route of a layer that finds its own output sites. A strided one becomes the partner named `key`."""
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string or None, got {key!r}")
    link, partners = _link(x, kind, kernel_size, **geometry), x._partners
    if key and kind == "strided":
        partners = {**partners, key: Partner(x._sites, link)}
    return Route(link.table, x._sites if link.out is None else link.out, partners)


def inverse_route(x: CooTensor, kernel_size: Ints, key: str) -> Route:
    """The route back to the sites that the strided layer named `key` received."""
    partner = x._partners.get(key)
    if partner is None:
        raise ValueError(
            f"key {key!r} names no strided layer that x has passed through, only {list(x._partners)}; give "
            "that key to the convolution or pooling to invert"
        )
    strided = partner.link.problem
    if kernel_size != strided.window.kernel or x._sites.grid != (strided.batch, *strided.out_size):
        raise ValueError(
            f"key {key!r} names a layer with kernel size {strided.window.kernel} and output grid "
            f"{(strided.batch, *strided.out_size)}, but weight has {kernel_size} and x has {x._sites.grid}"
        )
    return Route(partner.inverse_table(x._sites), partner.source, x._partners)


def rulebook(
    x: CooTensor, kernel_size: Ints, *, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1, subm: bool = False
) -> Rulebook:
    """The (tap, input row, output row) pairs of a layer on `x`. Later layers of this geometry reuse the work."""
    row_for("sparse_conv3d", x=x)
    kind: Kind = "submanifold" if subm else "strided"
    return _link(x, kind, kernel_size, stride=stride, padding=padding, dilation=dilation).rulebook
