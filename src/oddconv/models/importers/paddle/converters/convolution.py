"""Dense, transposed and deformable convolution."""

from typing import Any

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import channels_first, explicit_pads, same_padding, same_pads
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import constant, dims_of, dtype_of, typed
from oddconv.ops.signatures import signature


def _window(op: OpCall, rank: int) -> dict[str, Any]:
    return {
        "strides": op.integers("strides", lengths=[rank], least=1),
        "dilations": op.integers("dilations", lengths=[rank], least=1),
        "group": op.integer("groups", least=1),
    }


@converts("conv2d depthwise_conv2d conv3d", "Input Filter", "Output")
def convolution(op: OpCall) -> ir.Value:
    x, restore = channels_first(op, op.tensor("Input"), 4, 5)
    weight = op.tensor("Filter")
    sizes = dims_of(x)[2:]
    window = _window(op, len(sizes))
    pads = explicit_pads(op, len(sizes))
    if pads is None:  # SAME also resets the dilation
        window.update(same_padding(sizes, list(dims_of(weight, len(sizes) + 2)[2:]), window["strides"]), dilations=None)
    return restore(op.b.Conv(x, weight, op.optional("Bias"), **{"pads": pads, **window}))


@converts("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", "Input Filter output_size", "Output")
def transposed(op: OpCall) -> ir.Value:
    """`conv2d_transpose` and its kin. SAME takes the padding that a forward convolution of the *input* would have."""
    b = op.b
    weight = op.tensor("Filter")
    x, restore = channels_first(op, op.tensor("Input"), 4, 5)
    sizes = dims_of(x)[2:]
    rank = len(sizes)
    kernel = list(dims_of(weight, len(sizes) + 2)[2:])
    window = _window(op, rank)
    pads = explicit_pads(op, rank)
    if pads is None:
        pads = same_pads(sizes, kernel, window["strides"])
        window["dilations"] = [1] * rank
    extra = op.integers("output_padding", default=[], lengths=[0, rank], least=0) or [0] * rank
    target = op.vector("output_size", default=[])
    wanted = constant(target)
    if pads is not None and wanted is not None and wanted.size and min(sizes) >= 0:
        axes = zip(
            sizes, kernel, window["strides"], window["dilations"], pads, pads[rank:], wanted.tolist(), strict=False
        )
        extra = [size - ((n - 1) * s + (k - 1) * d + 1 - begin - end) for n, k, s, d, begin, end, size in axes]
        if len(wanted) != rank or not all(0 <= e < s for e, s in zip(extra, window["strides"], strict=True)):
            raise ValueError(f"output_size={wanted.tolist()} cannot come from an input of size {list(sizes)}")
    elif pads is None or wanted is None or wanted.size:
        size = None if wanted is not None and not wanted.size else target
        return restore(_cropped_at_run_time(op, x, weight, window, pads, extra, size))
    return restore(b.ConvTranspose(x, weight, op.optional("Bias"), pads=pads, output_padding=extra, **window))


def _cropped_at_run_time(
    op: OpCall,
    x: ir.Value,
    weight: ir.Value,
    window: dict[str, Any],
    pads: list[int] | None,
    extra: list[int],
    size: ir.Value | None,
) -> ir.Value:
    """A transposed convolution whose padding or output size follows from sizes that the file leaves open."""
    b = op.b
    rank = len(extra)
    full = b.ConvTranspose(x, weight, **window)
    if pads is None:
        last = b.Mod(b.Sub(b.Shape(x, start=2), 1), window["strides"])
        total = b.Max(b.Sub([taps - 1 for taps in dims_of(weight)[2:]], last), 0)
        begin = b.Div(total, 2)
        end = b.Sub(total, begin)
    else:
        begin = b.const(pads[:rank])
        end = b.const(pads[rank:])
    growth = b.Sub(extra, end) if size is None else b.Sub(b.Add(size, begin), b.Shape(full, start=2))
    y = b.Pad(full, b.Concat([0, 0], b.Neg(begin), [0, 0], growth, axis=0))
    bias = op.optional("Bias")
    return y if bias is None else b.Add(y, b.reshape(bias, [-1] + [1] * rank))


@converts("deformable_conv deformable_conv_v1/", " ".join(signature("deformable_conv").inputs), "Output")
def deformable(op: OpCall) -> ir.Value:
    """`deformable_conv`: DCNv2, or DCNv1 without a mask. The op has no bias."""
    op.ignore("im2col_step")  # it sizes a buffer that our kernels do not have
    x, offset, weight = (op.tensor(slot) for slot in ("Input", "Offset", "Filter"))
    pads = op.integers("paddings", lengths=[2], least=0)
    (y,) = op.b.ours(
        schema.DEFORM_CONV,
        *(x, weight, offset, None, op.optional("Mask")),
        **_window(op, 2),
        pads=pads * 2,
        offset_group=op.integer("deformable_groups", least=1),
    )
    return typed(y, dtype_of(x))
