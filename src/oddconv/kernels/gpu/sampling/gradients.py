"""The gradients of the image, the offsets and the mask, for deformable convolution and aggregation alike.

grad [N, M, oH, oW] and x [N, C, H, W], both channels-last, and any weight as [taps, groups, inputs, outputs] ->
gradients in the shapes of x, offset and mask.

A program owns one point of a tile's rows. It makes the samples' gradient in registers (a product with the
tap's weights, or for aggregation the output's gradient itself), reduces it against the four corners into
the offset's and the mask's gradients, which it alone writes, and adds it to the corners with atomics.

Float atomics round differently in each order of arrival. Under `torch.use_deterministic_algorithms` the sums
are kept in 64-bit fixed point instead, where addition is exact and the order cannot matter.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.gpu.common.products import add_product
from oddconv.kernels.gpu.launching import (
    Long,
    Size,
    Tile,
    Tiles,
    device_function,
    kernel,
    split,
    tile,
)
from oddconv.kernels.gpu.precision import dense_allows_tf32, input_precision
from oddconv.kernels.gpu.sampling.kernels import (
    Positions,
    corner_at,
    corner_factors,
    find_corners,
    image_of,
    layer_of,
    locate_tile,
    output_at,
    tile_channels,
    tile_count,
    tile_rows,
)
from oddconv.kernels.gpu.tensors import allocator, dense_image, stored_dtype
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem


@device_function
def _through_weights(
    grad: Tile, weight: Tile, image: Tile, first: Tile, group: Tile, columns: Tiles, frame: Tiles,
    L: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> Tile:  # fmt: skip
    """[rows, lanes]: the output's gradient times the transpose of one tap's and group's `weight`."""
    channel, exists = columns
    pixel = first + tl.arange(0, L.pixels)
    sums = tl.zeros((L.pixels, L.together * L.lanes), tl.float32)
    for start in range(0, OUTPUTS, DEPTH):
        output = start + tl.arange(0, DEPTH)
        base, at = output_at(image, pixel[:, None], group * OUTPUTS + output[None, :], frame, L.groups * OUTPUTS, True)
        grads = tl.load(grad + base + at, (pixel < frame[2] * frame[3])[:, None] & (output < OUTPUTS)[None, :], 0.0)
        filters = weight + channel[None, :] * OUTPUTS + output[:, None]
        filters = tl.load(filters, exists[None, :] & (output < OUTPUTS)[:, None], 0.0)
        sums = add_product(sums, grads, filters, PRECISION)
    return tl.reshape(sums, (L.pixels * L.together, L.lanes))


