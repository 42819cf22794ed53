"""Weightless deformable aggregation. A program owns a tile of pixels and channels, and sums over the points."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.launching import Configured, Long, Size, Tile, kernel, split
from oddconv.kernels.gpu.sampling import gradients
from oddconv.kernels.gpu.sampling.kernels import (
    Layer,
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
from oddconv.kernels.gpu.tensors import dense_image, empty_image, stored_dtype
from oddconv.ops.aggregate import AggregateProblem


@kernel("offset", "mask")
def _forward(
    x: Tile, out: Tile,
    offset: Tile, offset_n: Long, offset_c: Long, offset_p: Long, mask: Tile, mask_n: Long, mask_c: Long, mask_p: Long,
    height: Size, width: Size, out_height: Size, out_width: Size, L: tl.constexpr, CHANNELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    frame = (height, width, out_height, out_width)
    offsets, masks = (offset, offset_n, offset_c, offset_p), (mask, mask_n, mask_c, mask_p)
    block, rest = split(tl.program_id(0), L.blocks)
    segment_set, rest = split(rest, L.sets)
    image, first = locate_tile(rest, frame, L)
    rows = tile_rows(first, 0, segment_set, frame, L)

    sums = tl.zeros((L.pixels * L.together, L.lanes), tl.float32)
    for point in range(L.points):
        corners = find_corners(rows, image, point, offsets, masks, frame, L)
        sums += blend(image_of(x, image, frame, L), corners, block, width, L)

    pixel = first + tl.arange(0, L.pixels)
    channel, exists = tile_channels(segment_set, block, L)
    base, at = output_at(image, pixel[:, None], channel[None, :], frame, L.channels, CHANNELS_LAST)
    stored = (pixel < out_height * out_width)[:, None] & exists[None, :]
    tl.store(out + base + at, tl.reshape(sums, (L.pixels, L.together * L.lanes)), stored)


class Plan(NamedTuple):
    layer: Layer
    forward: Configured


def plan_forward(p: AggregateProblem) -> Plan:
    layer = layer_of(p, groups=1, pixels=32, depth=64)
    return Plan(layer, _forward.configure(L=layer, CHANNELS_LAST=p.channels_last))


def forward(p: AggregateProblem, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    plan = plan_forward(p)
    out = empty_image(p.out_shape, stored_dtype(p), x.device, p.channels_last)
    programs = tile_count(p, plan.layer) * plan.layer.sets * plan.layer.blocks
    plan.forward.enqueue(programs, positions_of(p, offset, mask), x=dense_image(x, True), out=out)
    return out


def backward(
    p: AggregateProblem, grad: Tensor, x: Tensor, offset: Tensor, mask: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    plan = gradients.plan_backward(p, groups=1, outputs=0)
    grad, x = dense_image(grad, True), dense_image(x, True)
    return gradients.backward(plan, p, grad, x, offset, mask, weight=None, wrt=wrt)
