"""Rotated non-maximum suppression in plain PyTorch, a block of rows at a time.

boxes [n, 5], by falling score -> a bit for each pair that overlaps too much -> kept [n], bool, found on the host.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from oddconv.base.checks import Array
from oddconv.kernels.gpu.overlap.fallback import in_blocks, shared_areas, widest
from oddconv.ops.boxes import BoxProblem


def survivors(clashes: Iterable[Array], count: int, device: torch.device) -> Tensor:
    """The greedy pass on the host: a mask [count] of the rectangles that no kept one suppresses.

    `clashes` has a row of bytes for each rectangle, with a bit for each other one, lowest first.
    """
    kept = np.zeros(count, bool)
    dropped = 0
    for row, others in enumerate(clashes):
        if not dropped >> row & 1:
            kept[row] = True
            dropped = dropped | int.from_bytes(others.tobytes(), "little")
    return torch.from_numpy(kept).to(device)


def forward(p: BoxProblem, boxes: Tensor) -> Tensor:
    others = widest(boxes)

    def clashes(block: Tensor) -> Array:
        shared = shared_areas(block, others)
        union = block[..., 2] * block[..., 3] + others[:, 2] * others[:, 3] - shared
        return np.packbits(((shared > 0) & (shared > p.threshold * union)).numpy(force=True), 1, "little")

    return survivors((row for block in in_blocks(boxes, p.rows) for row in clashes(block)), p.rows, boxes.device)
