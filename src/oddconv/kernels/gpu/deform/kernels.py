"""Deformable convolution with no column buffer: samples go from registers straight into the product.

Forward, a program owns a tile of pixels and a block of output channels, and sums over taps and input channels.
For the weight's gradient it owns a block of one tap's weights and sums over a share of the tiles; the shares are
added afterwards. `sampling.gradients` has the other gradients. Images are read channels-last.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.common import groups
from oddconv.kernels.gpu.launching import Configured, Long, Size, Tile, blocks, kernel, relu, split, tile
from oddconv.kernels.gpu.precision import dense_allows_tf32, input_precision
from oddconv.kernels.gpu.sampling import gradients
from oddconv.kernels.gpu.sampling.kernels import (
    Layer,
    Positions,
    blend,
    find_corners,
    image_of,
    layer_of,
    locate_tile,
    output_at,
    positions_of,
    tile_channels,
    tile_count,
    tile_rows,
)
from oddconv.kernels.gpu.tensors import contiguous, dense_image, empty_image, stored_dtype
from oddconv.ops.deform import DeformProblem

_PROGRAMS = 512  # enough to fill the largest GPU; the same everywhere, so that sums keep their order


@kernel("offset", "mask", "bias")
def _forward(
    x: Tile, weight: Tile, bias: Tile, residual: Tile, out: Tile,
    offset: Tile, offset_n: Long, offset_c: Long, offset_p: Long, mask: Tile, mask_n: Long, mask_c: Long, mask_p: Long,
    height: Size, width: Size, out_height: Size, out_width: Size,
    L: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
    PRECISION: tl.constexpr, CHANNELS_LAST: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    frame = (height, width, out_height, out_width)
    offsets, masks = (offset, offset_n, offset_c, offset_p), (mask, mask_n, mask_c, mask_p)
    output_block, rest = split(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    group, rest = split(rest, L.groups)
    image, first = locate_tile(rest, frame, L)
    output = output_block * BLOCK + tl.arange(0, BLOCK)

    sums = tl.zeros((L.pixels, BLOCK), tl.float32)
    for step in range(L.points * L.sets):
        segment_set, tap = split(step, L.sets)
        corners = find_corners(tile_rows(first, group, segment_set, frame, L), image, tap, offsets, masks, frame, L)
        tap_weight = weight + (tap * L.groups + group).to(tl.int64) * (L.segments * L.segment * OUTPUTS)
        for block in range(L.blocks):
            samples = blend(image_of(x, image, frame, L), corners, block, width, L).to(weight.dtype.element_ty)
            channel, exists = tile_channels(segment_set, block, L)
            filters = tap_weight + channel[:, None] * OUTPUTS + output[None, :]
            filters = tl.load(filters, exists[:, None] & (output < OUTPUTS)[None, :], 0.0)
            samples = tl.reshape(samples, (L.pixels, L.together * L.lanes))
            sums = tl.dot(samples, filters, sums, input_precision=PRECISION)

    pixel, channel = first + tl.arange(0, L.pixels), group * OUTPUTS + output
    base, at = output_at(image, pixel[:, None], channel[None, :], frame, L.groups * OUTPUTS, CHANNELS_LAST)
    stored = (pixel < out_height * out_width)[:, None] & (output < OUTPUTS)[None, :]
    if bias is not None:
        sums += tl.load(bias + channel, output < OUTPUTS, 0.0).to(tl.float32)[None, :]
    if residual is not None:
        sums += tl.load(residual + base + at, stored, 0.0).to(tl.float32)
    tl.store(out + base + at, relu(sums) if RELU else sums, stored)


@kernel("offset", "mask")
def _weight_grad(
    grad: Tile, x: Tile, partials: Tile, parts: Size, tiles: Size,
    offset: Tile, offset_n: Long, offset_c: Long, offset_p: Long, mask: Tile, mask_n: Long, mask_c: Long, mask_p: Long,
    height: Size, width: Size, out_height: Size, out_width: Size,
    L: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    frame = (height, width, out_height, out_width)
    offsets, masks = (offset, offset_n, offset_c, offset_p), (mask, mask_n, mask_c, mask_p)
    output_block, rest = split(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    block, rest = split(rest, L.blocks)
    segment_set, rest = split(rest, L.sets)
    group, rest = split(rest, L.groups)
    tap, part = split(rest, L.points)
    output = output_block * BLOCK + tl.arange(0, BLOCK)

    sums = tl.zeros((L.together * L.lanes, BLOCK), tl.float32)
    for index in range(part, tiles, parts):
        image, first = locate_tile(index, frame, L)
        corners = find_corners(tile_rows(first, group, segment_set, frame, L), image, tap, offsets, masks, frame, L)
        samples = blend(image_of(x, image, frame, L), corners, block, width, L).to(grad.dtype.element_ty)
        pixel = first + tl.arange(0, L.pixels)
        base, at = output_at(image, pixel[:, None], group * OUTPUTS + output[None, :], frame, L.groups * OUTPUTS, True)
        grads = tl.load(grad + base + at, (pixel < out_height * out_width)[:, None] & (output < OUTPUTS)[None, :], 0.0)
        samples = tl.trans(tl.reshape(samples, (L.pixels, L.together * L.lanes)))
        sums = tl.dot(samples, grads, sums, input_precision=PRECISION)

    channel, exists = tile_channels(segment_set, block, L)
    partials += ((part * L.points + tap) * L.groups + group).to(tl.int64) * (L.segments * L.segment * OUTPUTS)
    tl.store(
        partials + channel[:, None] * OUTPUTS + output[None, :], sums, exists[:, None] & (output < OUTPUTS)[None, :]
    )


def _packed(p: DeformProblem, weight: Tensor) -> Tensor:
    """The weight as dense [taps, bundles, inputs, outputs], in the product's dtype."""
    view = groups.bundled(weight.flatten(2).unflatten(0, (p.groups, -1)).permute(3, 0, 2, 1))
    return view.new_empty(view.shape, dtype=stored_dtype(p)).copy_(view)


