"""Multi-scale deformable attention in Triton.

value [N, pixels, heads, D], shapes [levels, 2], locations [N, Q, heads, levels, points, 2] and weights [N, Q, heads,
levels, points] -> out [N, Q, heads * D]. All are read contiguous.

A *row* is one head of one query. A program owns a tile of rows, and visits their samples. Backward, it alone writes
their locations' and weights' gradients, and adds to the values' with atomics: in 64-bit fixed point under
`torch.use_deterministic_algorithms`, as for a deformable convolution.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, Tiles, blocks, device_function, kernel, split, tile
from oddconv.kernels.gpu.sampling.gradients import fixed_point_scale
from oddconv.kernels.gpu.tensors import allocator, reader, stored_dtype
from oddconv.ops.attention import AttentionProblem

_TILE = 1024  # elements: eight for each thread of four warps, which is one wide load


class _LayerConstants(NamedTuple):
    """The sizes that are compiled into the kernels, which take them as `L`."""

    heads: int
    channels: int
    levels: int
    points: int
    rows: int  # in a tile
    lanes: int  # channels in a tile


@device_function
def _position(locations: Tile, sample: Tile, live: Tile, height: Tile, width: Tile) -> Tiles:
    """Load a sample's location as (left, top, x fraction, y fraction, whether any corner can be inside)."""
    x = tl.load(locations + 2 * sample, live, 0.0).to(tl.float32) * width - 0.5
    y = tl.load(locations + 2 * sample + 1, live, 0.0).to(tl.float32) * height - 0.5
    near = live & (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x = tl.where(near, x, 0.0)
    y = tl.where(near, y, 0.0)
    return tl.floor(x).to(tl.int32), tl.floor(y).to(tl.int32), x - tl.floor(x), y - tl.floor(y), near


@device_function
def _corner(position: Tiles, level: Tiles, pixels: Tile, CORNER: tl.constexpr) -> Tiles:
    """One of a sample's four corners: (pixel index, whether it is inside, bilinear weight along x, and along y)."""
    left, top, across, down, near = position
    height, width, start = level
    column = left + CORNER % 2
    row = top + CORNER // 2
    pixel = start + row * width + column
    inside = near & (column >= 0) & (column < width) & (row >= 0) & (row < height) & (pixel >= 0) & (pixel < pixels)
    return pixel, inside, across if CORNER % 2 else 1 - across, down if CORNER // 2 else 1 - down


@device_function
def _heads(row: Tile, queries: Tile, pixels: Tile, L: tl.constexpr) -> Tile:
    """The offset in `value` of each row's image and head, at pixel 0."""
    return (row // L.heads // queries * pixels * L.heads + row % L.heads) * L.channels


@kernel("shapes")
def _forward(
    value: Tile, shapes: Tile, locations: Tile, weights: Tile, out: Tile, rows: Long, queries: Size, pixels: Size,
    L: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the weighted bilinear samples of every level and point, for one tile of rows and channels."""
    block, index = split(tl.program_id(0), (L.channels + L.lanes - 1) // L.lanes)
    row = index.to(tl.int64) * L.rows + tl.arange(0, L.rows)
    channel = block * L.lanes + tl.arange(0, L.lanes)
    live = row < rows
    exists = (channel < L.channels)[None, :]
    heads = _heads(row, queries, pixels, L)
    sums = tl.zeros((L.rows, L.lanes), tl.float32)
    start = tl.zeros((), tl.int32)
    for level in range(L.levels):
        height = tl.load(shapes + 2 * level).to(tl.int32)
        width = tl.load(shapes + 2 * level + 1).to(tl.int32)
        for point in range(L.points):
            sample = (row * L.levels + level) * L.points + point
            position = _position(locations, sample, live, height, width)
            scale = tl.load(weights + sample, live, 0.0).to(tl.float32)
            for corner in tl.static_range(4):
                pixel, inside, along_x, along_y = _corner(position, (height, width, start), pixels, corner)
                at = (heads + pixel.to(tl.int64) * (L.heads * L.channels))[:, None] + channel[None, :]
                values = tl.load(value + at, inside[:, None] & exists, 0.0).to(tl.float32)
                sums += values * (along_x * along_y * scale)[:, None]
        start += height * width
    tl.store(out + row[:, None] * L.channels + channel[None, :], sums, live[:, None] & exists)


@kernel("shapes")
def _backward(
    grad: Tile, value: Tile, shapes: Tile, locations: Tile, weights: Tile,
    value_sums: Tile, fixed_scale: Tile, locations_grad: Tile, weights_grad: Tile,
    rows: Long, queries: Size, pixels: Size, L: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients for one tile of rows. `value_sums` or `locations_grad` is None if that part is not wanted."""
    row = tl.program_id(0).to(tl.int64) * L.rows + tl.arange(0, L.rows)
    live = row < rows
    start = tl.zeros((), tl.int32)
    heads = _heads(row, queries, pixels, L)
    for level in range(L.levels):
        height = tl.load(shapes + 2 * level).to(tl.int32)
        width = tl.load(shapes + 2 * level + 1).to(tl.int32)
        for point in range(L.points):
            sample = (row * L.levels + level) * L.points + point
            position = _position(locations, sample, live, height, width)
            scale = tl.load(weights + sample, live, 0.0).to(tl.float32)
            blend = tl.zeros_like(scale)
            slope_x = tl.zeros_like(scale)
            slope_y = tl.zeros_like(scale)
            for first in range(0, L.channels, L.lanes):
                channel = (first + tl.arange(0, L.lanes))[None, :]
                exists = channel < L.channels
                grads = tl.load(grad + row[:, None] * L.channels + channel, live[:, None] & exists, 0.0).to(tl.float32)
                for corner in tl.static_range(4):
                    pixel, inside, along_x, along_y = _corner(position, (height, width, start), pixels, corner)
                    at = (heads + pixel.to(tl.int64) * (L.heads * L.channels))[:, None] + channel
                    if locations_grad is not None:
                        met = tl.sum(tl.load(value + at, inside[:, None] & exists, 0.0).to(tl.float32) * grads, 1)
                        blend += met * along_x * along_y
                        slope_x += met * along_y * (corner % 2 * 2 - 1)
                        slope_y += met * along_x * (corner // 2 * 2 - 1)
                    if value_sums is not None:
                        share = grads * (along_x * along_y * scale)[:, None]
                        if fixed_scale is not None:
                            share = (share * tl.load(fixed_scale)).to(tl.int64)
                        tl.atomic_add(value_sums + at, share, inside[:, None] & exists, sem="relaxed")
            if locations_grad is not None:
                tl.store(locations_grad + 2 * sample, slope_x * scale * width, live)
                tl.store(locations_grad + 2 * sample + 1, slope_y * scale * height, live)
                tl.store(weights_grad + sample, blend, live)
        start += height * width


def _layer_of(p: AttentionProblem) -> _LayerConstants:
    lanes = tile(p.channels, 4, 64)
    return _LayerConstants(
        heads=p.heads, channels=p.channels, levels=p.levels, points=p.points, rows=_TILE // lanes, lanes=lanes
    )


class Forward(Bound[AttentionProblem]):
    def __init__(self, spec: AttentionProblem, target: Target) -> None:
        self._layer = _layer_of(spec)
        self._kernel = _forward.configure(L=self._layer)

    def reshape(self, call: Call[AttentionProblem]) -> Run:
        p = call.problem
        layer = self._layer
        rows = call.problem.batch * call.problem.queries * call.problem.heads
        forward = self._kernel.fixing(rows=rows, queries=p.queries, pixels=p.pixels)
        programs = blocks(rows, layer.rows) * blocks(p.channels, layer.lanes)
        readers = {name: reader(call, name) for name in ("value", "shapes", "locations", "weights")}
        empty = allocator(call, p.out_shape, stored_dtype(p))

        def run(operands: Operands) -> Tensor:
            forward.enqueue(programs, {name: read(operands) for name, read in readers.items()}, out=(out := empty()))
            return out

        return run


class Backward(Bound[AttentionProblem]):
    def __init__(self, spec: AttentionProblem, target: Target) -> None:
        self._layer = _layer_of(spec)
        self._kernel = _backward.configure(L=self._layer)

    def reshape(self, call: Call[AttentionProblem]) -> Run:
        p = call.problem
        wanted = call.wanted
        rows = call.problem.batch * call.problem.queries * call.problem.heads
        backward = self._kernel.fixing(rows=rows, queries=p.queries, pixels=p.pixels)
        readers = {name: reader(call, name) for name in ("grad", "value", "shapes", "locations", "weights")}
        moved = ("locations", "weights") if wanted - {"value"} else ()

        def run(operands: Operands) -> dict[str, Tensor]:
            given = {name: read(operands) for name, read in readers.items()}
            grads = {name: given[name].new_empty(given[name].shape) for name in moved}
            sums = fixed_scale = None
            if "value" in wanted:
                if torch.are_deterministic_algorithms_enabled() and rows:
                    fixed_scale = fixed_point_scale(given["grad"], given["weights"], None, p.queries * p.points)
                kind = torch.float32 if fixed_scale is None else torch.int64
                sums = given["value"].new_zeros(given["value"].shape, dtype=kind)
            backward.enqueue(
                blocks(rows, self._layer.rows),
                given,
                value_sums=sums,
                fixed_scale=fixed_scale,
                locations_grad=grads.get("locations"),
                weights_grad=grads.get("weights"),
            )
            if sums is not None:
                grads["value"] = (sums if fixed_scale is None else sums / fixed_scale).to(stored_dtype(p))
            return {name: grads[name] for name in wanted}

        return run
