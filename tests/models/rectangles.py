"""Rotated rectangles for tests, and shapely's answers for them."""

import numpy as np
import pytest

shapely = pytest.importorskip("shapely")


def crowd(*shape, seed=0, spread=6, dtype=np.float32):
    """Rectangles [*shape, 5], many of which overlap."""
    low, high = [-spread, -spread, 0.5, 0.5, -7], [spread, spread, 6, 3, 7]
    return np.random.default_rng(seed).uniform(low, high, (*shape, 5)).astype(dtype)


def awkward(*shape, seed=0, dtype=np.float32):
    """On a coarse grid, so that many are equal, touch, nest or are empty. Some numbers are huge or not finite."""
    rng = np.random.default_rng(seed)
    boxes = rng.integers([-4, -4, 0, 0, 0], [5, 5, 5, 5, 2], (*shape, 5)) * [0.5, 0.5, 1, 1, 0.3]
    odd = rng.random(boxes.shape) < 0.02
    boxes[odd] = rng.choice([np.nan, np.inf, -np.inf, -1, 1e4, 0], odd.sum())
    return boxes.astype(dtype)


def polygons(rectangles):
    x, y, dx, dy, heading = np.asarray(rectangles, float).T[:, :, None]
    corners = x + 1j * y + np.exp(1j * heading) * (dx * [1, -1, -1, 1] + 1j * dy * [1, 1, -1, -1]) / 2
    return shapely.polygons(np.stack([corners.real, corners.imag], 2))


def shared_areas(a, b):
    return shapely.area(shapely.intersection(polygons(a)[:, None], polygons(b)))


def greedy(rectangles, scores, threshold, floor=-np.inf, most=None):
    """The rows that NMS keeps of the `most` best of those above the `floor`."""
    shapes = polygons(rectangles)
    kept = []
    for row in sorted(np.flatnonzero(scores > floor), key=lambda row: -scores[row])[:most]:
        shared = shapely.area(shapely.intersection(shapes[row], shapes[kept]))
        if not (shared / (shapes[row].area + shapely.area(shapes[kept]) - shared) > threshold).any():
            kept.append(row)
    return kept
