"""Max and average pooling: by windows, global and adaptive."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import channels_first, explicit_pads, same_padding
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, constant, dims_of, dtype_of
from oddconv.models.onnx_tools import graphs


@converts("pool2d pool3d max_pool2d_with_index max_pool3d_with_index", "X kernel_size", "Out Mask")
def pool(op: OpCall) -> tuple[ir.Value, ir.Value | None]:
    """`pool2d`, `pool3d` and their `with_index` forms: the result and, for those, each maximum's index in its image."""
    b = op.b
    mask = None
    x, restore = channels_first(op, op.tensor("X"), 4, 5)
    rank = len(dims_of(x)) - 2
    largest = op.choice(("max", "avg"), "pooling_type") == "max"
    if op.flag("adaptive") | op.flag("global_pooling"):
        y = _adaptive(op, x, rank, largest)
    elif largest:
        window = _window(op, x, rank)
        y = b.MaxPool(x, **window)
        if "with_index" in op.op.type:  # a node of its own, since it is slower and mostly unused
            places = b.node("MaxPool", [x], window, outputs=2)[1]
            mask = b.cast(b.Mod(places, b.ReduceProd(b.Shape(x, start=2))), DataType.INT32)
    else:
        y = _average(op, x, _window(op, x, rank))
    if largest and x.dtype != DataType.FLOAT16 and not graphs.is_standard(x.producer(), "Relu"):
        y = b.Max(y, b.like(np.finfo(np.float32).min, y))  # where Paddle's search starts
    return restore(y), mask


def _window(op: OpCall, x: ir.Value, rank: int) -> dict[str, Any]:
    """The attributes of ONNX's `MaxPool` or `AveragePool` for the op's window."""
    kernel = op.integers("ksize", "kernel_size", lengths=[rank], least=1)
    sizes = dims_of(x)[2:]
    strides = op.integers("strides", lengths=[rank], least=1)
    pads = explicit_pads(op, rank)
    ceil_mode = op.flag("ceil_mode")
    op.ignore("exclusive")  # concerns the average
    padding: dict[str, Any] = same_padding(sizes, kernel, strides) if pads is None else {"pads": pads}
    if "pads" in padding:
        pads = padding["pads"]
        _check_windows(sizes, kernel, strides, padding["pads"], ceil_mode)
    elif ceil_mode and any(stride > taps for taps, stride in zip(kernel, strides, strict=True)):
        raise ValueError("SAME padding with ceil_mode and strides beyond the kernel needs a fixed input size")
    return {"kernel_shape": kernel, "strides": strides, "ceil_mode": ceil_mode and pads is not None, **padding}


def _average(op: OpCall, x: ir.Value, window: dict[str, Any]) -> ir.Value:
    exclusive = op.flag("exclusive", default=True)
    pads = window.get("pads")
    rank = len(window["strides"])
    if not exclusive and (pads is None or pads[:rank] != pads[rank:]):
        raise ValueError("exclusive=False is supported only with equal padding at both ends")
    if not exclusive and window["ceil_mode"]:  # an older ONNX Runtime would count what hangs over the padding too
        return op.b.AveragePool(op.b.Pad(x, pads, None, list(range(-rank, 0))), **{**window, "pads": None})
    return op.b.AveragePool(x, count_include_pad=not exclusive, **window)


def _check_windows(
    sizes: tuple[int, ...], kernel: list[int], strides: list[int], pads: list[int], ceil_mode: bool
) -> None:
    """Refuse a window that can lie wholly in the padding. Paddle gives garbage there, and ONNX leaves it out."""
    for size, taps, stride, before, after in zip(sizes, kernel, strides, pads, pads[len(sizes) :], strict=False):
        slack = (stride - 1 if size < 0 else (taps - size - before - after) % stride) if ceil_mode else 0
        if max(before, after + slack) >= taps:
            raise ValueError(f"with kernel {kernel}, strides={strides} and pads {pads} a window can miss the input")


def _adaptive(op: OpCall, x: ir.Value, rank: int, largest: bool) -> ir.Value:
    """Adaptive or global pooling. The op's kernel size is then the size of the result."""
    b = op.b
    op.ignore("ksize", "kernel_size", "strides", "paddings", "padding_algorithm", "ceil_mode", "exclusive")
    cells = b.const([1] * rank) if op.flag("global_pooling") else op.vector("ksize", "kernel_size")
    if (known := constant(cells)) is not None:
        if len(known) != rank or known.min() < 1:
            raise ValueError(f"kernel_size={known.tolist()} should hold {rank} positive integers")
        if known.max() == 1 and x.dtype != DataType.DOUBLE:
            return b.GlobalMaxPool(x) if largest else b.GlobalAveragePool(x)
    for axis in range(rank):
        x = _adapt_axis(b, x, axis - rank, b.Gather(cells, axis), largest)
    return x


def _adapt_axis(b: TypedBuilder, x: ir.Value, axis: int, cells: ir.Value, largest: bool) -> ir.Value:
    """Pool one axis, counted from the end, into n `cells`: cell i is floor(i size / n) to ceil((i + 1) size / n)."""
    size = b.size(x, axis)
    trailing = [1] * (-1 - axis)
    scaled = b.Mul(b.Unsqueeze(b.positions(cells), [1]), size)
    first = b.Div(scaled, cells)
    last = b.Div(b.Add(scaled, b.Sub(size, 1)), cells)
    counts = b.Add(b.Sub(last, first), 1)
    places = b.Add(first, b.positions(b.ReduceMax(counts, keepdims=0)))  # [cells, the longest cell]
    members = b.Gather(x, b.Min(places, last), axis=axis)
    if largest:
        return b.ReduceMax(members, [axis], keepdims=0)
    inside = b.Reshape(b.LessOrEqual(places, last), [0, 0, *trailing])
    total = b.ReduceSum(b.Where(inside, members, b.like(0, x)), [axis], keepdims=0)
    return b.Div(total, b.Reshape(b.cast(counts, dtype_of(x)), [-1, *trailing]))
