"""Points in boxes in plain PyTorch, a block of boxes at a time.

boxes [n, 7], points [m, 3] -> bool [n, m].
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.overlap.fallback import in_blocks, is_solid, widest
from oddconv.ops.boxes import BoxProblem


def _inside(boxes: Tensor, points: Tensor, margin: float) -> Tensor:
    x, y, z = (points - boxes[..., :3]).unbind(2)
    half_dx, half_dy, half_dz = (boxes[..., 3:6] / 2).unbind(2)
    cos = boxes[..., 6].cos()
    sin = boxes[..., 6].sin()
    within = ((x * cos + y * sin).abs() < half_dx + margin) & ((y * cos - x * sin).abs() < half_dy + margin)
    return within & (z.abs() <= half_dz) & is_solid(boxes)


def forward(p: BoxProblem, boxes: Tensor, points: Tensor) -> Tensor:
    return torch.cat([_inside(block, widest(points), p.margin) for block in in_blocks(boxes, p.columns)])
