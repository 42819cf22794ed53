"""Deformable RoI pooling: aligned RoIAlign, with each bin moved by `gamma * RoI size * offset`.

It runs as deformable attention, whose queries all have one number of points. A larger RoI has more samples in a
bin, so bins are cut into equal tiles of samples. Each tile is a query, and a bin is the sum of its tiles. Samples far
outside the image are never listed, and tiles go a block at a time, so nothing far outgrows the image or the result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.torch.attention import deform_attention
from oddconv.torch.widths import computing_dtype

_HEAD = 32  # channels; the image's gradient has a task for each head
_LONGEST_TILE = 8  # samples along an axis
_BLOCK = 1 << 20  # numbers in a block's largest tensor, unless the image or its result has more
_NOWHERE = -2.0  # a location at which attention reads no pixel


class Pooling(NamedTuple):
    """The settings of a layer. A `sampling_ratio` of 0 takes about one sample for each pixel."""

    size: tuple[int, int]
    spatial_scale: float
    sampling_ratio: int
    gamma: float


class _Axis:
    """The samples of every bin along one axis of an image. Sample i is at `start + (i + 0.5) * length / count`."""

    def __init__(self, starts: Tensor, lengths: Tensor, pixels: int, sampling_ratio: int) -> None:
        self.starts = starts
        self._lengths = lengths
        self._pixels = pixels
        if sampling_ratio > 0:
            counts = torch.full_like(lengths, sampling_ratio)
            self._first = torch.zeros_like(lengths)
            self._listed = counts.long()
        else:
            counts = lengths.nan_to_num(0, 0, 0).ceil().clamp(min=0)
            step = lengths / counts
            self._first = ((-1 - starts) / step - 1).floor().nan_to_num().clamp(min=0).minimum(counts)
            end = ((pixels - starts) / step + 1).ceil().nan_to_num().minimum(counts)
            self._listed = (end - self._first).clamp(0, 2 * pixels + 8).long()  # a step is over half a pixel
        self._counts = counts.clamp(min=1)
        self.tile = sampling_ratio if 0 < sampling_ratio <= _LONGEST_TILE else self._cheapest_tile()
        self.tiles = (self._listed + self.tile - 1) // self.tile

    def _cheapest_tile(self) -> int:
        """Long tiles are partly empty, and each tile costs about one sample more than it has."""
        tiles = torch.arange(1, _LONGEST_TILE + 1, device=self._listed.device)
        costs = (self._listed[:, None] / tiles).ceil().sum(0) * (tiles + 1)
        return int(costs.argmin()) + 1

    def samples(self, bins: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """Locations in 0..1 and weights [queries, tile], for one tile of each of `bins`.

        As in RoIAlign, a position up to one pixel outside reads the border, and one further out reads nothing.
        """
        steps = tiles[:, None] * self.tile + torch.arange(self.tile, device=tiles.device)
        counts = self._counts[bins, None]
        positions = (
            self.starts[bins, None] + (self._first[bins, None] + steps + 0.5) * self._lengths[bins, None] / counts
        )
        counted = (steps < self._listed[bins, None]) & (positions >= -1) & (positions <= self._pixels)
        positions = torch.where(positions < self._pixels - 1, positions.clamp(min=0), self._pixels - 1)
        locations = (positions + 0.5) / self._pixels
        with torch.no_grad():  # rounded down, a whole position would also read the pixel before it
            nudge = (locations.nextafter(locations + 1) - locations) * (positions == positions.floor())
        return torch.where(counted, locations + nudge, _NOWHERE), counted / counts


class _Image:
    """One image [C, H, W] and the bins of its RoIs, numbered by RoI, row and column."""

    def __init__(self, image: Tensor, rois: Tensor, offset: Tensor | None, pooling: Pooling) -> None:
        channels, height, width = image.shape
        dtype = computing_dtype(image)
        self._size = height, width
        self._heads = 1 if channels % _HEAD else channels // _HEAD
        self.pixels = image.new_empty(height * width, channels, dtype=dtype).copy_(image.flatten(1).T)
        corners = (rois[:, 1:].to(computing_dtype(image, rois)) * pooling.spatial_scale - 0.5).to(dtype)
        extents = (corners[:, 2:] - corners[:, :2])[..., None, None]
        self.reach = pooling.gamma * extents  # [RoIs, (x, y), 1, 1]: the pixels that an offset of 1 moves a bin
        origins = corners[:, :2, None, None]
        if offset is not None:
            origins = origins + self.reach * offset.to(dtype)
        rows, columns = (torch.arange(count, device=image.device) for count in pooling.size)
        axes = []
        for axis, places, pixels in ((0, columns, width), (1, rows[:, None], height)):
            lengths = (extents[:, axis] / len(places)).expand(-1, *pooling.size)
            starts = origins[:, axis] + places * lengths
            axes.append(_Axis(starts.flatten(), lengths.flatten(), pixels, pooling.sampling_ratio))
        self.x, self.y = axes

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For a block of tiles, each one's bin and its number in that bin."""
        tiles = self.x.tiles * self.y.tiles
        ends = tiles.cumsum(0)
        total = int(ends[-1])
        widest = max(self.pixels.shape[1], 2 * self._heads * self.x.tile * self.y.tile)
        step = max(_BLOCK, self.pixels.numel(), len(tiles) * self.pixels.shape[1]) // widest + 1
        for start in range(0, total, step):
            numbers = torch.arange(start, min(start + step, total), device=ends.device)
            bins = torch.searchsorted(ends, numbers, right=True)
            yield bins, numbers - ends[bins] + tiles[bins]

    def pooled(self) -> Tensor:
        """[bins, C]: the sum of each bin's tiles."""
        if (self.x.tiles * self.y.tiles == 1).all():
            parts = [self.sums(*block) for block in self.blocks()]
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        sums = self.pixels.new_zeros(len(self.x.tiles), self.pixels.shape[1])
        for bins, tiles in self.blocks():
            sums.index_add_(0, bins, self.sums(bins, tiles))
        return sums

    def sums(self, bins: Tensor, tiles: Tensor) -> Tensor:
        """[tiles, C]: what each tile adds to its bin."""
        x, across = self.x.samples(bins, tiles % self.x.tiles[bins])
        y, down = self.y.samples(bins, tiles // self.x.tiles[bins])
        locations = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1).view(1, len(bins), 1, 1, -1, 2)
        weights = (down[..., None] * across[:, None]).view(1, len(bins), 1, 1, -1)
        return deform_attention(
            self.pixels.view(1, len(self.pixels), self._heads, -1),
            [self._size],
            locations.expand(-1, -1, self._heads, -1, -1, -1),
            weights.expand(-1, -1, self._heads, -1, -1),
        )[0]


