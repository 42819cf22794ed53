"""Convolutions whose large kernel equals their stride, without a table of taps by outputs.

Such windows tile space and do not overlap, so each fine site has one tap and one coarse site, and a table would be
nearly empty. Both forms take features [n, C], a weight [taps, C / groups, M] and a bias [M], and give [outputs, M].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.ops import spread
from oddconv.ops.table import Rulebook
from oddconv.torch.sparse_core import custom_ops, every_row
from oddconv.torch.sparse_core.every_row import MayRepeat
from oddconv.torch.widths import group_sums, widened


class FullWindows(NamedTuple):
    """A transposed layer with an output at every tap of every input, as `oddconv.ops.spread` lays it out."""

    own: Rulebook  # [1, inputs], in which each site reads itself
    rows: Tensor  # [outputs]: `input * taps + tap`
    repeats: MayRepeat | None

    def convolve(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply each input by all the taps at once, and put the products in the outputs' order."""
        taps, group_channels, width = weight.shape
        groups = features.shape[1] // group_channels
        if bias is not None:
            bias = spread.by_group(widened(bias).expand(1, taps, width), groups)[0]  # its gradient sums the taps
        operands = {"features": features, "weight": spread.side_by_side(weight, groups), "table": self.own}
        wide = every_row.call(custom_ops.sparse_conv, {**operands, "bias": bias}, {}, self.repeats)
        unsorted: Tensor = spread.taps_apart(wide, taps, groups).flatten(0, 1)
        return unsorted.index_select(0, self.rows)


class Patches(NamedTuple):
    """A layer between any two sets of sites, as a list of (input, output, tap) in the order of the taps."""

    inputs: Tensor
    outputs: Tensor
    taps: Tensor
    out_rows: int

    def convolve(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Gather, multiply tap by tap, and sum by output. The layer has one group, or one for each channel."""
        cast = custom_ops.sparse_conv.as_autocast_asks({"features": features, "weight": weight})
        dtype = cast["features"].dtype
        allowed = dtype, torch.promote_types(dtype, torch.float32)
        if not dtype.is_floating_point or cast["weight"].dtype not in allowed:
            raise TypeError(f"features of {features.dtype} do not go with a kernel of {weight.dtype}; convert either")
        with torch.autocast(features.device.type, enabled=False):
            rows = widened(features).index_select(0, self.inputs)
            if weight.shape[1] == 1 and weight.shape[2] == features.shape[1]:
                products = rows * widened(weight[:, 0]).index_select(0, self.taps)
            else:
                by_tap = rows.split(self.taps.bincount(minlength=len(weight)).tolist())
                products = torch.cat([own @ matrix for own, matrix in zip(by_tap, widened(weight), strict=True)])
            out = group_sums(products, self.outputs, self.out_rows)
            return (out if bias is None else out + bias).to(dtype)
