"""Deformable convolution with no column buffer: samples go from registers straight into the product.

Forward, a program owns a tile of pixels and a block of output channels, and sums over taps and input channels.
For the weight's gradient it owns a block of one tap's weights and sums over a share of the tiles; the shares are
added afterwards. `sampling_grad` has the other gradients. Images are read channels-last.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.jit import groups, sampling, sampling_grad
from oddconv.kernels.gpu.jit.launch import Long, Size, Tile, blocks, kernel, launch, precision, relu, split, tile
from oddconv.kernels.gpu.jit.sampling import (
    blend,
    find_corners,
    image_of,
    locate_tile,
    output_at,
    tile_channels,
    tile_rows,
)
from oddconv.kernels.gpu.tensors import dense_image, empty_image, stored_dtype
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


def _tiling(p: DeformProblem, packed: Tensor) -> tuple[sampling.Layer, int, int]:
    """(layer, outputs in a block, warps). Wide blocks matter: every block samples the image again."""
    _, bundles, _, outputs = packed.shape
    half = packed.element_size() == 2
    block = tile(outputs, 16, 256 if half else 128)
    return sampling.layer_of(p, bundles, 64, 64 if half else 32), block, 8 if block >= 128 else 4


def forward(
    p: DeformProblem,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    packed = _packed(p, weight)
    (layer, block, warps), outputs = _tiling(p, packed), packed.shape[3]
    out = empty_image(p.out_shape, packed.dtype, x.device, p.channels_last)
    launch(
        _forward,
        p.batch * sampling.tiles_per_image(p, layer) * layer.groups * blocks(outputs, block),
        dense_image(x, True, packed.dtype),
        packed,
        None if bias is None else bias.contiguous(),
        None if residual is None else dense_image(residual, p.channels_last),
        *(out, *sampling.field(p, offset), *sampling.field(p, mask), *p.size, *p.out_size),
        *(layer, outputs, block, precision(packed.dtype), p.channels_last, p.relu),
        warps=warps,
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
    packed, grads = _packed(p, weight), {}
    grad, x = dense_image(grad, True, packed.dtype), dense_image(x, True, packed.dtype)
    if "bias" in wrt:
        grads["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
    if "weight" in wrt:
        by_tap = groups.unbundled(_weight_partials(p, grad, x, offset, mask, packed), p.groups)
        grads["weight"] = by_tap.permute(1, 3, 2, 0).reshape(weight.shape)
    if wrt & {"x", "offset", "mask"}:
        grads |= sampling_grad.backward(p, grad, x, offset, mask, packed, wrt)
    return grads


def _weight_partials(
    p: DeformProblem, grad: Tensor, x: Tensor, offset: Tensor, mask: Tensor | None, packed: Tensor
) -> Tensor:
    (layer, block, warps), outputs = _tiling(p, packed), packed.shape[3]
    tiles = p.batch * sampling.tiles_per_image(p, layer)
    programs = layer.points * layer.groups * layer.sets * layer.blocks * blocks(outputs, block)
    parts = min(blocks(_PROGRAMS, programs), tiles)
    partials = packed.new_empty((parts, *packed.shape), dtype=torch.float32)
    launch(
        _weight_grad,
        parts * programs,
        *(grad, x, partials, parts, tiles, *sampling.field(p, offset), *sampling.field(p, mask), *p.size, *p.out_size),
        *(layer, outputs, block, precision(packed.dtype)),
        warps=warps,
    )
    return partials
