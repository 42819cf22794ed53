"""Rotated non-maximum suppression in Triton.

boxes [n, 5], by falling score -> words [n, n / 32], int32, with a bit for each later box that overlaps too much -> kept
[n], bool, found on the host. A program owns a few rows of one word.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, blocks, kernel, split
from oddconv.kernels.gpu.nms.fallback import survivors
from oddconv.kernels.gpu.overlap.kernels import rectangles, shared_areas
from oddconv.kernels.gpu.tensors import allocator, reader
from oddconv.ops.boxes import BoxProblem

_ROWS = 4
_WORD = 32


@kernel("boxes")
def _clashes(
    boxes: Tile, words: Tile, count: Size, threshold_bits: Long, ROWS: tl.constexpr, WORD: tl.constexpr
) -> None:
    """Set a bit for each later box whose IoU is over the threshold.

    The threshold is passed as the bits of a float64, since Triton would round a float argument to float32.
    """
    word, block = split(tl.program_id(0), (count + WORD - 1) // WORD)
    first_rows = block * ROWS + tl.arange(0, ROWS)
    lane = tl.arange(0, WORD)[None, :]
    row, column = tl.broadcast(first_rows[:, None], word * WORD + lane)
    later = (row < column) & (column < count)
    a = rectangles(boxes, row, later)
    b = rectangles(boxes, column, later)
    shared = shared_areas(a, b)
    threshold = threshold_bits.to(tl.int64).to(tl.float64, bitcast=True)
    clash = (shared > 0) & (shared > threshold * (4 * (a[2] * a[3] + b[2] * b[3]) - shared))
    at = first_rows.to(tl.int64) * ((count + WORD - 1) // WORD) + word
    tl.store(words + at, tl.sum(clash.to(tl.int32) << lane, 1), first_rows < count)


class Forward(Bound[BoxProblem]):
    def __init__(self, spec: str, target: Target) -> None:
        self._kernel = _clashes.configure(ROWS=_ROWS, WORD=_WORD)

    def reshape(self, call: Call[BoxProblem]) -> Run:
        count = call.problem.rows
        boxes = reader(call, "boxes")
        bits = np.float64(call.problem.threshold).view(np.int64)
        empty = allocator(call, (count, blocks(count, _WORD)), torch.int32)
        programs = blocks(count, _ROWS) * blocks(count, _WORD)

        def run(operands: Operands) -> Tensor:
            words = empty()
            self._kernel.enqueue(programs, boxes=boxes(operands), words=words, count=count, threshold_bits=int(bits))
            return survivors(words.numpy(force=True), count, words.device)

        return run
