"""What the point operators share: the rules for points and their counts, distances, and awkward clouds."""

import itertools
import operator

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.drawing import Draw

MOST_POINTS = 2**31 - 2
BAD_COUNTS = "{name} must not be negative, and must add up to the {{}} rows of {owner}"


def whole_number(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def point_count(name: str, shape: Shape) -> int:
    if len(shape) != 2 or shape[1] != 3:
        raise ValueError(f"{name} must have shape (n, 3), as (x, y, z), got {shape}")
    return shape[0]


def sample_count(name: str, shape: Shape | None) -> int:
    if shape is not None and len(shape) != 1:
        raise ValueError(f"{name} must have shape (samples,), got {shape}")
    return 1 if shape is None else shape[0]


def spans(name: str, counts: Array | None, owner: str, rows: int) -> list[slice]:
    """Each sample's rows."""
    lengths = [rows] if counts is None else counts.tolist()
    if sum(lengths) != rows or min(lengths, default=0) < 0:
        raise ValueError(BAD_COUNTS.format(name=name, owner=owner).format(rows))
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def squared_distances(points: Array, centre: Array, dtype: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        x, y, z = ((points.astype(dtype) - centre.astype(dtype)) ** 2).T
        distances: Array = x + y + z
    return distances


def computed_in(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def cloud(draw: Draw, rows: int) -> Array:
    """Scattered, or on a coarse grid, where many are equal or equally far apart. Some may be far off or not finite."""
    points = draw.rng.standard_normal((rows, 3)) * draw.pick((2, 2, 2), (9, 1, 0))
    points = draw.pick(points, points.round(), points.round())
    points[5::31, draw.rng.integers(3)] = draw.pick(np.nan, np.inf, -np.inf, 6e4, 0)
    points[: draw.pick(0, 0, 1), 0] = np.nan
    return draw.arranged(points.astype(draw.dtype))


def counts_of(draw: Draw, rows: int, samples: int) -> Array:
    """Some may be 0."""
    cuts = np.sort(draw.rng.integers(-rows // 4, rows + 1, samples - 1).clip(0))
    return draw.placed(np.diff([0, *cuts, rows]).astype(draw.pick("int32", "int64")))
