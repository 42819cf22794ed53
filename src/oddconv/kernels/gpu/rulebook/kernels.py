"""A rulebook's table, by searching the inputs' sorted keys.

coords [n, 1 + rank] -> sorted keys [n], int64; with the output sites [m, 1 + rank] -> table [taps, m], int32, of input
rows or -1.

The taps along the last axis are a *line*, whose cells are close together among the keys. So a line takes one binary
search, and a short step from each tap to the next. Outputs go in sorted order, so that a warp's searches stay together.
"""

import torch
import triton.language as tl
from torch import Tensor

from oddconv.base.window import Window
from oddconv.dispatch.binding import Bound, Call, Run
from oddconv.kernels.gpu.common.phases import axes_of
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, blocks, device_function, kernel, split
from oddconv.kernels.gpu.positional import Positional
from oddconv.kernels.gpu.rulebook import sites
from oddconv.kernels.gpu.rulebook.keys import BLOCK, NO_SITE, Surveyor, extent_of, linked_cell, linked_key
from oddconv.kernels.gpu.rulebook.outputs import Outputs
from oddconv.ops.rulebook import Kind, RulebookProblem, centre_tap, reads_finer


@device_function
def count_smaller(wanted: Tile, below: Tile, keys: Tile, inputs: Tile, halvings: Tile) -> Tile:
    """Binary search: how many of the sorted `keys` are smaller than each of `wanted`.

    The answer must be known to lie in [below, below + 2**halvings).
    """
    real = wanted != NO_SITE
    for halving in range(halvings):
        jump = 1 << (halvings - 1 - halving)
        smaller = tl.load(keys + below + (jump - 1), real & (jump <= inputs - below), NO_SITE) < wanted
        below += tl.where(smaller, jump, 0)
    return below


@kernel("coords")
def _search(
    coords: Tile, order: Tile, keys: Tile, key_rows: Tile, table: Tile,
    outputs: Size, inputs: Size, has_order: Size, has_rows: Size, halvings: Size, step_halvings: Size, centre: Size,
    e0: Long, e1: Long, e2: Long, e3: Long,
    AXES: tl.constexpr, LINES: tl.constexpr, UPWARDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fill the table's entries for one line of taps and one block of outputs.

    `order` and `key_rows` are read only if `has_order` and `has_rows`, so that one compiled variant serves all sites.
    """
    LAST: tl.constexpr = len(AXES) - 1
    LENGTH: tl.constexpr = AXES[LAST].kernel
    extent = (e0, e1, e2, e3)
    line, block = split(tl.program_id(0), LINES)
    output = block * BLOCK + tl.arange(0, BLOCK)
    live = output < outputs
    output = tl.where(has_order != 0, tl.load(order + output, live & (has_order != 0), 0).to(tl.int32), output)
    site = coords + output.to(tl.int64) * (LAST + 2)
    start = linked_key(site, live, line, extent, AXES, LAST, UPWARDS, False)
    on_grid = start != NO_SITE
    start = tl.where(on_grid, start, 0) * extent[LAST]
    position = tl.load(site + 1 + LAST, live, 0).to(tl.int64)

    lowest = tl.full((BLOCK,), NO_SITE, tl.int64)
    for tap in range(LENGTH):
        cell, inside = linked_cell(position, tap, extent[LAST], AXES[LAST], UPWARDS)
        lowest = tl.where(on_grid & inside, tl.minimum(lowest, start + cell), lowest)

    below = tl.zeros((BLOCK,), tl.int32)
    for step in range(LENGTH):  # in the order of the cells
        along = step if UPWARDS else LENGTH - 1 - step
        cell, inside = linked_cell(position, along, extent[LAST], AXES[LAST], UPWARDS)
        real = on_grid & inside
        wanted = tl.where(real, start + cell, lowest)
        below = count_smaller(wanted, below, keys, inputs, tl.where(step == 0, halvings, step_halvings))
        found = real & (tl.load(keys + below, real & (below < inputs), -1) == wanted)
        source = tl.where(has_rows != 0, tl.load(key_rows + below, found & (has_rows != 0), 0).to(tl.int32), below)
        row = line * LENGTH + along
        source = tl.where(row == centre, output, tl.where(found, source, -1))
        tl.store(table + row.to(tl.int64) * outputs + output, source, live)


class Forward(Bound[RulebookProblem]):
    def __init__(self, spec: tuple[Kind, Window, str], target: Target) -> None:
        kind, window, _ = spec
        upwards = reads_finer(kind)
        self._taps = window.taps
        self._lines = window.taps // window.kernel[-1]
        self._step_halvings = window.dilation[-1].bit_length()  # so many cells at most lie from one tap to the next
        search = _search.configure(
            centre=centre_tap(kind, window.kernel),
            AXES=axes_of(window),
            LINES=self._lines,
            UPWARDS=upwards,
            BLOCK=BLOCK,
        )
        self._search = Positional(search, steady=("order", "keys", "key_rows", "table"))
        self._steps = sites.Steps(Surveyor(window.rank), Outputs(window, not upwards), self._look_up)

    def reshape(self, call: Call[RulebookProblem]) -> Run:
        p = call.problem
        steps = self._steps
        return lambda operands: sites.build(p, operands["coords"], operands.get("targets"), steps)

    def _look_up(self, p: RulebookProblem, index: sites.Index, outputs: Tensor, order: Tensor | None) -> Tensor:
        keys = index.keys
        rows = index.rows
        count = outputs.shape[0]
        inputs = keys.shape[0]
        extent = extent_of(index.extent)
        halvings = inputs.bit_length()
        table = outputs.new_empty(self._taps, count, dtype=torch.int32)
        step_halvings = min(self._step_halvings, halvings) if index.distinct else halvings
        self._search(
            self._lines * blocks(count, BLOCK),
            (outputs.contiguous(), keys if order is None else order, keys, keys if rows is None else rows, table),
            (count, inputs, int(order is not None), int(rows is not None), halvings, step_halvings, *extent),
        )
        return table
