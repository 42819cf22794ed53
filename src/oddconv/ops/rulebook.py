"""The operator that builds a rulebook: which input row each tap of each output row reads, in one to four axes.

Operands: `coords` [n, 1 + rank], int32 or int64, rows (batch, *position) in any order; and for the last two kinds
`targets`, likewise. Outputs: the new sites, in the same dtype, and the table [taps, outputs], int32, with taps in
row-major order and -1 for a missing neighbour. The kinds that make no sites give none.

| kind          | output sites                      | output o and tap k read the site at         |
|---------------|-----------------------------------|---------------------------------------------|
| `submanifold` | `coords`, in their order          | o + (k - kernel // 2) * dilation            |
| `strided`     | wherever a tap meets one, sorted  | o * stride - padding + k * dilation         |
| `transposed`  | wherever a tap meets one, sorted  | (o + padding - k * dilation) / stride       |
| `inverse`     | `targets`, in their order         | as `transposed`                             |
| `onto`        | `targets`, in their order         | as `strided`                                |
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, integers, per_axis
from oddconv.base.drawing import Draw, Sample
from oddconv.base.window import Window
from oddconv.ops.bounds import KEY_LIMIT
from oddconv.ops.indices import Indices
from oddconv.ops.operator import Operand, Operator, Output, Role
from oddconv.ops.table import Rulebook, with_structure

Kind: TypeAlias = Literal["submanifold", "strided", "transposed", "inverse", "onto"]
MAKE_SITES = ("strided", "transposed")
TAKE_TARGETS = ("inverse", "onto")
NO_CENTRE = -1
GRID_TOO_LARGE = "the grid {} with batch size {} is too large for 64-bit keys; use larger voxels"
INSIDE = "inside"  # with a grid's size, the note that a device leaves on sites if it found none past the end


def reads_finer(kind: Kind) -> bool:
    """Whether an output reads `o * stride + tap`, rather than `(o - tap) / stride`."""
    return kind in ("submanifold", "strided", "onto")


def centre_tap(kind: Kind, kernel: Shape) -> int:
    """The tap through which a row reads itself, even if its site repeats. Only a submanifold layer has one."""
    tap = 0
    for size in kernel:
        tap = tap * size + size // 2
    return tap if kind == "submanifold" else NO_CENTRE


def held_outputs(outputs: tuple[object, object]) -> tuple[Indices, Rulebook]:
    """A rulebook kernel's new sites and table as `Indices` and a `Rulebook`, whether or not they came as such."""
    sites, table = outputs
    sites = sites if isinstance(sites, Indices) else Indices(sites)
    return sites, table if isinstance(table, Rulebook) else Rulebook(table)


def padded_size(w: Window, size: Shape) -> Shape:
    """A grid's size with a margin that holds whatever the window reaches."""
    return tuple(map(sum, zip(size, w.pad_begin, w.pad_end, w.span, w.span, w.stride, strict=True)))


def check_row_count(rows: int) -> int:
    if rows >= 2**31:
        raise ValueError(f"a rulebook holds fewer than 2**31 sites, got {rows}; split the batch")
    return rows


