"""Turning a node's window attributes into a `Window` with explicit padding, for shapes, steps and lowerings alike."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape, per_axis
from oddconv.base.window import Window
from oddconv.models.onnx_tools import graphs
from oddconv.models.schema import ConvAttributes, RulebookAttributes, TransposedAttributes, WindowAttributes


def window(attrs: WindowAttributes, kernel: Shape) -> Window:
    """The window that the attributes state. With any `auto_pad` its padding is zero, and `pads` is ignored."""
    if attrs.kernel_shape not in ((), kernel):
        raise ValueError(f"kernel_shape is {attrs.kernel_shape}, but the weight's is {kernel}")
    pads = () if isinstance(attrs, ConvAttributes) and attrs.auto_pad != "NOTSET" else attrs.pads
    return Window.of(len(kernel), kernel, attrs.strides or 1, pads or 0, attrs.dilations or 1)


def check_window(
    given: Mapping[str, ir.Value], attrs: WindowAttributes, ranks: tuple[int, ...], extra: Shape = ()
) -> None:
    """Check that a node's window is well formed and has one of these numbers of axes. `extra` is its output padding."""
    shapes = [graphs.dims(given.get(name)) for name in ("weight", "x")]
    rank = len(attrs.kernel_shape) or next((len(shape) - 2 for shape in shapes if shape is not None), None)
    if rank is None:
        return  # each run checks
    if rank not in ranks:
        raise ValueError(f"it takes {' or '.join(map(str, ranks))} spatial axes, not {rank}")
    window(attrs, attrs.kernel_shape or (1,) * rank)
    output_padding(extra, rank)


def keywords(w: Window) -> dict[str, Attribute]:
    """A window as the keywords that problems take."""
    return {"stride": w.stride, "padding": w.pad_begin + w.pad_end, "dilation": w.dilation}


def is_same(attrs: ConvAttributes) -> bool:
    """Whether `auto_pad` is a SAME mode, in which the padding depends on the input's size."""
    return attrs.auto_pad in ("SAME_UPPER", "SAME_LOWER")


def conv_window(attrs: ConvAttributes, kernel: Shape, size: Shape) -> Window:
    """The window of a convolution over an input of `size`."""
    w = window(attrs, kernel)
    if not is_same(attrs):
        return w
    axes = zip(size, w.stride, w.span, strict=True)
    return _padded(w, [(-(-n // s) - 1) * s + span - n for n, s, span in axes], attrs)


def transposed_window(attrs: TransposedAttributes, kernel: Shape, size: Shape) -> tuple[Window, Shape]:
    """The window and output padding of a transposed convolution.

    SAME only crops, as in ONNX Runtime and OpenVINO, while an `output_shape` may also extend the far edge.
    """
    w = window(attrs, kernel)
    rank = len(kernel)
    extra = output_padding(attrs.output_padding, rank)
    if not attrs.output_shape and not is_same(attrs):
        return w, extra
    full = [(n - 1) * s + span + e for n, s, span, e in zip(size, w.stride, w.span, extra, strict=True)]
    if attrs.output_shape:
        target = output_shape(attrs, rank)
        extra = tuple(e + max(t - f, 0) for e, t, f in zip(extra, target, full, strict=True))
    else:
        target = tuple(n * s for n, s in zip(size, w.stride, strict=True))
    return _padded(w, [f - t for f, t in zip(full, target, strict=True)], attrs), extra


def output_shape(attrs: TransposedAttributes, rank: int) -> Shape:
    """The attribute `output_shape` with a number for each spatial axis."""
    given = attrs.output_shape
    return per_axis("output_shape", given[2:] if len(given) == rank + 2 else given, rank, 1)


def _padded(w: Window, totals: list[int], attrs: ConvAttributes) -> Window:
    """Share out each axis's padding. The odd cell goes to the end for SAME_UPPER, else to the beginning."""
    small = tuple(max(total, 0) // 2 for total in totals)
    large = tuple((max(total, 0) + 1) // 2 for total in totals)
    begin, end = (small, large) if attrs.auto_pad == "SAME_UPPER" else (large, small)
    return replace(w, pad_begin=begin, pad_end=end)


def split_extent(extent: Array, rank: int) -> tuple[int, Shape]:
    """Validate an extent [1 + rank], and split it into the batch size (-1 if unknown) and the grid's shape."""
    if extent.shape != (1 + rank,) or extent.dtype.kind != "i" or extent[0] < -1 or (extent[1:] < 1).any():
        raise ValueError(f"an extent must be a batch size and {rank} positive grid sizes, got {extent.tolist()}")
    batch, *grid = extent.tolist()
    return batch, tuple(grid)


def out_extent(attrs: RulebookAttributes, extent: Array) -> Array:
    """The output's extent (batch size, then grid shape) for a strided or transposed rulebook."""
    w = window(attrs, attrs.kernel_shape)
    batch, grid = split_extent(extent, w.rank)
    if attrs.kind == "strided":
        return np.array([batch, *w.output_size(grid)], np.int64)
    return np.array([batch, *w.transposed_size(grid, output_padding(attrs.output_padding, w.rank))], np.int64)


def output_padding(given: Shape, rank: int) -> Shape:
    """The attribute `output_padding` with a number for each axis."""
    return per_axis("output_padding", given or 0, rank, 0)
