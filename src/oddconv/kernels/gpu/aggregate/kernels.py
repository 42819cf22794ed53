"""Weightless deformable aggregation. A program owns a tile of pixels and channels, and sums over the points.

x [N, C, H, W], offset [N, G * points * 2, oH, oW] and mask [N, G * points, oH, oW] -> out [N, C, oH, oW]. x is read
channels-last, and the output has its original memory order. The backward pass is `sampling.gradients`.
"""

import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands, Run
from oddconv.kernels.gpu.common.images import OnImages
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, kernel, split
from oddconv.kernels.gpu.sampling.gradients import SampleGrads
from oddconv.kernels.gpu.sampling.kernels import (
    Positions,
    blend,
    find_corners,
    image_of,
    layer_of,
    locate_tile,
    output_at,
    tile_channels,
    tile_count,
    tile_rows,
)
from oddconv.kernels.gpu.tensors import allocator, reader, stored_dtype
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.images import ImageSpec


@kernel("offset", "mask")
def _forward(
    x: Tile, out: Tile,
    offset: Tile, offset_n: Long, offset_c: Long, offset_p: Long, mask: Tile, mask_n: Long, mask_c: Long, mask_p: Long,
    height: Size, width: Size, out_height: Size, out_width: Size, L: tl.constexpr, CHANNELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the masked bilinear samples of every point, for one tile of pixels and channels."""
    frame = (height, width, out_height, out_width)
    offsets = (offset, offset_n, offset_c, offset_p)
    masks = (mask, mask_n, mask_c, mask_p)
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


class Forward(OnImages[AggregateProblem]):
    def __init__(self, spec: ImageSpec, target: Target) -> None:
        self._layer = layer_of(spec.layer, groups=1, pixels=32, depth=64)
        self._kernel = _forward.configure(L=self._layer, CHANNELS_LAST=spec.layer.channels_last)

    def reshape(self, call: Call[AggregateProblem]) -> Run:
        p = call.problem
        layer = self._layer
        positions = Positions(call)
        forward = self._kernel.fixing(positions.steps, positions.sizes)
        programs = tile_count(p, layer) * layer.sets * layer.blocks
        x = reader(call, "x", channels_last=True)
        empty = allocator(call, p.out_shape, stored_dtype(p), p.channels_last)

        def run(operands: Operands) -> Tensor:
            out = empty()
            offset = positions.offset(operands)
            mask = positions.mask(operands)
            forward.enqueue(programs, x=x(operands), offset=offset, mask=mask, out=out)
            return out

        return run


class Backward(OnImages[AggregateProblem]):
    def __init__(self, spec: ImageSpec, target: Target) -> None:
        self._sampling = SampleGrads(spec.layer, groups=1, outputs=0)

    def reshape(self, call: Call[AggregateProblem]) -> Run:
        gradients = self._sampling.reshape(call)
        grad = reader(call, "grad", channels_last=True)
        x = reader(call, "x", channels_last=True)
        return lambda operands: gradients(operands, grad(operands), x(operands), None)
