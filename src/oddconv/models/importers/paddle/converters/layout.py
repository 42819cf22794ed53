"""Helpers that many converters share: axes of scalars, channel order, and padding."""

from collections.abc import Callable

import onnx_ir as ir

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.values import TypedBuilder, declared_dims, dims_of

_CHANNELS_FIRST = ("NCHW", "NC", "NCL", "NCW", "NCDHW", "AnyLayout", "Undefined(AnyLayout)")
_CHANNELS_LAST = ("NHWC", "NLC", "NWC", "NDHWC")


def along_an_axis(b: TypedBuilder, x: ir.Value) -> tuple[ir.Value, Callable[[ir.Value], ir.Value]]:
    """Give a scalar one axis, since Paddle's ops accept axis 0 or -1 on it. Returns x and a function that undoes it."""
    if declared_dims(x) != ():
        return x, lambda y: y
    dims_of(x, 0)
    return b.Reshape(x, [1]), lambda y: b.Reshape(y, [])


def channels_last(op: OpCall) -> bool:
    return op.choice(_CHANNELS_FIRST + _CHANNELS_LAST, "data_layout", "data_format") in _CHANNELS_LAST


def channels_first(op: OpCall, x: ir.Value, *ranks: int) -> tuple[ir.Value, Callable[[ir.Value], ir.Value]]:
    """Transpose x to channels-first if needed. Returns it, and a function that restores the op's layout."""
    rank = len(dims_of(x, *ranks))
    if not channels_last(op) or rank < 3:
        return x, lambda y: y
    return op.b.transpose(x, [0, rank - 1, *range(1, rank - 1)]), lambda y: op.b.Transpose(
        y, perm=[0, *range(2, rank), 1]
    )


def explicit_pads(op: OpCall, rank: int) -> list[int] | None:
    """The op's padding in ONNX's order (all beginnings, then all ends), or None if it is SAME."""
    pads = op.integers("paddings", lengths=[rank, 2 * rank], least=0)
    algorithm = op.choice(("EXPLICIT", "VALID", "SAME"), "padding_algorithm")
    if algorithm == "EXPLICIT":
        return pads * 2 if len(pads) == rank else pads[::2] + pads[1::2]
    return [0] * 2 * rank if algorithm == "VALID" else None


def same_pads(sizes: tuple[int, ...], kernel: list[int], strides: list[int]) -> list[int] | None:
    """SAME's pads, the smaller half first. None if they depend on a size that is unknown."""
    totals = []
    for size, taps, stride in zip(sizes, kernel, strides, strict=True):
        if size < 0 and stride > 1 and taps > 1:
            return None
        totals.append(max(taps - 1 - (size - 1) % stride, 0))
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def same_padding(sizes: tuple[int, ...], kernel: list[int], strides: list[int]) -> dict[str, object]:
    """The attributes that pad a convolution or a pooling as SAME does."""
    if (pads := same_pads(sizes, kernel, strides)) is not None:
        return {"pads": pads}
    if any(stride > taps + 1 for taps, stride in zip(kernel, strides, strict=True)):  # onnxruntime would crop
        raise ValueError(f"SAME padding with strides={strides} and kernel {kernel} needs a fixed input size")
    return {"auto_pad": "SAME_UPPER"}