@dataclass(frozen=True)
class RulebookProblem:
    """The validated geometry of one rulebook.

    `size` is the grid of `coords`, and `out_size` that of the result.

    `lenient` selects the rules for spconv's clients. Duplicate sites are accepted: a row is its own centre tap, and
    elsewhere the table names a site's first row, to which layers add the others. A position past the end only warns.
    """

    kind: Kind
    rows: int
    batch: int
    size: Shape
    out_size: Shape
    window: Window
    dtype: str
    lenient: bool = False
    target_rows: int = 0

    @classmethod
    def of(
        cls,
        kind: Kind,
        coords: Shape,
        batch: int,
        size: Ints,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        output_padding: Ints = 0,
        targets: Shape | None = None,
        target_size: Shape | None = None,
        dtype: str,
        lenient: bool = False,
    ) -> "RulebookProblem":
        """Validate the geometry. The inverse kind takes its partner's window; `target_size` is the targets' grid."""
        if kind not in get_args(Kind):
            raise ValueError(f"kind must be one of {get_args(Kind)}, got {kind!r}")
        size = integers("the spatial shape", size)
        rank = len(size)
        if not 1 <= rank <= 4 or min(size) < 1 or batch < 0:
            raise ValueError(f"the grid needs 1 to 4 positive spatial sizes, got {size} with batch size {batch}")
        if len(coords) != 2 or coords[1] != rank + 1:
            raise ValueError(f"indices need {rank + 1} numbers per site (batch, then position), got {coords}")
        if (targets is not None) != (kind in TAKE_TARGETS) or (targets or coords)[1:] != coords[1:]:
            raise ValueError(f"only inverse layers take targets, with {rank + 1} columns; got {targets} for {kind!r}")
        if dtype not in ("int32", "int64"):
            raise TypeError(f"indices must be int32 or int64, got {dtype}")
        window = Window.of(rank, kernel_size, stride, padding, dilation)
        extra = per_axis("output_padding", output_padding, rank, 0)
        if any(extra) and kind != "transposed":
            raise ValueError(f"output_padding {output_padding} applies to transposed layers only")
        if kind == "submanifold":
            window = window.centred()
            out_size = size
        elif kind == "strided":
            out_size = window.output_size(size)
        elif kind == "transposed":
            out_size = window.transposed_size(size, extra)
        elif not target_size or (kind == "inverse" and window.output_size(target_size) != size):
            raise ValueError(f"an inverse layer cannot restore the grid {target_size} from the grid {size}")
        else:
            out_size = tuple(target_size)
        if out_size != size and max(out_size) > np.iinfo(dtype).max:
            raise ValueError(f"the output grid {out_size} does not fit {dtype} indices")
        problem = cls(kind, coords[0], batch, size, out_size, window, dtype, lenient, targets[0] if targets else 0)
        problem.check_key_range(batch, size if problem.reads_finer else out_size)
        return problem

    @property
    def reads_finer(self) -> bool:
        return reads_finer(self.kind)

    @property
    def spec(self) -> tuple[Kind, Window, str]:
        return self.kind, self.window, self.dtype

    def rulebook(self, table: Any, distinct: bool, distinct_sources: bool) -> Rulebook:
        made = with_structure(table, distinct, mirrored=self.kind == "submanifold" and self.window.taps % 2 == 1)
        if distinct_sources:
            made.known["distinct sources"] = True
        return made

    @property
    def work(self) -> int:
        """Roughly the cost of the look-ups, in multiply-adds."""
        return self.rows * self.window.taps * 64

    def check_key_range(self, batch: int, size: Shape) -> None:
        """Refuse a grid whose cells, with a window's margin around them, cannot be numbered in 64 bits."""
        if max(batch, 1) * math.prod(padded_size(self.window, size)) >= KEY_LIMIT:
            raise ValueError(GRID_TOO_LARGE.format(size, batch))


def check_sites(coords: Array, batch: int, size: Shape, lenient: bool = False) -> None:
    """Raise a ValueError that names the first row outside the grid or, failing that, the first duplicate.

    If `lenient`, duplicates pass and a position past the grid's end only warns.
    """
    past = coords >= np.array((batch, *size))
    bad = (coords < 0).any(1) | (past[:, 0] if lenient else past.any(1))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"indices: row {row} is {tuple(coords[row].tolist())}, outside the grid {size} with batch size "
            f"{batch}; drop such points or enlarge the grid"
        )
    if lenient:
        if past.any():
            warn_past_the_end()
        return
    _, first, site = np.unique(coords, return_index=True, return_inverse=True, axis=0)
    repeats = first[site.ravel()] != np.arange(len(coords))
    if repeats.any():
        row = int(repeats.argmax())
        raise ValueError(
            f"indices: row {row} is a duplicate of row {first[site.ravel()[row]]}, site "
            f"{tuple(coords[row].tolist())}; merge duplicates first with coalesce"
        )


def warn_past_the_end() -> None:
    """Warn of indices beyond the spatial shape.

    One text from one line, so that Python's default filter shows it once.
    """
    warnings.warn(
        "some indices lie past the end of spatial_shape. As in spconv, they reach only the outputs of a strided layer "
        "that are on its grid, and dense() refuses them; pass the largest index plus one as the shape",
        stacklevel=1,
    )


def _linked(p: RulebookProblem, site: Array, tap: Array, upwards: bool) -> tuple[int, ...] | None:
    """Where a tap links a site: `site * stride + tap` on the finer grid, or the reverse if that divides."""
    stride = np.array(p.window.stride)
    position, rest = (site[1:] * stride + tap, stride * 0) if upwards else np.divmod(site[1:] - tap, stride)
    return None if rest.any() else (int(site[0]), *position.tolist())


