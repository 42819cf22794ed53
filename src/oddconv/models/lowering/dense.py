"""Our dense nodes in standard ONNX.

A deformable layer becomes `DeformConv` where the installed ONNX Runtime has one that can express it. Otherwise it is
written out: the position of every tap, a `Gather` for each corner, and a `MatMul`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.base.window import Window
from oddconv.models import geometry
from oddconv.models.lowering import common
from oddconv.models.lowering.common import FLOAT, INT64, lengths, reshape
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import Builder
from oddconv.ops.aggregate import AggregateProblem

_END = 2**62


def deform_conv(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    wide = common.widened(b, given, "x", *given)
    weight = graphs.dims(given["weight"]) or ()
    kernel = attrs["kernel_shape"] or graphs.fixed(weight[2:])
    rank = len(kernel or weight[2:] or attrs["strides"] or "hw")
    offset, mask = _unpacked(b, wide, attrs, rank)
    expressible = rank == 2 and attrs["border"] == "zeros" and not geometry.is_same(attrs)
    if expressible and ("", "DeformConv") in runtime.kernels():
        window = geometry.window(attrs, kernel or (1, 1))
        counts = {name: attrs[name] for name in ("group", "offset_group")}
        inputs = (wide["x"], wide["weight"], offset, wide.get("bias"), mask)
        y = b.DeformConv(*inputs, kernel_shape=kernel, **_spelt(window), **counts)
    elif kernel:
        y = _written_out(b, wide, offset, mask, attrs, geometry.window(attrs, kernel))
    else:
        raise ValueError("its kernel size must be fixed, by kernel_shape or by the weight's shape")
    return [common.finish(b, y, wide, attrs, given["x"])]


def _spelt(window: Window) -> dict[str, Any]:
    return {"strides": window.stride, "pads": window.pad_begin + window.pad_end, "dilations": window.dilation}


def _unpacked(b: Builder, wide: dict[str, ir.Value], attrs: dict[str, Any], rank: int) -> tuple[ir.Value, Any]:
    offset, mask = wide["offset"], wide.get("mask")
    if attrs["offset_layout"] != "pairs":
        batch, channels, *size = lengths(b, offset, rank + 2)
        points = b.Div(channels, [rank + 1])
        split = b.Mul(points, [rank])
        offset, mask = b.Slice(offset, [0], split, [1]), b.Slice(offset, split, [_END], [1])
        if attrs["offset_layout"] == "planes_mask":
            planes = b.Gather(reshape(b, offset, batch, rank, points, *size), np.arange(rank)[::-1], axis=1)
            offset = reshape(b, b.Transpose(planes, perm=[0, 2, 1, *range(3, rank + 3)]), batch, split, *size)
    return offset, b.Sigmoid(mask) if mask is not None and attrs["mask_sigmoid"] else mask


def _written_out(
    b: Builder, wide: dict[str, ir.Value], offset: ir.Value, mask: ir.Value | None, attrs: dict[str, Any], w: Window
) -> ir.Value:
    x, groups, rank = wide["x"], attrs["group"], w.rank
    batch, channels, *size = lengths(b, x, rank + 2)
    out, out_channels = lengths(b, offset, rank + 2)[2:], lengths(b, wide["weight"], 1)[0]
    lead = (batch, attrs["offset_group"], w.taps)
    offset, positions = reshape(b, offset, *lead, rank, *out), []
    for axis, taps in enumerate(w.displacements().T):
        regular = b.Add(_origins(b, out, w, axis), common.along(taps, 0, rank + 1))
        if geometry.is_same(attrs):
            regular = b.Sub(regular, _same_padding(b, size[axis], out[axis], w, axis, attrs["auto_pad"]))
        positions.append(b.Add(b.Cast(regular, to=int(x.dtype or FLOAT)), b.Gather(offset, axis, axis=3)))
    rows = _sample(b, x, lead[1], positions, mask and reshape(b, mask, *lead, *out), attrs["border"])
    rows = b.Transpose(rows, perm=[0, 1, rank + 3, *range(2, rank + 3)])  # [N, G, c, taps, *out]
    depth = b.Mul(b.Div(channels, [groups]), [w.taps])
    filters = reshape(b, wide["weight"], groups, b.Div(out_channels, [groups]), depth)
    y = b.MatMul(filters, reshape(b, rows, batch, groups, depth, common.product(b, out)))
    y = reshape(b, y, batch, out_channels, *out)
    return b.Add(y, b.Reshape(wide["bias"], [-1, *[1] * rank])) if "bias" in wide else y


def _origins(b: Builder, out: list[ir.Value], w: Window, axis: int) -> ir.Value:
    """o * stride, lying along its own axis."""
    return b.Reshape(b.Mul(common.arange(b, out[axis]), w.stride[axis]), [-1, *[1] * (w.rank - 1 - axis)])


def _same_padding(b: Builder, size: ir.Value, out: ir.Value, w: Window, axis: int, mode: str) -> ir.Value:
    total = b.Sub(b.Add(b.Mul(out, w.stride[axis]), w.span[axis] - w.stride[axis]), size)
    return b.Div(b.Add(b.Max(total, 0), int(mode == "SAME_LOWER")), 2)


def _sample(
    b: Builder, x: ir.Value, groups: int, positions: list[ir.Value], mask: ir.Value | None, border: str
) -> ir.Value:
    """x [N, C, *size] at one position [N, G, taps, *out] for each axis, times the mask: [N, G, taps, *out, c]."""
    rank = len(positions)
    batch, channels, *size = lengths(b, x, rank + 2)
    images, per_group, cells = b.Mul(batch, [groups]), b.Div(channels, [groups]), common.product(b, size)
    pixels = b.Transpose(reshape(b, x, images, per_group, cells), perm=[0, 2, 1])
    pixels = reshape(b, pixels, b.Mul(images, cells), per_group)
    image = reshape(b, common.arange(b, images), batch, groups, *[1] * (rank + 1))
    axes = [_corners(b, position, length, x, border) for position, length in zip(positions, size, strict=True)]
    total = None
    for corner in itertools.product(*axes):
        indices, inside, shares = zip(*corner, strict=True)
        pixel = common.number_or_missing(b, common.row_major(b, [image, *indices], size), inside)
        share = common.product(b, [*shares, mask] if mask else shares)
        term = b.Mul(common.take_rows(b, pixels, pixel), b.Unsqueeze(share, [-1]))
        total = term if total is None else b.Add(total, term)
    assert total is not None
    return total


def _corners(
    b: Builder, position: ir.Value, length: ir.Value, x: ir.Value, border: str
) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    """(index, whether it counts, share) for the pixels on either side of a position on one axis."""
    end = b.Cast(length, to=int(x.dtype or FLOAT))
    near = common.within(b, position, b.like(0 if border == "edge" else -1, x), end)
    position = b.Where(near, position, b.like(0, x))
    floor = b.Floor(position)
    low, fraction = b.Cast(floor, to=INT64), b.Sub(position, floor)
    high = b.Min(b.Add(low, 1), b.Sub(length, 1)) if border == "edge" else b.Add(low, 1)
    sides = ((low, b.Sub(b.like(1, x), fraction)), (high, fraction))
    return [(index, b.And(near, common.within(b, index, 0, length)), share) for index, share in sides]


def deform_aggregate(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    wide = common.widened(b, given, "x", *given)
    x, offset, mask = (b.Transpose(v, perm=[0, 3, 1, 2]) if attrs["channels_last"] else v for v in wide.values())
    x.type, w = wide["x"].type, geometry.window(attrs, attrs["kernel_shape"])
    p = AggregateProblem(0, 0, (), attrs["group"], w, attrs["offset_scale"], bool(attrs["remove_center"]), "")
    (batch, channels), out = lengths(b, x, 2), lengths(b, offset, 4)[2:]
    lead = (batch, p.offset_groups, p.points)
    offset, positions = reshape(b, offset, *lead, 2, *out), []
    for axis, (centre, spread) in enumerate(zip(p.centre(), p.spread().T, strict=True)):
        moved = b.Add(b.Gather(offset, 1 - axis, axis=3), b.like(common.along(spread, 0, 3), x))
        centres = b.Cast(b.Add(_origins(b, out, w, axis), int(centre)), to=int(x.dtype or FLOAT))
        positions.append(b.Add(centres, b.Mul(moved, b.like(p.offset_scale, x))))
    rows = _sample(b, x, p.offset_groups, positions, reshape(b, mask, *lead, *out), "zeros")
    y = b.ReduceSum(rows, [2], keepdims=0)  # [N, G, oH, oW, c]
    if attrs["channels_last"]:
        y = reshape(b, b.Transpose(y, perm=[0, 2, 3, 1, 4]), batch, *out, channels)
    else:
        y = reshape(b, b.Transpose(y, perm=[0, 1, 4, 2, 3]), batch, channels, *out)
    return [common.finish(b, y, wide, attrs, given["x"])]


def conv_transpose(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    """In float32, the only dtype in which ONNX Runtime has it."""
    wide = {name: b.Cast(value, to=FLOAT) for name, value in given.items()}
    kept = {name: value for name, value in attrs.items() if name != "relu"}
    if attrs["auto_pad"] != "NOTSET":
        del kept["pads"]
    y = b.ConvTranspose(wide["x"], wide["weight"], wide.get("bias"), **kept)
    return [common.finish(b, y, wide, attrs, given["x"])]