def check_rois(input: Tensor, rois: Tensor) -> None:
    """Refuse what cannot be pooled. RoIs on a GPU are not read, since that would make the host wait."""
    if not input.is_floating_point():
        raise TypeError(f"input must be a tensor of floats, got {input.dtype}; convert it with .float()")
    if input.dim() != 4 or rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"input must be (N, C, H, W) and rois (K, 5), got {tuple(input.shape)} and {tuple(rois.shape)}"
        )
    if rois.is_cpu:
        _named_images(input, rois)


def _named_images(input: Tensor, rois: Tensor) -> list[float]:
    named: list[float] = rois[:, 0].unique().tolist()
    for image in named:
        if not 0 <= image < len(input):
            raise ValueError(f"a RoI names the image {image}, but input has {len(input)}")
    return named


def _images(
    input: Tensor, rois: Tensor, offset: Tensor | None, pooling: Pooling
) -> Iterator[tuple[int, Tensor | slice, _Image]]:
    """Each image that has RoIs: its number, the rows of those, and their bins."""
    check_rois(input, rois)
    if offset is not None and offset.shape != (len(rois), 2, *pooling.size):
        raise ValueError(f"offset must have shape {(len(rois), 2, *pooling.size)}, got {tuple(offset.shape)}")
    for number in sorted(set(map(int, _named_images(input, rois)))):
        rows = (rois[:, 0].long() == number).nonzero()[:, 0]
        first, last = rows[[0, -1]].tolist()
        own = slice(first, last + 1) if last - first + 1 == len(rows) else rows  # a slice is copied much faster
        yield number, own, _Image(input[number], rois[own], None if offset is None else offset[own], pooling)


@torch.no_grad()
def pool(input: Tensor, rois: Tensor, offset: Tensor | None, pooling: Pooling, out: Tensor) -> None:
    """Pool `input` [N, C, H, W] into `out` [K, C, *size].

    `rois` is [K, 5], as (image, x1, y1, x2, y2), and `offset` is [K, 2, *size], as (x, y).
    """
    for _, own, image in _images(input, rois, offset, pooling):
        out[own] = image.pooled().unflatten(0, (-1, *pooling.size)).permute(0, 3, 1, 2).to(out.dtype)


@torch.no_grad()
def pool_gradients(
    grad: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    pooling: Pooling,
    input_grad: Tensor,
    offset_grad: Tensor,
) -> None:
    """Write the gradients of `input` and of any `offset`, given the result's, into tensors that start as zeros."""
    for number, own, image in _images(input, rois, offset, pooling):
        by_bin = grad[own].permute(0, 2, 3, 1).flatten(0, 2).to(image.pixels.dtype)
        leaves = [image.pixels] if offset is None else [image.pixels, image.x.starts, image.y.starts]
        for leaf in leaves:
            leaf.requires_grad_()
        for bins, tiles in image.blocks():
            with torch.enable_grad():
                image.sums(bins, tiles).backward(by_bin[bins])
        if image.pixels.grad is None:  # every sample is outside
            continue
        input_grad[number] = image.pixels.grad.T.unflatten(1, input.shape[2:])
        if offset is not None:
            slopes = torch.stack([leaf.grad.view(-1, *pooling.size) for leaf in leaves[1:] if leaf.grad is not None], 1)
            offset_grad[own] = (slopes * image.reach).to(offset_grad.dtype)
