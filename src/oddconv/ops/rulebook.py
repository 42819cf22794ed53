"""Rulebooks: which input row each tap of each output row reads, in one to four spatial axes.

Operands: `coords` [n, 1 + rank], int32 or int64, rows (batch, *position) in any order. The inverse kind
also takes `targets`, the coordinates that its partner received.

| kind          | output sites                      | output o and tap k read the site at         |
|---------------|-----------------------------------|---------------------------------------------|
| `submanifold` | `coords`, in their order          | o + (k - kernel // 2) * dilation            |
| `strided`     | wherever a tap meets one, sorted  | o * stride - padding + k * dilation         |
| `transposed`  | wherever a tap meets one, sorted  | (o + padding - k * dilation) / stride       |
| `inverse`     | `targets`, in their order         | the same                                    |
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np

from oddconv.ops.checks import Array, Ints, Shape, integers, per_axis
from oddconv.ops.window import Window

Kind: TypeAlias = Literal["submanifold", "strided", "transposed", "inverse"]


class Rulebook(NamedTuple):
    """Arrays on a CPU, tensors on a GPU."""

    coords: Any  # [m, 1 + rank], in the input's dtype: the output sites
    table: Any  # [taps, m], int32, taps in row-major order: an input row, or -1


@dataclass(frozen=True)
class RulebookProblem:
    """`size` is the grid of `coords`, and `out_size` that of the result.

    `lenient` selects the rules for spconv's clients. Duplicate sites are accepted: a row is its own centre
    tap, and elsewhere the first duplicate stands for its site. A position past the far end only warns.
    """

    kind: Kind
    rows: int
    batch: int
    size: Shape
    out_size: Shape
    window: Window
    dtype: str
    lenient: bool = False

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
        target_size: Shape | None = None,
        dtype: str,
        lenient: bool = False,
    ) -> Self:
        """Validate the geometry. The inverse kind takes its partner's window, and its grid as `target_size`."""
        if kind not in get_args(Kind):
            raise ValueError(f"kind must be one of {get_args(Kind)}, got {kind!r}")
        size = integers("the spatial shape", size)
        rank = len(size)
        if not 1 <= rank <= 4 or min(size) < 1 or batch < 0:
            raise ValueError(f"the grid needs 1 to 4 positive spatial sizes, got {size} with batch size {batch}")
        if len(coords) != 2 or coords[1] != rank + 1:
            raise ValueError(f"indices need {rank + 1} numbers per site (batch, then position), got {coords}")
        if dtype not in ("int32", "int64"):
            raise TypeError(f"indices must be int32 or int64, got {dtype}")
        window = Window.of(rank, kernel_size, stride, padding, dilation)
        extra = per_axis("output_padding", output_padding, rank, 0)
        if any(extra) and kind != "transposed":
            raise ValueError(f"output_padding {output_padding} applies to transposed layers only")
        if kind == "submanifold":
            window, out_size = window.centred(), size
        elif kind == "strided":
            out_size = window.output_size(size)
        elif kind == "transposed":
            out_size = window.transposed_size(size, extra)
        elif target_size is None or window.output_size(target_size) != size:
            raise ValueError(f"an inverse layer cannot restore the grid {target_size} from the grid {size}")
        else:
            out_size = tuple(target_size)
        if out_size != size and max(out_size) > np.iinfo(dtype).max:
            raise ValueError(f"the output grid {out_size} does not fit {dtype} indices")
        problem = cls(kind, coords[0], batch, size, out_size, window, dtype, lenient)
        problem.check_key_range(batch, size if kind in ("submanifold", "strided") else out_size)
        return problem

    @property
    def work(self) -> int:
        """Roughly the cost of the look-ups, in multiply-adds."""
        return self.rows * self.window.taps * 64

    def check_key_range(self, batch: int, size: Shape) -> None:
        """Refuse a grid whose cells, with a window's margin around them, cannot be numbered in 64 bits."""
        w = self.window
        margins = map(sum, zip(w.pad_begin, w.pad_end, w.span, w.span, w.stride, strict=True))
        if max(batch, 1) * math.prod(n + margin for n, margin in zip(size, margins, strict=True)) >= 2**62:
            raise ValueError(f"the grid {size} with batch size {batch} is too large for 64-bit keys; use larger voxels")


def check_sites(coords: Array, batch: int, size: Shape, lenient: bool = False) -> None:
    """Name the first row outside the grid or, failing that, the first that repeats a site."""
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
    """One text from one line, so that Python's default filter shows it once."""
    warnings.warn(
        "some indices lie past the end of spatial_shape. They are kept, but strided layers and dense() "
        "follow the declared shape; pass the largest index plus one as the shape",
        stacklevel=1,
    )


def _linked(p: RulebookProblem, site: Array, tap: Array, upwards: bool) -> tuple[int, ...] | None:
    """Where a tap links a site: `site * stride + tap` on the finer grid, or the reverse if that divides."""
    stride = np.array(p.window.stride)
    position, rest = (site[1:] * stride + tap, stride * 0) if upwards else np.divmod(site[1:] - tap, stride)
    return None if rest.any() else (int(site[0]), *position.tolist())


def build(p: RulebookProblem, coords: Array, targets: Array | None = None) -> Rulebook:
    """Look every tap of every output up in a dictionary of the sites."""
    check_sites(coords, p.batch, p.size, p.lenient)
    taps, reads_finer = p.window.displacements(), p.kind in ("submanifold", "strided")
    if p.kind == "submanifold":
        sites = coords
    elif targets is not None:
        check_sites(targets, p.batch, p.out_size, p.lenient)
        sites = targets
    else:
        reached = {_linked(p, site, tap, not reads_finer) for site in coords for tap in taps}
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
            table[k] = [row_of.get(_linked(p, site, tap, reads_finer), -1) for site in sites]
    return Rulebook(sites, table)
