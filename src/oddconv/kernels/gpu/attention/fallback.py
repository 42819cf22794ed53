"""Deformable attention: for each level, point and corner, gather rows of the values and add.

The levels' sizes stay on the device, so nothing waits for it. Whatever they are, no pixel lies outside the values.

value [N, pixels, heads, D], shapes [levels, 2], locations [N, Q, heads, levels, points, 2] and weights [N, Q, heads,
levels, points] -> out [N, Q, heads * D].
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.kernels.gpu.tensors import stored_dtype, summed_dtype
from oddconv.ops.attention import AttentionProblem


class _Corner(NamedTuple):
    """One of the four pixels round every sample of a level. The tensors are [N, Q, heads, points]."""

    level: int
    signs: tuple[int, int]  # whether its share grows or shrinks with x, and with y
    row: Tensor  # of the values as [N * pixels * heads, D]
    outside: Tensor
    along_x: Tensor  # its share on that axis
    along_y: Tensor


def _corners(p: AttentionProblem, shapes: Tensor, locations: Tensor) -> Iterator[_Corner]:
    """Each of the four bilinear corners of each level's samples, in turn."""
    sizes = shapes.long()
    areas = sizes[:, 0] * sizes[:, 1]
    starts = areas.cumsum(0) - areas
    images = torch.arange(p.batch, device=shapes.device)[:, None, None, None]
    first_rows = images * (p.pixels * p.heads) + torch.arange(p.heads, device=shapes.device)[:, None]
    for level in range(p.levels):
        size = sizes[level].flip(0)  # as (x, y), like the locations
        position = locations[:, :, :, level].to(summed_dtype(p)) * size - 0.5
        far = ~((position >= -1) & (position < size)).all(4, keepdim=True)  # true for NaN too
        position = position.masked_fill(far, 0)
        whole = position.floor().long()
        fraction = position - position.floor()
        places = (whole, whole + 1)
        shares = (1 - fraction, fraction)
        missing = [far | (place < 0) | (place >= size) for place in places]
        for right, down in ((0, 0), (1, 0), (0, 1), (1, 1)):
            pixel = starts[level] + places[down][..., 1] * size[0] + places[right][..., 0]
            yield _Corner(
                level=level,
                signs=(2 * right - 1, 2 * down - 1),
                row=first_rows + pixel.clamp(0, p.pixels - 1) * p.heads,
                outside=missing[right][..., 0] | missing[down][..., 1],
                along_x=shares[right][..., 0],
                along_y=shares[down][..., 1],
            )


def _gathered(rows: Tensor, corner: _Corner, point: int) -> Tensor:
    """The values [N, Q, heads, D] at one corner of one point. A point at a time keeps the temporaries small."""
    return rows[corner.row[..., point]].masked_fill_(corner.outside[..., point, None], 0)


def forward(p: AttentionProblem, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    rows = value.to(summed_dtype(p)).flatten(0, 2)
    out = rows.new_zeros((p.batch, p.queries, p.heads, p.channels))
    for corner in _corners(p, shapes, locations):
        share = corner.along_x * corner.along_y * weights[:, :, :, corner.level]
        for point in range(p.points):
            out.addcmul_(_gathered(rows, corner, point), share[..., point, None])
    return value.new_empty(p.out_shape, dtype=stored_dtype(p)).copy_(out.flatten(2))


def backward(
    p: AttentionProblem,
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    wrt: frozenset[str],
) -> dict[str, Tensor]:
    rows = value.to(summed_dtype(p)).flatten(0, 2)
    grad = grad.to(rows.dtype).unflatten(2, (p.heads, p.channels))
    sums, slopes, blends = (rows.new_zeros(x.shape) for x in (value, locations, weights))
    for corner in _corners(p, shapes, locations):
        if "value" in wrt:
            share = corner.along_x * corner.along_y * weights[:, :, :, corner.level]
            for point in range(p.points):
                part = (grad * share[..., point, None]).masked_fill_(corner.outside[..., point, None], 0)
                sums.flatten(0, 2).index_add_(0, corner.row[..., point].flatten(), part.flatten(0, 2))
        if wrt - {"value"}:
            met = torch.stack([(_gathered(rows, corner, point) * grad).sum(3) for point in range(p.points)], 3)
            blends[:, :, :, corner.level].addcmul_(met, corner.along_x * corner.along_y)
            slopes[:, :, :, corner.level, :, 0].addcmul_(met, corner.along_y, value=corner.signs[0])
            slopes[:, :, :, corner.level, :, 1].addcmul_(met, corner.along_x, value=corner.signs[1])
    slopes.mul_(weights[..., None]).mul_(shapes.flip(1)[:, None])
    grads = {"value": sums.to(stored_dtype(p)), "locations": slopes, "weights": blends}
    return {name: grads[name] for name in wrt}
