"""Two steps of mmcv's differentiable rotated IoU: crossing the sides, and ordering the shared polygon's vertices.

mmcv's Python lists 24 candidates for each pair of rectangles: their 8 corners, and the 16 crossings of their sides.
It sums the area from our order, so the gradients are PyTorch's own.
"""

import math

import torch
from torch import Tensor

from oddconv.torch.widths import widest

__all__ = ["diff_iou_rotated_sort_vertices_forward"]

_CORNERS = 8  # of two rectangles, and the most that the polygon they share can have
_CANDIDATES = 24
_PARALLEL = 1e-9  # the sine below which rounding would decide where two sides cross


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def box_intersection(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    """Where the sides of two rectangles [B, N, 4, 2] cross: [B, N, 4, 4, 2], or zero, and whether they do.

    This replaces Python of mmcv's that adds 1e-8 to a divisor. For two sides on one line, that can give a crossing
    outside the shared polygon.
    """
    first = widest(corners1)[:, :, :, None]
    second = widest(corners2)[:, :, None]
    along_first = first.roll(-1, 2) - first
    along_second = second.roll(-1, 3) - second
    turn = _cross(along_first, along_second)
    askew = turn.abs() > _PARALLEL * along_first.norm(dim=4) * along_second.norm(dim=4)
    divisor = torch.where(askew, turn, 1)
    on_first = _cross(second - first, along_second) / divisor
    on_second = _cross(second - first, along_first) / divisor
    crossing = askew & (on_first > 0) & (on_first < 1) & (on_second > 0) & (on_second < 1)
    return torch.where(crossing[..., None], first + on_first[..., None] * along_first, 0).to(corners1.dtype), crossing


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """Order the candidates `vertices` [B, N, 24, 2] that `mask` marks, which lie round the origin.

    Returns:
        int32 [B, N, 9]: their places, anticlockwise from +x, then the first again, and then an unmarked crossing,
        which the caller has set to zero. Equal vertices count once, and fewer than three give only that padding.
    """
    if vertices.shape[2:] != (_CANDIDATES, 2) or mask.shape != vertices.shape[:3]:
        raise ValueError(
            f"vertices must be (B, N, 24, 2) and mask (B, N, 24), got {tuple(vertices.shape)} and {tuple(mask.shape)}"
        )
    marked = mask.flatten(0, 1).bool()
    candidates = widest(vertices.detach()).flatten(0, 1)
    angles = torch.atan2(candidates[..., 1], candidates[..., 0]).remainder(math.tau).nan_to_num()
    order = angles.masked_fill(~marked, math.inf).argsort(dim=1, stable=True)

    ring = candidates.take_along_dim(order[..., None], 1)
    kept = marked.gather(1, order)
    kept[:, 1:] &= (ring[:, 1:] != ring[:, :-1]).any(2)
    order, counts = _closed_up(order, kept)
    while len(crowded := (counts[:, 0] > _CORNERS).nonzero()[:, 0]):
        order[crowded], counts[crowded] = _without_flattest(candidates[crowded], order[crowded], counts[crowded])

    places = torch.arange(_CORNERS + 1, device=order.device)
    closed = order.gather(1, places % counts.clamp(min=1))
    padding = _CORNERS + marked[:, _CORNERS:].byte().argmin(1, keepdim=True)
    return torch.where((places <= counts) & (counts >= 3), closed, padding).int().view(*mask.shape[:2], len(places))


def _closed_up(order: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """`order` [n, 24] with its `kept` entries first, and how many those are, [n, 1]."""
    return order.gather(1, (~kept).argsort(dim=1, stable=True)), kept.sum(1, keepdim=True)


def _without_flattest(candidates: Tensor, order: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Drop from each polygon the vertex that adds the least area.

    Where two rectangles nearly coincide, rounding marks more vertices than the result has room for.
    """
    places = torch.arange(_CANDIDATES, device=order.device)
    ring = candidates.take_along_dim(order[..., None], 1)
    back = ring.take_along_dim(((places - 1) % counts)[..., None], 1) - ring
    ahead = ring.take_along_dim(((places + 1) % counts)[..., None], 1) - ring
    flattest = _cross(back, ahead).abs().masked_fill(places >= counts, math.inf).argmin(1, keepdim=True)
    return _closed_up(order, (places < counts) & (places != flattest))
