"""Rotated NMS, against shapely with an STRtree."""

from collections.abc import Iterator

import numpy as np
import shapely

from benchmarks.tables import OURS, Table
from benchmarks.timing import check, race
from oddconv import boxes
from oddconv.base.checks import Array

_BOXES, _CLUSTERS, _THRESHOLD = 4096, 200, 0.1


def _with_shapely(rectangles: Array, scores: Array) -> Array:
    x, y, dx, dy, heading = rectangles.astype(float).T[:, :, None]
    corners = x + 1j * y + np.exp(1j * heading) * (dx * [1, -1, -1, 1] + 1j * dy * [1, 1, -1, -1]) / 2
    shapes = shapely.polygons(np.stack([corners.real, corners.imag], 2))
    tree, areas, waiting, kept = shapely.STRtree(shapes), shapely.area(shapes), np.ones(len(shapes), bool), []
    for row in (-scores).argsort(kind="stable"):
        if waiting[row]:
            kept.append(row)
            waiting[row] = False
            near = tree.query(shapes[row])
            near = near[waiting[near]]
            shared = shapely.area(shapely.intersection(shapes[row], shapes[near]))
            waiting[near[shared > _THRESHOLD * (areas[row] + areas[near] - shared)]] = False
    return np.array(kept)


def run() -> Iterator[Table]:
    rng = np.random.default_rng(0)
    cars = rng.uniform([0, -40, 3.6, 1.5, -3], [70, 40, 4.6, 1.9, 3], (_CLUSTERS, 5))
    guesses = cars[rng.integers(_CLUSTERS, size=_BOXES)] + rng.normal(0, [0.3, 0.3, 0.1, 0.05, 0.1], (_BOXES, 5))
    rectangles, scores = guesses.astype(np.float32), rng.random(_BOXES, np.float32)
    calls = {
        OURS: lambda: boxes.nms(rectangles, scores, _THRESHOLD),
        "shapely": lambda: _with_shapely(rectangles, scores),
    }
    check(*(call() for call in calls.values()), 0)
    yield Table("Rotated NMS", 50).add(f"{_BOXES:,} boxes in {_CLUSTERS} clusters", race(calls))
