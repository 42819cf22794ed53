"""The rulebook of sites with no grid, by `torch.searchsorted` in their sorted keys, all taps at once.

coords [n, 1 + rank], targets [m, 1 + rank] and offsets [taps, rank] -> table [taps, m], int32: the row of `coords` at
each target plus each offset, or -1.
"""

import torch

from oddconv.kernels.gpu.rulebook.boxed import index_of
from oddconv.ops.indices import Indices
from oddconv.ops.neighbours import NeighboursProblem
from oddconv.ops.table import Rulebook, with_structure


def forward(p: NeighboursProblem, coords: Indices, targets: Indices | None = None) -> Rulebook:
    outputs = targets or coords
    with torch.inference_mode(False):  # so that training can use the results too
        if p.rows == 0 or p.out_rows == 0:
            return Rulebook(coords.array.new_full((p.taps, p.out_rows), -1, dtype=torch.int32))
        index = index_of(coords)
        low, extent, steps = index.box
        offsets = torch.constant_pad_nd(torch.from_numpy(p.displacements()), (1, 0)).to(low.device, non_blocking=True)
        wanted = low.new_zeros(())
        inside = low.new_ones((), dtype=torch.bool)
        for axis, positions in enumerate((outputs.array - low).unbind(1)):
            moved = positions + offsets[:, axis, None]
            wanted = wanted + moved * steps[axis]
            inside = inside & (moved >= 0) & (moved < extent[axis])
        place = torch.searchsorted(index.keys, wanted).clamp_(max=p.rows - 1)
        found = inside & (index.keys[place] == wanted)
        table = torch.where(found, place if index.rows is None else index.rows[place], -1).int()
        return with_structure(table, index_of(outputs).distinct, p.is_mirrored)
