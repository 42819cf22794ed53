"""Points in boxes in Triton. A program owns a run of points for one box.

boxes [n, 7], points [m, 3], both contiguous -> bool [n, m]. The arithmetic is in float64.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, blocks, kernel, split
from oddconv.kernels.gpu.tensors import allocator, reader
from oddconv.ops.boxes import BoxProblem

_BLOCK = 1024


@kernel("boxes", "points")
def _inside(boxes: Tile, points: Tile, out: Tile, count: Size, margin: Tile, BLOCK: tl.constexpr) -> None:
    block, row = split(tl.program_id(0), (count + BLOCK - 1) // BLOCK)
    box = boxes + 7 * row
    point = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(points + 3 * point, point < count, 0.0).to(tl.float64) - tl.load(box).to(tl.float64)
    y = tl.load(points + 3 * point + 1, point < count, 0.0).to(tl.float64) - tl.load(box + 1).to(tl.float64)
    z = tl.load(points + 3 * point + 2, point < count, 0.0).to(tl.float64) - tl.load(box + 2).to(tl.float64)
    dx = tl.load(box + 3).to(tl.float64)
    dy = tl.load(box + 4).to(tl.float64)
    dz = tl.load(box + 5).to(tl.float64)
    cos = tl.cos(tl.load(box + 6).to(tl.float64))
    sin = tl.sin(tl.load(box + 6).to(tl.float64))
    half_dz = tl.where((dx > 0) & (dy > 0) & (dz > 0) & ((dx + dy + dz) * 0 == 0), dz / 2, -1.0)  # -1 if it is empty
    within = (tl.abs(x * cos + y * sin) < dx / 2 + margin) & (tl.abs(y * cos - x * sin) < dy / 2 + margin)
    tl.store(out + row.to(tl.int64) * count + point, within & (tl.abs(z) <= half_dz), point < count)


class Forward(Bound[BoxProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        """One kernel serves every size."""

    def reshape(self, call: Call[BoxProblem]) -> Run:
        p = call.problem
        boxes = reader(call, "boxes")
        points = reader(call, "points")
        inside = _inside.configure(margin=float(p.margin), BLOCK=_BLOCK)
        empty = allocator(call, p.out_shape, torch.bool)

        def run(operands: Operands) -> Tensor:
            out = empty()
            programs = p.rows * blocks(p.columns, _BLOCK)
            inside.enqueue(programs, boxes=boxes(operands), points=points(operands), out=out, count=p.columns)
            return out

        return run
