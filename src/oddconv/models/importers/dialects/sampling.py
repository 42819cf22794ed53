"""The `grid_sampler` node, with which mmcv and mmdeploy export PyTorch's `grid_sample`.

Such files are mostly older than standard `GridSample`. ONNX Runtime has the same node as an extension that fits any
opset, so the rest of the graph runs as it was written. Lowering turns that into the standard one.
"""

import onnx_ir as ir

from oddconv.models.importers.dialects.fields import Fields, inputs
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

MODES = ("bilinear", "nearest", "bicubic")
_BORDERS = ("zeros", "border", "reflection")


def grid_sampler(b: Builder, node: ir.Node) -> ir.Value:
    """mmcv's `grid_sampler`: input [N, C, H, W] and grid [N, oH, oW, 2], as PyTorch's `grid_sample` takes them."""
    x, grid = inputs(node, "input", "grid")
    return sample(b, x, grid, **settings(Fields(node)))


def settings(fields: Fields) -> dict[str, str | int]:
    """PyTorch's numbered modes, as the attributes of `GridSample`."""
    return {
        "mode": MODES[int(fields.only("interpolation_mode", 0, 1, 2))],
        "padding_mode": _BORDERS[int(fields.only("padding_mode", 0, 1, 2))],
        "align_corners": int(fields.only("align_corners", 0, 1)),
    }


def sample(b: Builder, x: ir.Value, grid: ir.Value, **attributes: str | int) -> ir.Value:
    """Write ONNX Runtime's extension `GridSample`, which is valid in every opset."""
    return b.node("GridSample", [x, grid], attributes, domain=graphs.EXTENSIONS)[0]
