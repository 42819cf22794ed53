"""Assigning points to the cells of a grid.

The operand is `positions` [n, axes], in float32 or float64, which is the precision of the arithmetic. The
attributes have a value for each axis, in the points' order (x, y, z). A point is dropped if it is outside the grid
or not finite, if it reaches `end`, or if `max_voxels` other voxels appeared before its own. Voxels are numbered in
order of first appearance, or with `sort` by their cells.

| output           | int64             |                                                                         |
|------------------|-------------------|-------------------------------------------------------------------------|
| `cells`          | [voxels, axes]    | with the axes reversed: (z, y, x)                                       |
| `counts`         | [voxels]          | the number of points in each                                            |
| `voxel_of_point` | [n]               | -1 for a dropped point                                                  |
| `place`          | [n] with `places` | how many earlier points share each point's voxel; -1 for a dropped one  |
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.operator import Operand, Operator, Output, Role


@dataclass(frozen=True)
class VoxelProblem:
    """The validated point count and attributes of one voxelisation."""

    points: int
    origin: tuple[float, ...]
    voxel_size: tuple[float, ...]
    grid: Shape
    end: tuple[float, ...]  # empty if only the grid ends the range
    max_voxels: int
    sort: bool
    places: bool
    dtype: str

    @classmethod
    def of(
        cls,
        positions: Shape,
        *,
        origin: Sequence[float],
        voxel_size: Sequence[float],
        grid: Sequence[int],
        end: Sequence[float] = (),
        max_voxels: int | None = None,
        sort: bool = False,
        places: bool = False,
        dtype: str,
    ) -> "VoxelProblem":
        if positions[1:] != (len(grid),) or dtype not in ("float32", "float64"):
            raise ValueError(f"positions must be float32 or float64 [n, {len(grid)}], got {dtype} {positions}")
        if math.prod(grid) >= 2**62:
            raise ValueError(f"the grid {tuple(grid)} is too large for 64-bit keys; use larger voxels")
        most = math.prod(grid) if max_voxels is None else max_voxels
        return cls(positions[0], tuple(origin), tuple(voxel_size), tuple(grid), tuple(end), most, sort, places, dtype)

    @property
    def work(self) -> int:
        return self.points * 1024

    @property
    def spec(self) -> str:
        return self.dtype


def cell_positions(positions: Array, origin: ArrayLike, voxel_size: ArrayLike) -> Array:
    """[axes, points]: floor((p - origin) / voxel_size), in the positions' precision."""
    with np.errstate(over="ignore", invalid="ignore"):  # such points fall outside every grid
        cells: Array = np.subtract(positions.T, np.asarray(origin, positions.dtype)[:, None], order="C")
        cells /= np.asarray(voxel_size, positions.dtype)[:, None]
    return np.floor(cells, out=cells)


def assign(p: VoxelProblem, positions: Array) -> tuple[Array, ...]:
    """Point by point, with a dictionary of the voxels so far."""
    positions = positions.astype(p.dtype)
    members: dict[Shape, list[int]] = {}
    for point, cell in enumerate(cell_positions(positions, p.origin, p.voxel_size).T.tolist()):
        inside = all(0 <= i < n for i, n in zip(cell, p.grid, strict=True))
        if inside and not (p.end and (positions[point] >= np.array(p.end, p.dtype)).any()):
            members.setdefault(tuple(map(int, cell[::-1])), []).append(point)
    cells = list(members)[: p.max_voxels]
    if p.sort:
        cells.sort()
    voxel_of_point, place = np.full((2, p.points), -1, np.int64)
    for voxel, cell in enumerate(cells):
        voxel_of_point[members[cell]], place[members[cell]] = voxel, range(len(members[cell]))
    counts = np.array([len(members[cell]) for cell in cells], np.int64)
    return np.array(cells, np.int64).reshape(-1, len(p.grid)), counts, voxel_of_point, place[: p.places * p.points]


def _sample(draw: Draw, axes: int | None = None) -> Sample:
    axes = axes or draw.pick(1, 2, 3, 4)
    positions = (draw.rng.standard_normal((draw.pick(0, 1, 50, 400), axes)) * 2).round(draw.pick(1, 6))
    positions[3::17, 0] = draw.pick(np.nan, np.inf, -1e30)
    attributes: dict[str, Attribute] = {
        "origin": (-2.0,) * axes,
        "voxel_size": tuple(draw.pick(0.1, 0.7, 2.0) for _ in range(axes)),
        "grid": draw.ints(2, 40, axes),
        "end": draw.pick((), (1.3,) * axes),
        "max_voxels": draw.pick(None, 0, 7, 1000),
        "sort": draw.pick(False, True),
        "places": draw.pick(False, True),
    }
    return Sample({"positions": draw.arranged(positions.astype(draw.pick("float32", "float64")))}, attributes)


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    return (_sample(draw, axes=3) for _ in range(8))


VOXELS = Operator(
    name="assign_voxels",
    kernels="voxels",
    reads_device=True,
    operands=(Operand("positions", Role.CONSTANT),),
    attributes={
        "origin": "float[]",
        "voxel_size": "float[]",
        "grid": "int[]",
        "end": "float[]",
        "max_voxels": "int?",
        "sort": "bool",
        "places": "bool",
    },
    outputs=(
        Output("cells", lambda p: (None, len(p.grid)), "int64"),
        Output("counts", lambda p: (None,), "int64"),
        Output("voxel_of_point", lambda p: (p.points,), "int64"),
        Output("place", lambda p: (p.points if p.places else 0,), "int64"),
    ),
    describe=VoxelProblem.of,
    reference=assign,
    sample=_sample,
    usual=_usual,
)
