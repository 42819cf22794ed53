"""Intersection areas of rotated rectangles in plain PyTorch, a block of rows at a time.

a [n, 5], b [m, 5] -> areas [n, m], or [n] if paired.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.kernels.gpu.tensors import stored_dtype
from oddconv.ops.boxes import BoxProblem

_PAIRS = 1 << 20  # at a time


def widest(x: Tensor) -> Tensor:
    """`x` in float64, or in float32 on MPS, which has no float64."""
    return x.float() if x.device.type == "mps" else x.double()


def is_solid(boxes: Tensor) -> Tensor:
    """Whether each rectangle [..., 5] or box [..., 7] is finite and has positive sides."""
    return boxes.isfinite().all(-1) & (boxes[..., boxes.shape[-1] // 2 : -1] > 0).all(-1)


def in_blocks(boxes: Tensor, columns: int) -> Iterator[Tensor]:
    """Split boxes into blocks [rows, 1, 5 or 7], small enough to be broadcast against `columns` others."""
    yield from widest(boxes)[:, None].split(max(_PAIRS // max(columns, 1), 1))


def _along_edge(x: Tensor, y: Tensor, dx: Tensor, dy: Tensor, half_dx: Tensor, half_dy: Tensor) -> Tensor:
    """One edge's term in the intersection's area: the line integral of clamp(x) d clamp(y) along it."""
    low, high = (end.clamp(-half_dy, half_dy) for end in (y.minimum(y + dy), y.maximum(y + dy)))
    one = torch.where(dx != 0, y + (-half_dx - x) / dx * dy, low)
    other = torch.where(dx != 0, y + (half_dx - x) / dx * dy, high)
    first = one.minimum(other).clamp(low, high)
    second = one.maximum(other).clamp(low, high)
    area = torch.zeros_like(low)
    for begin, end in ((low, first), (first, second), (second, high)):
        middle = (x + ((begin + end) / 2 - y) / dy * dx).clamp(-half_dx, half_dx)
        area += torch.where(end > begin, (end - begin) * middle, 0)
    return area * dy.sign()


def shared_areas(a: Tensor, b: Tensor) -> Tensor:
    """The intersection areas of rectangles [..., 5] that broadcast against each other."""
    x, y = (a[..., :2] - b[..., :2]).unbind(-1)
    own_dx, own_dy = (a[..., 2:4] / 2).unbind(-1)
    half_dx, half_dy = (b[..., 2:4] / 2).unbind(-1)
    heading = b[..., 4]
    turn = a[..., 4] - b[..., 4]
    x, y = x * heading.cos() + y * heading.sin(), y * heading.cos() - x * heading.sin()
    cos = turn.cos()
    sin = turn.sin()
    ux = own_dx * cos
    uy = own_dx * sin
    wx = -own_dy * sin
    wy = own_dy * cos
    meet = (x.abs() < half_dx + ux.abs() + wx.abs()) & (y.abs() < half_dy + uy.abs() + wy.abs())
    meet &= (x * cos + y * sin).abs() < own_dx + half_dx * cos.abs() + half_dy * sin.abs()
    meet &= (y * cos - x * sin).abs() < own_dy + half_dx * sin.abs() + half_dy * cos.abs()
    area = torch.zeros_like(x)
    for _ in range(4):
        area += _along_edge(x + ux - wx, y + uy - wy, 2 * wx, 2 * wy, half_dx, half_dy)
        ux, uy, wx, wy = wx, wy, -ux, -uy
    area = area.clamp(min=0).minimum(4 * (own_dx * own_dy).minimum(half_dx * half_dy))
    return torch.where(meet & is_solid(a) & is_solid(b), area, 0)


def forward(p: BoxProblem, a: Tensor, b: Tensor) -> Tensor:
    if p.paired:
        return shared_areas(widest(a), widest(b)).to(stored_dtype(p))
    return torch.cat([shared_areas(block, widest(b)).to(stored_dtype(p)) for block in in_blocks(a, p.columns)])
