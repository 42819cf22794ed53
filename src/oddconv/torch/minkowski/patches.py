"""A convolution whose large kernel is its stride, without a table of taps by outputs that would be nearly empty.

Such windows do not overlap, so each fine site has one tap and one coarse site. One list holds them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.ops.bounds import row_major_steps
from oddconv.ops.indices import Indices
from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.keys import Name
from oddconv.torch.minkowski.reductions import reduce_rows, widened
from oddconv.torch.minkowski.regions import FEW_TAPS, KernelGenerator
from oddconv.torch.minkowski.store import Store, scaled
from oddconv.torch.sparse import custom_ops


class Patches(NamedTuple):
    """The pairs of an input and an output, in the order of their taps."""

    inputs: Tensor
    outputs: Tensor
    taps: Tensor
    out_rows: int

    @staticmethod
    def of(store: Store, name: Name, out: Name, window: KernelGenerator, transposed: bool) -> "Patches | None":
        """None where windows may overlap, or where a table is small enough."""
        fine, coarse = (out, name) if transposed else (name, out)
        if lookups.is_recorded() or window.kernel_size != window.kernel_stride or max(window.kernel_dilation) > 1:
            return None
        if not (store.has_cells(fine) and store.has_cells(coarse)):
            return None
        box, *others = window.boxes(fine[0])
        if others or coarse[0] != scaled(fine[0], box.taps):
            return None
        if window.kernel_volume * store.size(out) <= FEW_TAPS * max(store.size(name), store.size(out)):
            return None
        coords = store[fine].sites.array
        moved = coords.long() - coords.new_tensor((0, *box.first))
        corners = lookups.floored("coordinates", moved, coarse[0])
        places = (moved - corners)[:, 1:] // coords.new_tensor(box.step)
        taps = (places * places.new_tensor(row_major_steps(box.taps[::-1])[::-1])).sum(1)
        cells = lookups.rows_of(store[coarse].sites, Indices(corners))
        rows = lookups.true_rows(cells >= 0)
        rows = rows[taps[rows].argsort(stable=True)]
        inputs, outputs = (cells[rows], rows) if transposed else (rows, cells[rows])
        return Patches(inputs, outputs, taps[rows], store.size(out))

    def convolve(self, features: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        """[out_rows, out]. `kernel` is [taps, in, out] or, for a channelwise layer, [taps, channels]."""
        cast = custom_ops.sparse_conv.as_autocast_asks({"features": features, "weight": kernel})
        dtype = cast["features"].dtype
        if not dtype.is_floating_point or cast["weight"].dtype not in (
            dtype,
            torch.promote_types(dtype, torch.float32),
        ):
            raise TypeError(f"features of {features.dtype} do not go with a kernel of {kernel.dtype}; convert either")
        with torch.autocast(features.device.type, enabled=False):
            rows = widened(features).index_select(0, self.inputs)
            if kernel.dim() == 2:
                products = rows * widened(kernel).index_select(0, self.taps)
            else:
                by_tap = rows.split(self.taps.bincount(minlength=len(kernel)).tolist())
                products = torch.cat([own @ matrix for own, matrix in zip(by_tap, widened(kernel), strict=True)])
            out = reduce_rows(products, self.outputs, self.out_rows, "sum")
            return (out if bias is None else out + bias).to(dtype)
