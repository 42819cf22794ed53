"""Small calls of the same spec as a real one, which need the same compiled code.

Their operands have the real ones' dtypes, memory order and alignment, with few pixels or rows. Their values are drawn,
since real ones may hide a fault: offsets and gradients often start at zero. No global generator is used.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oddconv.base.checks import Array, Shape
from oddconv.dispatch.binding import Operands
from oddconv.kernels.gpu.device import ALIGNMENT
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.attention import AttentionProblem
from oddconv.ops.boxes import BoxProblem
from oddconv.ops.deform import DeformProblem
from oddconv.ops.indices import Indices
from oddconv.ops.neighbours import NeighboursProblem
from oddconv.ops.operator import Problem
from oddconv.ops.points import FarthestProblem, GatherProblem, SearchProblem
from oddconv.ops.rulebook import RulebookProblem
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.sparse_pool import SparsePoolProblem
from oddconv.ops.table import Rulebook
from oddconv.ops.transposed import TransposedProblem

# Each is more than a tile of the kernels that meet it, and no multiple of one.
_PIXELS = (9, 10)
_ROWS = 150
_CHUNK_OF_ROWS = 4200  # for a call that has as many, since tables are sorted and listed in chunks
_SITES = 600
_BOXES = 37
_POINTS = 1100
_QUERIES = 11
_CLOUDS = (140, 0, 45)  # the points of each sample
_LARGE_CLOUDS = (4200, 0, 45)
_NEIGHBOURS = 35


class SmallCall(NamedTuple):
    problem: Problem
    operands: Operands


@functools.singledispatch
def small_calls(problem: object, real: Operands) -> list[SmallCall]:
    """Samples for a problem and its real operands, none of which is None. Other kinds of problem have none."""
    return []


@small_calls.register(DeformProblem)
@small_calls.register(AggregateProblem)
def _sampled_image(problem: DeformProblem | AggregateProblem, real: Operands) -> list[SmallCall]:
    window = problem.window
    axes = zip(_PIXELS, window.stride, window.span, window.pad_begin, window.pad_end, strict=True)
    size = tuple((pixels - 1) * stride + max(span - begin - end, 1) for pixels, stride, span, begin, end in axes)
    return _image(replace(problem, batch=2, size=size), real)


@small_calls.register
def _transposed_image(problem: TransposedProblem, real: Operands) -> list[SmallCall]:
    window = problem.window
    axes = zip(_PIXELS, window.stride, window.pad_begin, window.pad_end, strict=True)
    size = tuple(pixels + (begin + end) // stride for pixels, stride, begin, end in axes)
    return _image(replace(problem, batch=2, size=size), real)


def _image(small: DeformProblem | AggregateProblem | TransposedProblem, real: Operands) -> list[SmallCall]:
    shapes = {"x": (small.batch, small.channels, *small.size)}
    for name in real.keys() & {"offset", "mask", "residual", "grad"}:
        shapes[name] = (small.batch, *real[name].shape[1:-2], *small.out_size)
    return [SmallCall(small, _drawn_floats(real, shapes))]


@small_calls.register
def _attention(problem: AttentionProblem, real: Operands) -> list[SmallCall]:
    sizes = np.array([(3 + level % 3, 5 - level % 2) for level in range(problem.levels)])
    small = replace(problem, batch=2, pixels=int(sizes.prod(1).sum()), queries=_QUERIES)
    shapes = {name: (small.batch, small.queries, *x.shape[2:]) for name, x in real.items()}
    shapes["value"] = (small.batch, small.pixels, small.heads, small.channels)
    locations = (2 * _generator().integers(-4, 36, shapes["locations"]) + 1) / 64
    operands = _drawn_floats(real, shapes)
    operands["locations"] = _placed(locations, real["locations"])
    operands["shapes"] = _placed(sizes, real["shapes"])
    return [SmallCall(small, operands)]


@small_calls.register
def _boxes(problem: BoxProblem, real: Operands) -> list[SmallCall]:
    generator = _generator()
    columns = _POINTS if "points" in real else _BOXES
    operands = {}
    for name, x in real.items():
        numbers = generator.uniform(-3, 3, (columns if name == "points" else _BOXES, x.shape[1]))
        if name != "points":
            sides = slice(x.shape[1] // 2, -1)
            numbers[:, sides] = abs(numbers[:, sides]) + 1
        operands[name] = _placed(numbers, x)
    return [SmallCall(replace(problem, rows=_BOXES, columns=columns), operands)]


@small_calls.register
def _farthest(problem: FarthestProblem, real: Operands) -> list[SmallCall]:
    operands = _cloud(real, "points", "counts", _LARGE_CLOUDS)
    picks = (9, 2, 5) if "counts" in real else (9,)
    return [SmallCall(replace(problem, rows=sum(_LARGE_CLOUDS), samples=len(picks), picks=picks), operands)]


@small_calls.register
def _search(problem: SearchProblem, real: Operands) -> list[SmallCall]:
    """Each query has enough points, since an infinite distance would leave the comparison open."""
    operands = _cloud(real, "points", "counts", _CLOUDS) | _cloud(real, "queries", "query_counts", (_QUERIES - 2, 0, 2))
    samples = len(_CLOUDS) if "counts" in real else 1
    small = replace(problem, rows=sum(_CLOUDS), queries=_QUERIES, samples=samples, k=_NEIGHBOURS)
    return [SmallCall(replace(small, radius=2.0, hollow=0.5), operands)]


def _cloud(real: Operands, name: str, counts_name: str, counts: Shape) -> Operands:
    """Points on a lattice. Many distances tie, and float32 holds them all, so that float64 has the same order."""
    points = np.random.default_rng(counts).integers(-8, 9, (sum(counts), 3)) / 4
    values = {name: points, counts_name: np.array(counts)}
    return {key: _placed(x, real[key]) for key, x in values.items() if key in real}


@small_calls.register
def _gather(problem: GatherProblem, real: Operands) -> list[SmallCall]:
    """A third of the entries name one row, and some name none."""
    small = replace(problem, rows=_ROWS, queries=_ROWS, k=3)
    rows = _generator().integers(-20, small.rows, (small.queries, small.k)).clip(-1)
    rows[:, 1] = 7
    shapes = {"features": (small.rows, small.channels), "weights": rows.shape, "grad": small.out_shape}
    if small.channels == 0:
        return []
    return [SmallCall(small, _drawn_floats(real, shapes) | {"rows": _placed(rows, real["rows"])})]


@small_calls.register(SparseConvProblem)
@small_calls.register(SparsePoolProblem)
def _rows(problem: SparseConvProblem | SparsePoolProblem, real: Operands) -> list[SmallCall]:
    out_rows = _CHUNK_OF_ROWS if problem.out_rows > _CHUNK_OF_ROWS else _ROWS
    small = replace(problem, rows=out_rows if problem.rows == problem.out_rows else out_rows + 20, out_rows=out_rows)
    shapes = {"features": (small.rows, small.channels), "residual": small.out_shape, "grad": small.out_shape}
    return [SmallCall(small, _drawn_floats(real, shapes) | {"table": _table(small, real["table"])})]


def _table(small: SparseConvProblem | SparsePoolProblem, real: Rulebook) -> Rulebook:
    """A table of which the same is known as of the real one, since kernels choose their way back by that."""
    generator = _generator()
    structure = real.structure
    table = np.full((small.taps, small.out_rows), -1)
    for sources in table:
        chosen = generator.choice(small.rows, small.out_rows, replace=not structure.injective)
        sources[:] = np.where(generator.random(small.out_rows) < 0.4, chosen, -1)
    if structure.symmetric and small.rows == small.out_rows:
        table[small.taps // 2 :] = -1
        for tap in range(small.taps // 2):
            (outputs,) = (table[tap] >= 0).nonzero()
            table[-1 - tap, table[tap, outputs]] = outputs
        if small.taps % 2:
            table[small.taps // 2] = np.arange(small.rows)
    return Rulebook(_placed(table, real.array), {"structure": structure})


@small_calls.register
def _rulebook(problem: RulebookProblem, real: Operands) -> list[SmallCall]:
    grids = {"coords": problem.size, "targets": problem.out_size}
    samples = []
    for repeats in (0, 8):
        sites = {name: _crowd((max(problem.batch, 1), *grids[name]), repeats) for name in real}
        small = replace(problem, rows=len(sites["coords"]), target_rows=len(sites.get("targets", ())), lenient=True)
        samples.append(SmallCall(small, {name: Indices(_placed(sites[name], real[name].array)) for name in real}))
    return samples


@small_calls.register
def _neighbours(problem: NeighboursProblem, real: Operands) -> list[SmallCall]:
    """The sites lie on the lattice of the offsets, about the origin."""
    spacing = np.maximum(np.gcd.reduce(problem.displacements()), 1)
    sites = (_crowd((2, *(_SITES,) * problem.rank), repeats=1) - 3) * (1, *spacing)
    small = replace(problem, rows=len(sites), out_rows=len(sites))
    orders = {"coords": sites, "targets": sites[::-1]}
    return [SmallCall(small, {name: Indices(_placed(orders[name], real[name].array)) for name in real})]


def _crowd(grid: Shape, repeats: int) -> Array:
    """[n, 1 + rank]: sites in no order, close together in a grid. A few come `repeats` times more."""
    side = math.ceil(_SITES ** (1 / (len(grid) - 1)))
    box = (min(grid[0], 2), *(min(size, side) for size in grid[1:]))
    cells = _generator().permutation(math.prod(box))[: math.ceil(math.prod(box) / 2)]
    return np.stack(np.unravel_index(np.append(cells, cells[:9].repeat(repeats)), box), 1)


def _generator() -> np.random.Generator:
    return np.random.default_rng(0)


def _drawn_floats(real: Operands, shapes: dict[str, Shape]) -> Operands:
    """Each float operand, in its real shape unless `shapes` has another.

    Values are odd multiples of 1/64 within ±2. Every dtype holds them, and no offset lands on a pixel's edge, where
    gradients jump.
    """
    generator = _generator()
    operands = {}
    for name, x in real.items():
        if isinstance(x, Tensor) and x.is_floating_point():
            values = (2 * generator.integers(-64, 64, shapes.get(name, x.shape)) + 1) / 64
            operands[name] = _placed(abs(values) + 0.5 if name == "variance" else values, x)
    return operands


def _placed(values: Array, like: Tensor) -> Tensor:
    """The values as a tensor with the device, dtype, memory order and alignment of another."""
    strides = like.stride() if values.shape == like.shape else _strides(values.shape, like)
    start = like.data_ptr() % ALIGNMENT // like.element_size()
    steps = [np.arange(size) * stride for size, stride in zip(values.shape, strides, strict=True)]
    places = start + sum(np.ix_(*steps))
    memory = np.zeros(np.max(places) + 1, values.dtype)
    memory[places] = values
    return torch.from_numpy(memory).to(like.device, like.dtype, copy=True).as_strided(values.shape, strides, start)


def _strides(shape: Shape, like: Tensor) -> Shape:
    """Strides for `shape` in the order of another tensor's, with gaps if that has any."""
    order = list(range(like.dim()))
    if not like.is_contiguous():
        order.sort(key=like.stride, reverse=True)
    gap = not like.permute(order).is_contiguous()
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] + gap
    return tuple(strides)
