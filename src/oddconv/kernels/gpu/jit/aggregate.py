"""Weightless deformable aggregation. A program owns a tile of pixels and channels, and sums over the points."""

import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.jit import sampling, sampling_grad
from oddconv.kernels.gpu.jit.launch import Long, Size, Tile, kernel, launch, split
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


def forward(p: AggregateProblem, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    layer = sampling.layer_of(p, 1, 32, 64)
    out = empty_image(p.out_shape, stored_dtype(p), x.device, p.channels_last)
    launch(
        _forward,
        p.batch * sampling.tiles_per_image(p, layer) * layer.sets * layer.blocks,
        *(dense_image(x, True), out, *sampling.field(p, offset), *sampling.field(p, mask)),
        *(*p.size, *p.out_size, layer, p.channels_last),
    )
    return out


def backward(
    p: AggregateProblem, grad: Tensor, x: Tensor, offset: Tensor, mask: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    return sampling_grad.backward(p, dense_image(grad, True), dense_image(x, True), offset, mask, None, wrt)