class Plan(NamedTuple):
    layer: Layer
    outputs: int  # of a group
    output_blocks: int
    forward: Configured
    weight_grad: Configured


def plan_products(p: DeformProblem) -> Plan:
    """Wide blocks of outputs matter: every block samples the image again."""
    shape = groups.bundles_of(p.window.taps, p.groups, p.channels, p.out_channels)
    half = stored_dtype(p).itemsize == 2
    layer = layer_of(p, shape.groups, pixels=64, depth=64 if half else 32)
    block = tile(shape.outputs, 16, 256 if half else 128)
    warps = 8 if block >= 128 else 4
    return Plan(
        layer=layer,
        outputs=shape.outputs,
        output_blocks=blocks(shape.outputs, block),
        forward=_forward.configure(
            warps=warps, L=layer, OUTPUTS=shape.outputs, BLOCK=block, CHANNELS_LAST=p.channels_last, RELU=p.relu
        ),
        weight_grad=_weight_grad.configure(warps=warps, L=layer, OUTPUTS=shape.outputs, BLOCK=block),
    )


def forward(
    p: DeformProblem,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    plan, dtype = plan_products(p), stored_dtype(p)
    out = empty_image(p.out_shape, dtype, x.device, p.channels_last)
    plan.forward.enqueue(
        tile_count(p, plan.layer) * plan.layer.groups * plan.output_blocks,
        positions_of(p, offset, mask),
        x=dense_image(x, True, dtype),
        weight=_packed(p, weight),
        bias=contiguous(bias),
        residual=None if residual is None else dense_image(residual, p.channels_last),
        out=out,
        PRECISION=input_precision(dtype, dense_allows_tf32()),
    )
    return out


def backward(
    p: DeformProblem,
    grad: Tensor,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    *,
    wrt: frozenset[str],
) -> dict[str, Tensor]:
    plan = plan_products(p)
    sampling_plan = gradients.plan_backward(p, plan.layer.groups, plan.outputs)
    grad, x, grads = dense_image(grad, True, stored_dtype(p)), dense_image(x, True, stored_dtype(p)), {}
    if "bias" in wrt:
        grads["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
    if "weight" in wrt:
        partials = _weight_partials(plan, tile_count(p, plan.layer), positions_of(p, offset, mask), grad, x)
        grads["weight"] = groups.unbundled(partials, p.groups).permute(1, 3, 2, 0).reshape(weight.shape)
    if wrt & {"x", "offset", "mask"}:
        grads |= gradients.backward(sampling_plan, p, grad, x, offset, mask, _packed(p, weight), wrt)
    return grads


def _weight_partials(plan: Plan, tiles: int, positions: Positions, grad: Tensor, x: Tensor) -> Tensor:
    layer = plan.layer
    programs = layer.points * layer.groups * layer.sets * layer.blocks * plan.output_blocks
    parts = min(blocks(_PROGRAMS, programs), tiles)
    shape = (parts, layer.points, layer.groups, layer.segments * layer.segment, plan.outputs)
    partials = grad.new_empty(shape, dtype=torch.float32)
    plan.weight_grad.enqueue(
        parts * programs,
        positions,
        grad=grad,
        x=x,
        partials=partials,
        parts=parts,
        tiles=tiles,
        PRECISION=input_precision(grad.dtype, dense_allows_tf32()),
    )
    return partials
