"""Rulebooks by merging: sort the sites' keys once, then walk them once for each line of taps.

coords [n, 1 + rank], and optional targets -> any new output sites [m, 1 + rank], and table [taps, m] of rows or -1.

A layer links a finer grid to a coarser one (the same, if submanifold): fine + padding = coarse * stride +
tap * dilation. Both sets of sites get keys on the padded fine grid, where a tap is a constant difference of
keys and cannot wrap into the next line.
"""

import numpy as np

from oddconv.base.checks import Shape
from oddconv.base.memory import check_fits
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.rulebook.keys import key_variant
from oddconv.kernels.cpu.rulebook.matching import match, passes
from oddconv.kernels.cpu.rulebook.reach import layer_reach
from oddconv.kernels.cpu.rulebook.site_keys import Keys, Numbering, sorted_keys
from oddconv.ops.bounds import row_major_steps
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import MAKE_SITES, RULEBOOK, RulebookProblem, check_sites
from oddconv.ops.table import Rulebook


class _Grid:
    """The numbering of the padded fine grid, wide enough for sources within `size` and outputs within `out_size`."""

    def __init__(self, p: RulebookProblem, size: Shape, out_size: Shape, call: Call[RulebookProblem]) -> None:
        self._call = call
        team = call.team
        w = p.window
        fine, coarse = (size, out_size) if p.reads_finer else (out_size, size)
        # A margin of at least one cell gives most layers on a grid the same keys.
        margins = [max(pad, 1) for pad in w.pad_begin]
        axes = zip(fine, margins, w.pad_begin, coarse, w.stride, w.span, strict=True)
        extents = [margin + max(n + 1, (m - 1) * stride + span - pad) for n, margin, pad, m, stride, span in axes]
        steps = row_major_steps((p.batch, *extents))
        origin = sum(margin * step for margin, step in zip(margins, steps[1:], strict=True))
        self._p = p
        self._team = team
        self._v = key_variant(max(p.batch, 1) * steps[0], w.rank)
        strided = tuple(step * stride for step, stride in zip(steps, (1, *w.stride), strict=True))
        self._fine = Numbering((p.batch, *fine), steps, origin)
        self._coarse = Numbering((p.batch, *coarse), strided, 0)
        differences = w.displacements() @ np.array(steps[1:]) + (0 if p.kind == "submanifold" else origin)
        self._differences = differences if p.reads_finer else -differences
        self._passes = passes(w.displacements())
        self._reach = layer_reach(p, team) if p.kind in MAKE_SITES else None

    def _keys(self, sites: Indices, fine: bool) -> Keys | None:
        """The sites' sorted keys; None if a site is outside the grid, or repeats where that is not allowed."""
        keys = sorted_keys(self._v, sites, self._fine if fine else self._coarse, self._team)
        return None if keys is None or (keys.repeats and not self._p.lenient) else keys

    def build(self, coords: Indices, targets: Indices | None) -> tuple[Indices, Rulebook] | None:
        """The new output sites and the rulebook; None if some site is outside the grid or wrongly repeats."""
        p = self._p
        if (sources := self._keys(coords, fine=p.reads_finer)) is None:
            return None
        new = Indices(coords.array[:0].copy() if self._reach is None else self._reach.sites(self._v, coords.array))
        queries = sources if p.kind == "submanifold" else self._keys(targets or new, fine=not p.reads_finer)
        if queries is None:
            return None
        table = match(self._v, sources.distinct(), queries, self._passes, self._differences, self._call)
        if p.kind == "submanifold" and sources.repeats:
            table[self._differences == 0] = np.arange(table.shape[1])
        return new, p.rulebook(table, distinct=not queries.repeats, distinct_sources=not sources.repeats)


def _widened(p: RulebookProblem, sites: Indices | None, size: Shape) -> Shape:
    """Raise for a bad site. Where the rules only warn, return a size that holds every site."""
    if sites is None:
        return size
    check_sites(sites.array, p.batch, size, p.lenient)
    return tuple(max(n, int(most) + 1) for n, most in zip(size, sites.array[:, 1:].max(0, initial=0), strict=True))


class Merge(Bound[RulebookProblem]):
    name = "merge"

    def __init__(self, spec: object, target: None) -> None:
        """Every size here follows from the sites."""

    def reshape(self, call: Call[RulebookProblem]) -> Run:
        p = call.problem
        declared = _Grid(p, p.size, p.out_size, call)

        def run(operands: Operands) -> tuple[Indices, Rulebook]:
            coords, targets = (call.native(operands.get(name)) for name in ("coords", "targets"))
            check_fits("the rulebook", (p.window.taps, max(len(coords.array), 1)), 4)
            if (built := declared.build(coords, targets)) is None:
                size, out_size = _widened(p, coords, p.size), _widened(p, targets, p.out_size)
                fine, coarse = (size, out_size) if p.reads_finer else (out_size, size)
                axes = zip(fine, coarse, p.window.stride, strict=True)
                p.check_key_range(p.batch, tuple(max(n, m * stride) for n, m, stride in axes))
                wider = _Grid(p, size, size if p.kind == "submanifold" else out_size, call)
                built = wider.build(coords, targets)
            assert built is not None
            return built

        return run


serve(RULEBOOK, Merge)
