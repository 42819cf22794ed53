"""The pairs of sites of a convolution whose large kernel equals its stride."""

from oddconv.ops.bounds import row_major_steps
from oddconv.ops.indices import Indices
from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.keys import Name
from oddconv.torch.minkowski.regions import FEW_TAPS, KernelGenerator
from oddconv.torch.minkowski.store import Store, scaled
from oddconv.torch.sparse_core.tilings import Patches


def patches_of(store: Store, name: Name, out: Name, window: KernelGenerator, transposed: bool) -> Patches | None:
    """The pairs from the set `name` to the set `out`. None if windows may overlap, or if a table is small."""
    fine, coarse = (out, name) if transposed else (name, out)
    if lookups.is_recorded() or window.kernel_size != window.kernel_stride or max(window.kernel_dilation) > 1:
        return None
    if not (store.has_cells(fine) and store.has_cells(coarse)):
        return None
    box, *others = window.boxes(fine[0])
    if others or coarse[0] != scaled(fine[0], box.taps):
        return None
    if window.kernel_volume * store.size(out) <= FEW_TAPS * max(store.size(name), store.size(out)):
        return None
    coords = store[fine].sites.array
    moved = coords.long() - coords.new_tensor((0, *box.first))
    corners = lookups.floored("coordinates", moved, coarse[0])
    places = (moved - corners)[:, 1:] // coords.new_tensor(box.step)
    taps = (places * places.new_tensor(row_major_steps(box.taps[::-1])[::-1])).sum(1)
    cells = lookups.rows_of(store[coarse].sites, Indices(corners))
    rows = lookups.true_rows(cells >= 0)
    rows = rows[taps[rows].argsort(stable=True)]
    inputs, outputs = (cells[rows], rows) if transposed else (rows, cells[rows])
    return Patches(inputs, outputs, taps[rows], store.size(out))
