"""Deformable convolution with no column buffer: samples go from registers straight into the product.

x [N, C, H, W], offset [N, G * taps * 2, oH, oW], mask [N, G * taps, oH, oW] and the weight, packed as [taps, groups,
inputs, outputs] -> out [N, M, oH, oW], in the memory order of x.

Forward, a program owns a tile of pixels and a block of output channels, and sums over taps and input channels.
For the weight's gradient it owns a block of one tap's weights and sums over a share of the tiles; the shares are
added afterwards. `sampling.gradients` has the other gradients. Images are read channels-last.
"""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands, Run
from oddconv.kernels.gpu.common import groups
from oddconv.kernels.gpu.common.epilogue import NO_EPILOGUE, PER_CHANNEL, normalised, per_channel, relu
from oddconv.kernels.gpu.common.images import OnImages
from oddconv.kernels.gpu.common.products import add_product
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, blocks, kernel, split, tile
from oddconv.kernels.gpu.precision import dense_allows_tf32, input_precision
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
from oddconv.ops.deform import DeformProblem
from oddconv.ops.images import ImageSpec

_PROGRAMS = 512  # enough to fill the largest GPU; the same everywhere, so that sums keep their order


@kernel("offset", "mask", *PER_CHANNEL)
def _forward(
    x: Tile, weight: Tile, residual: Tile, out: Tile,
    bias: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile,
    offset: Tile, offset_n: Long, offset_c: Long, offset_p: Long, mask: Tile, mask_n: Long, mask_c: Long, mask_p: Long,
    height: Size, width: Size, out_height: Size, out_width: Size,
    L: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
    PRECISION: tl.constexpr, CHANNELS_LAST: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    """Sample and multiply for one tile of pixels and one block of output channels, and apply the epilogue."""
    frame = (height, width, out_height, out_width)
    offsets = (offset, offset_n, offset_c, offset_p)
    masks = (mask, mask_n, mask_c, mask_p)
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
            sums = add_product(sums, samples, filters, PRECISION)

    pixel = first + tl.arange(0, L.pixels)
    channel = group * OUTPUTS + output
    base, at = output_at(image, pixel[:, None], channel[None, :], frame, L.groups * OUTPUTS, CHANNELS_LAST)
    stored = (pixel < out_height * out_width)[:, None] & (output < OUTPUTS)[None, :]
    sums = normalised(sums, (channel, output < OUTPUTS), bias, mean, variance, scale, shift, eps)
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
    """One block of one tap's weight gradient, `samples.T @ grad`, over every `parts`-th tile of pixels."""
    frame = (height, width, out_height, out_width)
    offsets = (offset, offset_n, offset_c, offset_p)
    masks = (mask, mask_n, mask_c, mask_p)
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
        sums = add_product(sums, samples, grads, PRECISION)

    channel, exists = tile_channels(segment_set, block, L)
    partials += ((part * L.points + tap) * L.groups + group).to(tl.int64) * (L.segments * L.segment * OUTPUTS)
    tl.store(
        partials + channel[:, None] * OUTPUTS + output[None, :], sums, exists[:, None] & (output < OUTPUTS)[None, :]
    )


class _Products(OnImages[DeformProblem]):
    """The tile sizes and weight packing that the forward and backward passes share.

    Wide blocks of outputs matter: every block samples the image again.
    """

    def __init__(self, spec: ImageSpec, target: Target) -> None:
        p = spec.layer
        self.shape = groups.bundles_of(p.window.taps, p.groups, p.channels, p.out_channels)
        half = stored_dtype(p).itemsize == 2
        self.layer = layer_of(p, self.shape.groups, pixels=64, depth=64 if half else 32)
        self.block = tile(self.shape.outputs, 16, 256 if half else 128)
        self.output_blocks = blocks(self.shape.outputs, self.block)
        self.warps = 8 if self.block >= 128 else 4

    def packer(self, call: Call[DeformProblem]) -> Callable[[Tensor], Tensor]:
        """A function that copies the weight to contiguous [taps, bundles, inputs, outputs], in the product's dtype."""
        p = call.problem
        taps, bundles, inputs, outputs = self.shape
        dtype = stored_dtype(p)
        place = call.frame.target.device
        if p.groups == 1:  # strides alone give the packed layout, which saves making views
            shape = call.layouts["weight"].shape
            matrix = inputs * outputs
            strides = (1, outputs, shape[3] * matrix, matrix)
            return lambda weight: torch.empty_strided(shape, strides, dtype=dtype, device=place).copy_(weight)
        empty = allocator(call, (taps, bundles, inputs, outputs), dtype)

        def packed(weight: Tensor) -> Tensor:
            by_group = weight.reshape(p.groups, p.out_channels // p.groups, -1, taps)
            return empty().copy_(groups.bundled(by_group.permute(3, 0, 2, 1)))

        return packed


class Forward(_Products):
    def __init__(self, spec: ImageSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._kernel = _forward.configure(
            warps=self.warps,
            eps=float(spec.layer.eps),
            L=self.layer,
            OUTPUTS=self.shape.outputs,
            BLOCK=self.block,
            CHANNELS_LAST=spec.layer.channels_last,
            RELU=spec.layer.relu,
        )

    def reshape(self, call: Call[DeformProblem]) -> Run:
        p = call.problem
        positions = Positions(call)
        packed = self.packer(call)
        dtype = stored_dtype(call.problem)
        forward = self._kernel.fixing(NO_EPILOGUE, positions.steps, positions.sizes)
        epilogue = per_channel(call)
        programs = tile_count(p, self.layer) * self.layer.groups * self.output_blocks
        x = reader(call, "x", channels_last=True)
        residual = reader(call, "residual", p.channels_last)
        empty = allocator(call, p.out_shape, dtype, p.channels_last)

        def run(operands: Operands) -> Tensor:
            out = empty()
            forward.enqueue(
                programs,
                epilogue(operands),
                x=x(operands),
                offset=positions.offset(operands),
                mask=positions.mask(operands),
                weight=packed(operands["weight"]),
                residual=residual(operands),
                out=out,
                PRECISION=input_precision(dtype, dense_allows_tf32),
            )
            return out

        return run


class Backward(_Products):
    def __init__(self, spec: ImageSpec, target: Target) -> None:
        super().__init__(spec, target)
        outputs = self.shape.outputs
        self._kernel = _weight_grad.configure(warps=self.warps, L=self.layer, OUTPUTS=outputs, BLOCK=self.block)
        self._sampling = SampleGrads(spec.layer, self.shape.groups, outputs)

    def reshape(self, call: Call[DeformProblem]) -> Run:
        p = call.problem
        wanted = call.wanted
        packed = self.packer(call)
        weight_grad = self._weight_gradient(call)
        sample_grads = self._sampling.reshape(call)
        read_grad, read_x = (reader(call, name, channels_last=True, dtype=p.dtype) for name in ("grad", "x"))

        def run(operands: Operands) -> dict[str, Tensor]:
            grad = read_grad(operands)
            x = read_x(operands)
            grads = {}
            if "bias" in wanted:
                grads["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
            if "weight" in wanted:
                grads["weight"] = weight_grad(operands, grad, x)
            if wanted & {"x", "offset", "mask"}:
                grads |= sample_grads(operands, grad, x, packed(operands["weight"]))
            return grads

        return run

    def _weight_gradient(self, call: Call[DeformProblem]) -> Callable[[Operands, Tensor, Tensor], Tensor]:
        p = call.problem
        layer = self.layer
        positions = Positions(call)
        programs = layer.points * layer.groups * layer.sets * layer.blocks * self.output_blocks
        tiles = tile_count(p, layer)
        parts = min(blocks(_PROGRAMS, programs), tiles)
        weight_grad = self._kernel.fixing(positions.steps, positions.sizes, parts=parts, tiles=tiles)
        empty = allocator(call, (parts, *self.shape), torch.float32)

        def run(operands: Operands, grad: Tensor, x: Tensor) -> Tensor:
            partials = empty()
            weight_grad.enqueue(
                parts * programs,
                offset=positions.offset(operands),
                mask=positions.mask(operands),
                grad=grad,
                x=x,
                partials=partials,
                PRECISION=input_precision(grad.dtype, dense_allows_tf32),
            )
            return groups.unbundled(partials, p.groups).permute(1, 3, 2, 0).reshape(call.layouts["weight"].shape)

        return run
