"""Bilinear sampling of a channels-last image, shared by deformable convolution and aggregation.

A *segment* is a run of channels within one offset group and one weight group. A tile of samples has one row for
each (pixel, segment) and one column for each channel, so a corner is one contiguous read. Wide segments go one
at a time, in blocks of `lanes`; narrow ones go `together`, and the rows of a pixel then lie side by side in a
product. `LayerConstants` holds what is compiled in, and `frame` = (height, width, out_height, out_width) what is not.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, TypedDict

import triton.language as tl
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.gpu.common.images import sizes_of
from oddconv.kernels.gpu.common.phases import Axis, axes_of
from oddconv.kernels.gpu.launching import Tile, Tiles, blocks, device_function, tile
from oddconv.kernels.gpu.tensors import reader
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem

_FAR = tl.constexpr(2.0**30)  # beyond every image that the kernels accept


class LayerConstants(NamedTuple):
    """The layer's geometry and tile sizes that are compiled into the kernels, which take them as `L`."""

    channels: int
    offset_groups: int
    groups: int
    points: int
    y: Axis
    x: Axis
    centred: bool  # points and offsets follow DCNv3's rules
    remove_center: bool
    open: bool  # the border rule by which -1 is outside
    offset_scale: float

    segment: int  # channels
    segments: int  # in a weight group
    pixels: int  # in a tile
    lanes: int
    together: int
    sets: int  # steps over a weight group's segments
    blocks: int  # steps over a segment's channels


class Steps(TypedDict):
    """The strides of the offsets and the mask, over images, channels and pixels."""

    offset_n: int
    offset_c: int
    offset_p: int
    mask_n: int
    mask_c: int
    mask_p: int


class Positions:
    """Readers and strides for a call's offsets and mask, which are not copied if their pixels are evenly spaced."""

    def __init__(self, call: Call[DeformProblem | AggregateProblem]) -> None:
        self.offset, (offset_n, offset_c, offset_p) = _by_pixel(call, "offset")
        self.mask, (mask_n, mask_c, mask_p) = _by_pixel(call, "mask")
        self.steps = Steps(
            offset_n=offset_n, offset_c=offset_c, offset_p=offset_p, mask_n=mask_n, mask_c=mask_c, mask_p=mask_p
        )
        self.sizes = sizes_of(call.problem.size, call.problem.out_size)


def _by_pixel(
    call: Call[DeformProblem | AggregateProblem], name: str
) -> tuple[Callable[[Operands], Tensor | None], Shape]:
    """A reader for the operand `name`, and its strides over images, channels and flattened pixels."""
    layout = call.layouts.get(name)
    height, width = call.problem.out_size
    if layout is None:
        return reader(call, name), (0, 0, 0)
    if len(layout.shape) == 4:
        image, channel, row, column = layout.strides
        if height == 1 or width == 1 or row == width * column:
            return itemgetter(name), (image, channel, row if width == 1 else column)
    return reader(call, name), (math.prod(layout.shape[1:]), height * width, 1)


