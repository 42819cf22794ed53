"""A sparse tensor's rows as inputs of a native node, with the checks that `sites.check_sites` makes for a step."""

import onnx_ir as ir

from oddconv.kernels.cpu.runtime.views import View
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools import graphs


def native_rows(
    n: NativeNode,
    coords: ir.Value,
    features: ir.Value,
    *,
    prefix: str = "",
    width: int | None = None,
    channels: int | None = None,
) -> tuple[View, View]:
    """coords [n, width] and features [n, channels]. A size of None is any. `prefix` starts their names."""
    sites = n.input(f"{prefix}coords", coords, (None, graphs.size(coords, 1) if width is None else width))
    if sites.dtype not in ("int32", "int64"):
        raise TypeError(f"indices must be int32 or int64, got {sites.dtype}")
    n.plan.require(sites.shape[1] >= 2, "indices must have shape (sites, 1 + spatial axes), got ({}, {})", *sites.shape)
    shape = (sites.shape[0], graphs.size(features, 1) if channels is None else channels)
    return sites, n.input(f"{prefix}features", features, shape)