def build(p: RulebookProblem, coords: Array, targets: Array | None = None) -> tuple[Array, Array]:
    """Look every tap of every output up in a dictionary of the sites."""
    check_sites(coords, p.batch, p.size, p.lenient)
    taps = p.window.displacements()
    upwards = p.reads_finer
    if p.kind == "submanifold":
        sites = coords
    elif targets is not None:
        check_sites(targets, p.batch, p.out_size, p.lenient)
        sites = targets
    else:
        reached = {_linked(p, site, tap, not upwards) for site in coords for tap in taps}
        inside = [s for s in reached if s and all(0 <= i < n for i, n in zip(s[1:], p.out_size, strict=True))]
        sites = np.array(sorted(inside), coords.dtype).reshape(-1, coords.shape[1])
    row_of: dict[tuple[int, ...] | None, int] = {}
    for row, site in enumerate(coords.tolist()):
        row_of.setdefault(tuple(site), row)
    table = np.empty((len(taps), len(sites)), np.int32)
    for k, tap in enumerate(taps):
        if p.kind == "submanifold" and not tap.any():
            table[k] = np.arange(len(sites))
        else:
            table[k] = [row_of.get(_linked(p, site, tap, upwards), -1) for site in sites]
    return sites if p.kind in MAKE_SITES else coords[:0].copy(), table


def _sites(draw: Draw, grid: Shape, count: int, dtype: str, repeats: bool = False) -> Array:
    chosen = draw.rng.choice(math.prod(grid), min(count, math.prod(grid)), replace=repeats)
    return draw.arranged(np.stack(np.unravel_index(draw.pick(chosen, np.sort(chosen)), grid), 1).astype(dtype))


def _case(draw: Draw, kind: Kind, grid: Shape, window: dict[str, Any], dtype: str, counts: Shape) -> Sample:
    """`grid` is the finer side's."""
    batch, *fine = grid
    lenient = draw.pick(False, True)
    coarse = Window.of(len(fine), **window).output_size(tuple(fine))
    size, target_size = (coarse, fine) if kind == "inverse" else (fine, coarse if kind == "onto" else ())
    coords = _sites(draw, (batch, *size), draw.pick(*counts), dtype, lenient)
    targets = _sites(draw, (batch, *target_size), draw.pick(*counts), dtype, lenient) if target_size else None
    attributes = {"kind": kind, "batch": batch, "size": tuple(size), "target_size": tuple(target_size), **window}
    attributes["kernel_size"] = attributes.pop("kernel")
    attributes["lenient"] = lenient
    if kind == "transposed":
        attributes["output_padding"] = tuple(int(draw.rng.integers(stride)) for stride in window["stride"])
    return Sample({"coords": coords, "targets": targets}, attributes)


def _sample(draw: Draw) -> Sample:
    rank = draw.pick(1, 2, 3, 4)
    window = {
        "kernel": draw.ints(1, 3, rank),
        "stride": draw.ints(1, 3, rank),
        "padding": draw.ints(0, 2, 2 * rank),
        "dilation": draw.ints(1, 2, rank),
    }
    grid = (draw.pick(1, 2, 3), *draw.ints(5, 7, rank))
    return _case(draw, draw.pick(*get_args(Kind)), grid, window, draw.pick("int32", "int64"), (0, 1, 9, 30, 30))


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    for kind in get_args(Kind):
        yield _case(draw, kind, (1, 5, 6, 7), {"kernel": 3, "stride": (2, 2, 2), "padding": 1}, "int32", (60,))


def _sites_shape(p: RulebookProblem) -> tuple[int | None, int]:
    return None if p.kind in MAKE_SITES else 0, p.window.rank + 1


def _table_shape(p: RulebookProblem) -> tuple[int, int | None]:
    return p.window.taps, None if p.kind in MAKE_SITES else p.rows if p.kind == "submanifold" else p.target_rows


def _outline(kind: Kind, coords: Shape, targets: Shape | None, kernel_size: Ints, **rest: Any) -> RulebookProblem:
    """The problem of a traced call, which is enough to give the outputs' shapes.

    A traced model's grid is not known yet, and the outputs' shapes do not depend on it.
    """
    window = Window.of(coords[1] - 1, kernel_size)
    return RulebookProblem(kind, coords[0], 0, (), (), window, rest["dtype"], target_rows=targets[0] if targets else 0)


RULEBOOK = Operator(
    name="rulebook_coo",
    layout="coo",
    kernels="rulebook",
    reads_device=True,
    operands=(
        Operand("coords", Role.INDEX, rows="rows", holder=Indices),
        Operand("targets", Role.INDEX, optional=True, rows="target_rows", holder=Indices),
    ),
    attributes={
        "kind": "str",
        "batch": "SymInt",
        "size": "SymInt[]",
        "target_size": "SymInt[]",
        "kernel_size": "int[]",
        "stride": "int[]",
        "padding": "int[]",
        "dilation": "int[]",
        "output_padding": "int[]",
    },
    outputs=(Output("sites", _sites_shape), Output("table", _table_shape, "int32")),
    describe=RulebookProblem.of,
    outline=_outline,
    reference=build,
    sample=_sample,
    usual=_usual,
)