def layer_of(p: DeformProblem | AggregateProblem, groups: int, pixels: int, depth: int) -> LayerConstants:
    """Plan tiles of `pixels` by at most `depth` channels, and at least the 16 that a product needs."""
    segment = math.gcd(p.channels // groups, p.channels // p.offset_groups)
    segments = p.channels // groups // segment
    lanes = tile(segment, 1, depth)
    # More than four rows for a pixel would not fit in the registers, unless they are needed to make up 16 lanes.
    together = max(tile(segments, 1, min(4, depth // lanes)), 16 // lanes)
    along_y, along_x = axes_of(p.window)
    remove_center = isinstance(p, AggregateProblem) and p.remove_center
    return LayerConstants(
        channels=p.channels,
        offset_groups=p.offset_groups,
        groups=groups,
        points=p.window.taps - remove_center,
        y=along_y,
        x=along_x,
        centred=isinstance(p, AggregateProblem),
        remove_center=remove_center,
        open=p.border == "open",
        offset_scale=p.offset_scale if isinstance(p, AggregateProblem) else 1.0,
        segment=segment,
        segments=segments,
        pixels=pixels if together <= 4 else 16,
        lanes=lanes,
        together=together,
        sets=blocks(segments, together),
        blocks=blocks(segment, lanes),
    )


def tile_count(p: DeformProblem | AggregateProblem, layer: LayerConstants) -> int:
    return p.batch * blocks(math.prod(p.out_size), layer.pixels)


@device_function
def locate_tile(index: Tile, frame: Tiles, L: tl.constexpr) -> tuple[Tile, Tile]:
    """The image (64 bits) and the first output pixel of a tile."""
    tiles = tl.cdiv(frame[2] * frame[3], L.pixels)
    return (index // tiles).to(tl.int64), index % tiles * L.pixels


@device_function
def tile_rows(first: Tile, group: Tile, segment_set: Tile, frame: Tiles, L: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """For each row of a tile: its output pixel, its segment among all channels, and whether both exist."""
    row = tl.arange(0, L.pixels * L.together)
    pixel = first + row // L.together
    segment = segment_set * L.together + row % L.together
    return pixel, group * L.segments + segment, (pixel < frame[2] * frame[3]) & (segment < L.segments)


@device_function
def tile_channels(segment_set: Tile, block: Tile, L: tl.constexpr) -> tuple[Tile, Tile]:
    """For each column of a tile seen as [pixels, together * lanes]: its channel in the group, and whether it exists."""
    column = tl.arange(0, L.together * L.lanes)
    if L.together == 1 or L.lanes != L.segment:
        segment = segment_set * L.together + column // L.lanes
        lane = block * L.lanes + column % L.lanes
        channel = segment * L.segment + lane
        exists = (segment < L.segments) & (lane < L.segment)
    else:  # the same numbers, in a form that the compiler sees to be contiguous
        channel = segment_set * L.together * L.lanes + column
        exists = channel < L.segments * L.segment
    return channel, exists


@device_function
def _read(values: Tiles, image: Tile, channel: Tile, pixel: Tile, live: Tile) -> Tile:
    """Load offsets or masks as float32. `values` is (pointer, image stride, channel stride, pixel stride)."""
    at = image * values[1] + channel.to(tl.int64) * values[2] + pixel.to(tl.int64) * values[3]
    return tl.load(values[0] + at, live, 0.0).to(tl.float32)


@device_function
def find_corners(
    rows: Tiles, image: Tile, point: Tile, offsets: Tiles, masks: Tiles, frame: Tiles, L: tl.constexpr
) -> Tiles:
    """For each row: (the top left corner's first element, fy, fx, mask, whether each of the 4 corners is inside)."""
    pixel, segment, live = rows
    height, width, _, out_width = frame
    channel = segment // (L.channels // L.offset_groups // L.segment) * L.points + point
    first = _read(offsets, image, 2 * channel, pixel, live)
    second = _read(offsets, image, 2 * channel + 1, pixel, live)
    scale = tl.full(first.shape, 1.0, tl.float32) if masks[0] is None else _read(masks, image, channel, pixel, live)
    y = pixel // out_width * L.y.stride - L.y.padding
    x = pixel % out_width * L.x.stride - L.x.padding
    if L.centred:
        tap = point + tl.cast(point >= L.points // 2, tl.int32) if L.remove_center else point
        middle_y = (L.y.kernel - 1) * L.y.dilation // 2
        middle_x = (L.x.kernel - 1) * L.x.dilation // 2
        y = y + middle_y
        dy = (second + (tap % L.y.kernel * L.y.dilation - middle_y)) * L.offset_scale
        x = x + middle_x
        dx = (first + (tap // L.y.kernel * L.x.dilation - middle_x)) * L.offset_scale
    else:
        y = y + point // L.x.kernel * L.y.dilation
        dy = first
        x = x + point % L.x.kernel * L.x.dilation
        dx = second
    # The range is tested on the floats, which also fails a NaN. Splitting the offset rather than the position
    # keeps the whole fraction however large the image is.
    near = live & (tl.abs(dy) < _FAR) & (tl.abs(dx) < _FAR)
    dy = tl.where(near, dy, 0.0)
    dx = tl.where(near, dx, 0.0)
    y = y + tl.floor(dy).to(tl.int32)
    x = x + tl.floor(dx).to(tl.int32)
    if L.open:
        near &= ((y != -1) | (dy != tl.floor(dy))) & ((x != -1) | (dx != tl.floor(dx)))
    top = near & (y >= 0) & (y < height)
    bottom = near & (y >= -1) & (y < height - 1)
    left = (x >= 0) & (x < width)
    right = (x >= -1) & (x < width - 1)
    element = (y * width + x) * L.channels + segment * L.segment
    return (
        element,
        dy - tl.floor(dy),
        dx - tl.floor(dx),
        scale,
        (top & left, top & right, bottom & left, bottom & right),
    )


@device_function
def corner_at(corners: Tiles, block: Tile, width: Tile, CORNER: tl.constexpr, L: tl.constexpr) -> tuple[Tile, Tile]:
    """[rows, lanes]: one corner's elements within the image, and which of them exist."""
    lane = block * L.lanes + tl.arange(0, L.lanes)
    element = corners[0] + (CORNER // 2 * width + CORNER % 2) * L.channels
    return element[:, None] + lane[None, :], corners[4][CORNER][:, None] & (lane < L.segment)[None, :]


@device_function
def corner_factors(corners: Tiles, CORNER: tl.constexpr) -> tuple[Tile, Tile]:
    """[rows]: a corner's weight along y and along x."""
    return corners[1] if CORNER // 2 == 1 else 1 - corners[1], corners[2] if CORNER % 2 == 1 else 1 - corners[2]


@device_function
def blend(image: Tile, corners: Tiles, block: Tile, width: Tile, L: tl.constexpr) -> Tile:
    """[rows, lanes], float32: the samples, times their mask."""
    samples = tl.zeros((L.pixels * L.together, L.lanes), tl.float32)
    for corner in tl.static_range(4):
        at, inside = corner_at(corners, block, width, corner, L)
        along_y, along_x = corner_factors(corners, corner)
        samples += tl.load(image + at, inside, 0.0).to(tl.float32) * (along_y * along_x * corners[3])[:, None]
    return samples


@device_function
def image_of(x: Tile, image: Tile, frame: Tiles, L: tl.constexpr) -> Tile:
    """A pointer to one image of the batch `x`."""
    return x + image * frame[0] * frame[1] * L.channels


@device_function
def output_at(
    image: Tile, pixel: Tile, channel: Tile, frame: Tiles, CHANNELS: tl.constexpr, LAST: tl.constexpr
) -> tuple[Tile, Tile]:
    """Offsets into a tensor of the output's size: that of the image (64 bits), and those of its elements within it."""
    pixels = frame[2] * frame[3]
    return image * pixels * CHANNELS, pixel * CHANNELS + channel if LAST else channel * pixels + pixel