@kernel("offset", "mask")
def _sample_grads(
    grad: Tile, x: Tile, weight: Tile, x_sums: Tile, fixed_scale: Tile, offset_grad: Tile, mask_grad: Tile,
    offset: Tile, offset_n: Long, offset_c: Long, offset_p: Long, mask: Tile, mask_n: Long, mask_c: Long, mask_p: Long,
    height: Size, width: Size, out_height: Size, out_width: Size,
    L: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients for one point of one tile. `x_sums` or `offset_grad` is None if that part is not wanted."""
    frame = (height, width, out_height, out_width)
    point, rest = split(tl.program_id(0), L.points)
    segment_set, rest = split(rest, L.sets)
    group, rest = split(rest, L.groups)
    image, first = locate_tile(rest, frame, L)
    rows = tile_rows(first, group, segment_set, frame, L)
    pixel, segment, live = rows
    offsets = (offset, offset_n, offset_c, offset_p)
    masks = (mask, mask_n, mask_c, mask_p)
    corners = find_corners(rows, image, point, offsets, masks, frame, L)
    scale = corners[3]

    value = tl.zeros_like(scale)
    slope_y = tl.zeros_like(scale)
    slope_x = tl.zeros_like(scale)
    for block in range(L.blocks):
        if weight is None:
            lane = block * L.lanes + tl.arange(0, L.lanes)[None, :]
            base, at = output_at(image, pixel[:, None], segment[:, None] * L.segment + lane, frame, L.channels, True)
            grads = tl.load(grad + base + at, live[:, None] & (lane < L.segment), 0.0).to(tl.float32)
        else:
            filters = weight + (point * L.groups + group).to(tl.int64) * (L.segments * L.segment * OUTPUTS)
            columns = tile_channels(segment_set, block, L)
            grads = _through_weights(grad, filters, image, first, group, columns, frame, L, OUTPUTS, DEPTH, PRECISION)
        for corner in tl.static_range(4):
            at, inside = corner_at(corners, block, width, corner, L)
            along_y, along_x = corner_factors(corners, corner)
            if offset_grad is not None:
                met = tl.sum(tl.load(image_of(x, image, frame, L) + at, inside, 0.0).to(tl.float32) * grads, 1)
                value += met * along_y * along_x
                slope_y += met * along_x * (corner // 2 * 2 - 1)
                slope_x += met * along_y * (corner % 2 * 2 - 1)
            if x_sums is not None:
                share = grads * (along_y * along_x * scale)[:, None]
                if fixed_scale is not None:
                    share = (share * tl.load(fixed_scale)).to(tl.int64)
                tl.atomic_add(image_of(x_sums, image, frame, L) + at, share, inside, sem="relaxed")

    if offset_grad is not None:  # [N, all segments, points, 2, pixels]
        pixels = out_height * out_width
        plane = ((image * (L.groups * L.segments) + segment) * L.points + point) * pixels
        if L.centred:
            slope_y, slope_x = slope_x * L.offset_scale, slope_y * L.offset_scale
        tl.store(offset_grad + 2 * plane + pixel, slope_y * scale, live)
        tl.store(offset_grad + 2 * plane + pixels + pixel, slope_x * scale, live)
        if mask_grad is not None:
            tl.store(mask_grad + plane + pixel, value, live)


# From the operands, the channels-last `grad` and `x`, and any dense weight [taps, groups, inputs, outputs].
Gradients: TypeAlias = Callable[[Operands, Tensor, Tensor, Tensor | None], dict[str, Tensor]]


class SampleGrads:
    """Launches the kernel for the gradients of x, offset and mask, for a weight of `groups` with `outputs` each."""

    def __init__(self, p: DeformProblem | AggregateProblem, groups: int, outputs: int) -> None:
        self._layer = layer_of(p, groups, pixels=64, depth=32)
        depth = tile(outputs, 16, 128 // stored_dtype(p).itemsize)
        # Four warps would run out of registers.
        self._kernel = _sample_grads.configure(warps=8, stages=2, L=self._layer, OUTPUTS=outputs, DEPTH=depth)

    def reshape(self, call: Call[DeformProblem | AggregateProblem]) -> Gradients:
        p = call.problem
        layer = self._layer
        wanted = call.wanted
        positions = Positions(call)
        sample_grads = self._kernel.fixing(positions.steps, positions.sizes)
        programs = tile_count(p, layer) * layer.groups * layer.sets * layer.points
        float_sums = allocator(call, call.layouts["x"].shape, torch.float32, channels_last=True)
        fixed_sums = allocator(call, call.layouts["x"].shape, torch.int64, channels_last=True)
        moved = [name for name in ("offset", "mask") if name in call.layouts and wanted & {"offset", "mask"}]
        rooms = {name: self._by_segment(call, name) for name in moved}

        def run(operands: Operands, grad: Tensor, x: Tensor, weight: Tensor | None) -> dict[str, Tensor]:
            mask = positions.mask(operands)
            parts = {name: room() for name, room in rooms.items()}
            x_sums = fixed_scale = None
            if "x" in wanted and torch.are_deterministic_algorithms_enabled() and p.batch:
                fixed_scale = fixed_point_scale(grad, mask, weight, layer.points * math.prod(p.out_size))
                x_sums = fixed_sums().zero_()
            elif "x" in wanted:
                x_sums = float_sums().zero_()
            sample_grads.enqueue(
                programs,
                offset=positions.offset(operands),
                mask=mask,
                grad=grad,
                x=x,
                weight=weight,
                x_sums=x_sums,
                fixed_scale=fixed_scale,
                offset_grad=parts.get("offset"),
                mask_grad=parts.get("mask"),
                PRECISION="ieee" if weight is None else input_precision(grad.dtype, dense_allows_tf32),
            )
            grads = {}
            if x_sums is not None:
                sums = x_sums if fixed_scale is None else x_sums / fixed_scale
                grads["x"] = dense_image(sums, p.channels_last, stored_dtype(p))
            for name in wanted & parts.keys():
                whole = parts[name] if parts[name].shape[2] == 1 else parts[name].sum(2)
                grads[name] = whole.view(call.layouts[name].shape)
            return grads

        return run

    def _by_segment(self, call: Call[DeformProblem | AggregateProblem], name: str) -> Callable[[], Tensor]:
        """An allocator for the gradient of the offsets or the mask, with a part for each segment of an offset group."""
        p = call.problem
        layout = call.layouts[name]
        parts = p.channels // p.offset_groups // self._layer.segment
        shape = (p.batch, p.offset_groups, parts, math.prod(layout.shape[1:]) // p.offset_groups)
        return allocator(call, shape, getattr(torch, layout.dtype) if parts == 1 else torch.float32)


def fixed_point_scale(grad: Tensor, mask: Tensor | None, weight: Tensor | None, terms: int) -> Tensor:
    """The scale for deterministic sums in int64: a power of two that keeps a sum of `terms` terms below 2**62.

    It is NaN if a term may not be finite.
    """
    bound = torch.linalg.vector_norm(grad, math.inf).double() * terms
    if mask is not None:
        bound *= torch.linalg.vector_norm(mask, math.inf)
    if weight is not None:
        bound *= weight.abs().sum(3, dtype=torch.float64).max()
    scale = (61 - bound.log2()).floor().clamp(-126, 126).exp2()
    return torch.where(bound.isfinite(), scale, math.nan).float()
