"""The output sites of a layer with no grid, by `torch.unique`, whose sort is nearly all of the work.

coords [n, 1 + rank] -> keys [n, taps] in their bounding box -> distinct coords [m, 1 + rank], sorted. The sorted keys
are cached on the result, for the look-ups that follow.
"""

import torch

from oddconv.kernels.gpu.rulebook.boxed import BoxIndex, box_of, index_name, index_of
from oddconv.kernels.gpu.rulebook.sites import NO_SITE
from oddconv.ops.cells import CellsProblem
from oddconv.ops.indices import Indices


def forward(p: CellsProblem, coords: Indices) -> Indices:
    if p.rows == 0:
        return Indices(coords.array.clone())
    with torch.inference_mode(False):  # so that training can use the results too
        bounds = p.out_bounds(index_of(coords).bounds)
        device = coords.array.device
        low, extent, steps = box = box_of(bounds, device)
        constants = torch.tensor([(1, *p.cell), *((0, *offset) for offset in p.displacements().tolist())])
        cell, offsets = constants.to(device, non_blocking=True).split([1, len(constants) - 1])
        moved = (coords.array - low)[:, None] + offsets
        excess = moved % cell
        keys = ((moved - excess) * steps).sum(2)
        if not p.floors:
            keys = keys.masked_fill(excess.any(2), NO_SITE)
        keys = torch.unique(torch.constant_pad_nd(keys.flatten(), (0, 1), NO_SITE))[:-1]
        made = Indices((keys[:, None] // steps % extent + low).to(coords.array.dtype))
    made.known[index_name(made)] = BoxIndex(keys, None, bounds, box, distinct=True)
    return made
