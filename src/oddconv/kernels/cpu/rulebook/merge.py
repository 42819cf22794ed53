"""Rulebooks by merging: sort the sites' keys once, then walk them once for each line of taps.

coords [n, 1 + rank], and optional targets -> any new output sites [m, 1 + rank], and table [taps, m] of rows or -1.

A layer links a finer grid to a coarser one (the same, if submanifold): fine + padding = coarse * stride +
tap * dilation. Both sets of sites get keys on the padded fine grid, where a tap is a constant difference of
keys and cannot wrap into the next line.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.memory import memory_limit
from oddconv.base.sizes import choose, equal, most, volume
from oddconv.base.window import Window
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.rulebook.bounding import bounding_box
from oddconv.kernels.cpu.rulebook.first_rows import FirstRows, first_rows, own_centres
from oddconv.kernels.cpu.rulebook.inputs import SitesArgument, SitesInput, bounds_key
from oddconv.kernels.cpu.rulebook.keys import KeyWidth, write_integers
from oddconv.kernels.cpu.rulebook.matching import Matching
from oddconv.kernels.cpu.rulebook.reach import layer_reach
from oddconv.kernels.cpu.rulebook.site_keys import Keys, Numbering, sorted_keys
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.bounds import KEY_LIMIT, gaps, row_major_steps
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import (
    GRID_TOO_LARGE,
    MAKE_SITES,
    RULEBOOK,
    TAKE_TARGETS,
    Kind,
    RulebookProblem,
    centre_tap,
    check_sites,
    padded_size,
    reads_finer,
    warn_past_the_end,
)
from oddconv.ops.table import Rulebook


class Layer(NamedTuple):
    """A layer in a plan. The fields are those of `RulebookProblem`, and the last four may be `Size`s."""

    kind: Kind
    window: Window
    dtype: str
    batch: int  # -1 for any
    size: Shape
    out_size: Shape
    lenient: int


class Recorded(NamedTuple):
    """A rulebook in a plan."""

    table: View
    sites: View | None  # those that a strided or transposed layer makes
    sources: FirstRows
    outputs_repeat: int
    is_past_the_end: int  # whether some site lies beyond its grid


class _Room(NamedTuple):
    """A grid that holds some sites."""

    batch: int
    size: Shape
    is_widened: int  # whether it is larger than declared


def _room(plan: Plan, layer: Layer, sites: SitesInput, size: Shape) -> _Room:
    """Record the check that the sites are inside `size` or, if lenient, at worst past its end."""
    low, high = bounding_box(plan, sites)
    is_past: int = 0
    for greatest, n in zip(high[1:], size, strict=True):
        is_past |= greatest >= n
    fits = ((layer.batch < 0) | (high[0] < layer.batch)) & (equal(is_past, 0) | layer.lenient)
    for least in low:
        fits &= least >= 0
    corner = gaps(len(low))
    message = (
        f"{sites.name} reach from {corner} to {corner}, outside the grid {gaps(len(size))} with batch size {{}}; "
        "drop such points or enlarge the grid"
    )
    plan.require(fits | equal(sites.coords.rows, 0), message, *low, *high, *size, layer.batch)
    return _Room(high[0] + 1, tuple(most(n, greatest + 1) for n, greatest in zip(size, high[1:], strict=True)), is_past)


class _Grid(NamedTuple):
    """The numbering of the padded fine grid, for the sites of either side."""

    width: KeyWidth
    fine: Numbering
    coarse: Numbering


def _grid(plan: Plan, layer: Layer, fine: _Room, coarse: _Room) -> _Grid:
    w = layer.window
    batch = most(fine.batch, coarse.batch)
    margins = [max(pad, 1) for pad in w.pad_begin]
    axes = zip(fine.size, margins, w.pad_begin, coarse.size, w.stride, w.span, strict=True)
    extents = [margin + most(n + 1, (m - 1) * stride + span - pad) for n, margin, pad, m, stride, span in axes]
    cells = volume((batch, *extents))
    is_widened = fine.is_widened | coarse.is_widened
    sides = zip(fine.size, coarse.size, w.stride, strict=True)
    size = tuple(most(n, choose(is_widened, m, 0) * stride) for n, m, stride in sides)
    declared = most(layer.batch, batch)
    fits = most(volume((declared, *padded_size(w, size))), cells) < KEY_LIMIT
    plan.require(fits, GRID_TOO_LARGE.format(gaps(w.rank), "{}"), *size, declared)
    steps = row_major_steps((batch, *extents))
    origin = sum(margin * step for margin, step in zip(margins, steps[1:], strict=True))
    strided = tuple(step * stride for step, stride in zip(steps, (1, *w.stride), strict=True))
    return _Grid(
        width=KeyWidth.of(cells, w.rank),
        fine=Numbering((batch, *fine.size), steps, origin),
        coarse=Numbering((batch, *coarse.size), strided, 0),
    )


def _keys(plan: Plan, layer: Layer, width: KeyWidth, sites: SitesInput, numbering: Numbering) -> Keys:
    keys = sorted_keys(plan, width, sites, numbering)
    message = f"{sites.name} hold a duplicate site; merge duplicates first with coalesce"
    plan.require(equal(keys.repeats, 0) | layer.lenient, message)
    return keys


def record(plan: Plan, layer: Layer, coords: SitesInput, targets: SitesInput | None, memory: int) -> Recorded:
    """Record a rulebook, as the outputs `table` and, if the layer makes any, `sites`.

    The grids must suit the window, as `RulebookProblem.of` checks. No array may take more than `memory` bytes.
    """
    w = layer.window
    is_submanifold = layer.kind == "submanifold"
    order = 1 if reads_finer(layer.kind) else -1
    room = _room(plan, layer, coords, layer.size)
    if targets is not None:
        out_room = _room(plan, layer, targets, layer.out_size)
    else:
        out_room = room if is_submanifold else _Room(room.batch, layer.out_size, 0)
    grid = _grid(plan, layer, *(room, out_room)[::order])
    width = grid.width
    numbering, out_numbering = (grid.fine, grid.coarse)[::order]
    queries = _keys(plan, layer, width, coords, numbering)
    sources = first_rows(plan, width, queries if layer.lenient != 0 else queries._replace(repeats=0))
    sites = None
    if targets is not None:
        queries = _keys(plan, layer, width, targets, out_numbering)
    elif not is_submanifold:
        reach = layer_reach(w, layer.out_size, is_transposed=layer.kind == "transposed")
        reached = reach.search(plan, width, coords.coords, memory)
        sites = plan.output("sites", (reached.found.distinct, 1 + w.rank), layer.dtype)
        queries = reach.decode(plan, width, reached, sites, out_numbering)
    matching = Matching(plan, w.displacements(), queries.length, memory)
    steps = tuple(order * step for step in grid.fine.steps[1:])
    matching.match(width, sources.distinct, queries, steps, origin=0 if is_submanifold else order * grid.fine.origin)
    if is_submanifold:
        with plan.when(sources.every.repeats):
            own_centres(plan, matching.table, centre_tap(layer.kind, w.kernel))
    return Recorded(matching.table, sites, sources, queries.repeats, room.is_widened | out_room.is_widened)


def _explain(p: RulebookProblem, coords: Indices, targets: Indices | None) -> None:
    """Raise the error that names the row, if one of the sites is why a call failed."""
    try:
        check_sites(coords.array, p.batch, p.size, p.lenient)
        if targets is not None:
            check_sites(targets.array, p.batch, p.out_size, p.lenient)
    except ValueError as error:
        raise error from None


class Merge(Bound[RulebookProblem]):
    """One plan for a layer, whose arguments are the sites and the grids."""

    name = "merge"

    def __init__(self, spec: tuple[Kind, Window, str], target: None) -> None:
        kind, window, dtype = spec
        plan = Plan()
        self._layer_names = [f"layer.{number}" for number in range(2 * window.rank + 2)]
        batch, *sizes, lenient = map(plan.argument, self._layer_names)
        layer = Layer(kind, window, dtype, batch, tuple(sizes[: window.rank]), tuple(sizes[window.rank :]), lenient)
        self._coords = SitesArgument(plan, "coords", window.rank)
        self._targets = SitesArgument(plan, "targets", window.rank)
        targets = self._targets.input if kind in TAKE_TARGETS else None
        made = record(plan, layer, self._coords.input, targets, plan.argument("memory"))
        findings = made.sources.every.repeats, made.outputs_repeat, made.is_past_the_end
        write_integers(plan, plan.argument("findings"), findings)
        self._executor = Executor(plan)

    def reshape(self, call: Call[RulebookProblem]) -> Run:
        p = call.problem
        grid = (p.batch, *p.size)
        out_grid = (p.batch, *p.out_size)
        layer = dict(zip(self._layer_names, (*grid, *p.out_size, int(p.lenient)), strict=True))
        out_bounds = np.array([[0] * len(grid), [n - 1 for n in out_grid]], np.int64) if p.kind in MAKE_SITES else None

        def run(operands: Operands) -> tuple[Indices, Rulebook]:
            coords = call.native(operands["coords"])
            targets = call.native(operands.get("targets"))
            arguments = self._coords.values(coords, grid)
            if targets is not None:
                arguments |= self._targets.values(targets, out_grid)
            findings: Array = np.empty(3, np.int64)
            try:
                outputs = self._executor(
                    call.team, call.frame, findings=findings, memory=memory_limit(), **layer, **arguments
                )
            except ValueError:
                _explain(p, coords, targets)
                raise
            self._coords.remember(coords, arguments, outputs, grid)
            if targets is not None:
                self._targets.remember(targets, arguments, outputs, out_grid)
            sources_repeat, outputs_repeat, is_past_the_end = findings.tolist()
            if is_past_the_end:
                warn_past_the_end()
            if out_bounds is None:
                sites = Indices(coords.array[:0].copy())
            else:
                sites = Indices(outputs["sites"], {bounds_key(out_grid): out_bounds})
            return sites, p.rulebook(outputs["table"], not outputs_repeat, distinct_sources=not sources_repeat)

        return run


serve(RULEBOOK, Merge)
