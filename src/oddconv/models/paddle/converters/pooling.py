"""Max and average pooling: by windows, global and adaptive."""

import math
from typing import Any

import onnx_ir as ir

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.converters.layout import channels_first, explicit_pads, same_padding
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import TypedBuilder, dims_of, dtype_of


@converts("pool2d pool3d max_pool2d_with_index", "X kernel_size")
def pool(op: Call) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), 4, 5)
    rank = len(dims_of(x)) - 2
    largest = op.choice(("max", "avg"), "pooling_type") == "max"
    whole, adaptive = op.flag("global_pooling"), op.flag("adaptive")
    if whole or adaptive:
        op.ignore("ksize", "kernel_size", "strides", "paddings", "padding_algorithm", "ceil_mode", "exclusive")
    kernel = [1] * rank if whole else op.integers("ksize", "kernel_size", lengths=[rank], least=1)
    if not (whole or adaptive):
        return restore(_by_windows(op, x, kernel, largest))
    if max(kernel) == 1:
        return restore(op.b.GlobalMaxPool(x) if largest else op.b.GlobalAveragePool(x))
    for cells in reversed(kernel):  # pool the last axis, and bring the next one there
        x = op.b.Transpose(_adapt_last_axis(op.b, x, cells, largest), perm=[0, 1, rank + 1, *range(2, rank + 1)])
    return restore(x)


def _by_windows(op: Call, x: ir.Value, kernel: list[int], largest: bool) -> ir.Value:
    rank, sizes = len(kernel), dims_of(x)[2:]
    strides, pads = op.integers("strides", lengths=[rank], least=1), explicit_pads(op, rank)
    ceil_mode, exclusive = op.flag("ceil_mode"), op.flag("exclusive", default=True)
    padding: dict[str, Any] = same_padding(sizes, kernel, strides) if pads is None else {"pads": pads}
    if "pads" in padding:
        pads = padding["pads"]
        _check_windows(sizes, kernel, strides, padding["pads"], ceil_mode)
    elif ceil_mode and any(stride > taps for taps, stride in zip(kernel, strides, strict=True)):
        raise ValueError("SAME padding with ceil_mode and strides beyond the kernel needs a fixed input size")
    window = {"kernel_shape": kernel, "strides": strides, "ceil_mode": ceil_mode and pads is not None, **padding}
    if largest:
        return op.b.MaxPool(x, **window)
    if not exclusive and (pads is None or pads[:rank] != pads[rank:]):
        raise ValueError("exclusive=False is supported only with equal padding at both ends")
    return op.b.AveragePool(x, count_include_pad=not exclusive, **window)


def _check_windows(
    sizes: tuple[int, ...], kernel: list[int], strides: list[int], pads: list[int], ceil_mode: bool
) -> None:
    """Paddle pools a window that holds nothing but padding into garbage, where ONNX leaves it out."""
    for size, taps, stride, before, after in zip(sizes, kernel, strides, pads, pads[len(sizes) :], strict=False):
        slack = (stride - 1 if size < 0 else (taps - size - before - after) % stride) if ceil_mode else 0
        if max(before, after + slack) >= taps:
            raise ValueError(f"with kernel {kernel}, strides={strides} and pads {pads} a window can miss the input")


def _adapt_last_axis(b: TypedBuilder, x: ir.Value, cells: int, largest: bool) -> ir.Value:
    """Cell i of n covers floor(i size / n) up to ceil((i + 1) size / n)."""
    size = b.size(x, -1)
    scaled = b.Mul(b.positions(size), cells)
    starts = b.Unsqueeze(b.Mul(b.positions(cells), size), [1])
    inside = b.And(b.Greater(b.Add(scaled, cells), starts), b.Less(scaled, b.Add(starts, size)))  # [cells, size]
    if largest:
        return b.ReduceMax(b.Where(inside, b.Unsqueeze(x, [-2]), b.like(-math.inf, x)), [-1], keepdims=0)
    weights = b.Transpose(b.cast(inside, dtype_of(x)), perm=[1, 0])
    return b.Div(b.MatMul(x, weights), b.ReduceSum(weights, [0], keepdims=0))
