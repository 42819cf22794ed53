"""The rulebook of sites with no grid, by binary searches of their sorted keys in Triton.

coords [n, 1 + rank], targets [m, 1 + rank] and offsets [taps, rank] -> table [taps, m], int32: the row of `coords` at
each target plus each offset, or -1. A program owns one tap of a block of targets, taken in sorted order so that a
warp's searches stay together.
"""

import torch
import triton.language as tl

from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, blocks, kernel, split
from oddconv.kernels.gpu.rulebook.boxed import index_of
from oddconv.kernels.gpu.rulebook.kernels import count_smaller
from oddconv.kernels.gpu.rulebook.keys import NO_SITE
from oddconv.ops.neighbours import NeighboursProblem
from oddconv.ops.table import Rulebook, with_structure

_BLOCK = 256


@kernel("targets")
def _search(
    targets: Tile, order: Tile, offsets: Tile, box: Tile, keys: Tile, key_rows: Tile, table: Tile,
    taps: Size, outputs: Size, inputs: Size, halvings: Size, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fill one tap's entries for a block of targets. `offsets` is [taps, COLUMNS], and `box` is `BoxIndex.box`."""
    tap, block = split(tl.program_id(0), taps)
    output = block * BLOCK + tl.arange(0, BLOCK)
    live = output < outputs
    if order is not None:
        output = tl.load(order + output, live, 0).to(tl.int32)
    wanted = tl.zeros((BLOCK,), tl.int64)
    inside = live
    for axis in tl.static_range(COLUMNS):
        position = tl.load(targets + output.to(tl.int64) * COLUMNS + axis, live, 0).to(tl.int64)
        moved = position + tl.load(offsets + tap * COLUMNS + axis) - tl.load(box + axis)
        inside = inside & (moved >= 0) & (moved < tl.load(box + COLUMNS + axis))
        wanted += moved * tl.load(box + 2 * COLUMNS + axis)
    below = count_smaller(tl.where(inside, wanted, NO_SITE), tl.zeros((BLOCK,), tl.int32), keys, inputs, halvings)
    found = inside & (tl.load(keys + below, inside & (below < inputs), -1) == wanted)
    source = below if key_rows is None else tl.load(key_rows + below, found, 0).to(tl.int32)
    tl.store(table + tap.to(tl.int64) * outputs + output, tl.where(found, source, -1), live)


class Forward(Bound[NeighboursProblem]):
    def __init__(self, spec: NeighboursProblem, target: Target) -> None:
        self._taps = spec.taps
        self._mirrored = spec.is_mirrored
        self._offsets = torch.constant_pad_nd(torch.from_numpy(spec.displacements()), (1, 0)).to(target.device)
        self._search = _search.configure(COLUMNS=1 + spec.rank, BLOCK=_BLOCK)

    def _table(self, operands: Operands) -> Rulebook:
        coords = operands["coords"]
        targets = operands.get("targets") or coords
        inputs = len(coords.array)
        outputs = len(targets.array)
        if inputs == 0 or outputs == 0:
            return Rulebook(coords.array.new_full((self._taps, outputs), -1, dtype=torch.int32))
        index = index_of(coords)
        out_index = index_of(targets)
        table = coords.array.new_empty((self._taps, outputs), dtype=torch.int32)
        self._search.enqueue(
            self._taps * blocks(outputs, _BLOCK),
            targets=targets.array.contiguous(),
            order=out_index.rows,
            offsets=self._offsets,
            box=index.box,
            keys=index.keys,
            key_rows=index.rows,
            table=table,
            taps=self._taps,
            outputs=outputs,
            inputs=inputs,
            halvings=inputs.bit_length(),
        )
        return with_structure(table, out_index.distinct, self._mirrored)

    def reshape(self, call: Call[NeighboursProblem]) -> Run:
        def run(operands: Operands) -> Rulebook:
            with torch.inference_mode(False):  # so that training can use the results too
                return self._table(operands)

        return run
