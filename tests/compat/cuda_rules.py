"""The rules of OpenPCDet's CUDA kernels as plain loops over one sample, on float32 NumPy arrays."""

import itertools
import math

import numpy as np


def square(a, b):
    x, y, z = a - b
    return x * x + y * y + z * z


def sampled(points, picks, threads):
    """Each thread keeps the first best of its own points, and then the upper half of the block folds onto the lower."""
    gaps = np.full(len(points), 1e10, np.float32)
    found = [0]
    while len(found) < picks:
        gaps = np.minimum(gaps, ((points - points[found[-1]]) ** 2).sum(1))
        block = [(-1, 0)] * threads
        for row, gap in enumerate(gaps.tolist()):
            if gap > block[row % threads][0]:
                block[row % threads] = gap, row
        while (half := len(block) // 2) > 0:
            block = [high if high[0] > low[0] else low for low, high in zip(block[:half], block[half:], strict=True)]
        found.append(block[0][1])
    return found[:picks]


def padded(hits, k, empty):
    return (hits + hits[:1] * k)[:k] if hits else empty


def ball(points, query, radius):
    return [row for row, point in enumerate(points) if square(point, query) < np.float32(radius) ** 2]


def three_nearest(points, rows, query):
    """(squared distance, row) of up to three of `rows`."""
    return sorted(((float(square(points[row], query)), row) for row in rows), key=lambda pair: pair[0])[:3]


def voxel_ball(points, query, cell, grid, reaches, radius):
    hits = []
    for step in itertools.product(*(range(-reach, reach + 1) for reach in reaches)):
        at = cell[1:] + step
        if (at >= 0).all() and (at < grid.shape[1:]).all():
            row = int(grid[(cell[0], *at)])
            if row >= 0 and square(points[row], query) <= np.float32(radius) ** 2:
                hits.append(row)
    return hits


def neighbours(points, query, reach, kind):
    offsets = points - query
    reach = np.float32(reach)
    return np.flatnonzero((offsets**2).sum(1) <= reach**2 if kind == 1 else (abs(offsets) <= reach).all(1)).tolist()


def vector_pool(points, query, grid, reach, k, kind, mode):
    """(row, cell) of each point that is used."""
    used = []
    sizes = np.float32(reach) * 2 / np.float32(grid)
    for row in neighbours(points, query, reach, kind):
        x, y, z = map(math.floor, (points[row] - query + np.float32(reach)) / sizes)
        cell = min(max((x * grid[1] + y) * grid[2] + z, 0), math.prod(grid) - 1)
        if mode == 0 or cell not in [taken for _, taken in used]:
            used.append((row, cell))
        if len(used) == k:
            break
    return used


def in_box(points, box, margin):
    """(row, position from the box's low corner) of each point inside."""
    cos, sin = math.cos(-box[6]), math.sin(-box[6])
    for row, (x, y, z) in enumerate((points - box[:3]).tolist()):
        local = np.array([x * cos - y * sin, x * sin + y * cos, z])
        if abs(z) <= box[5] / 2 and (abs(local[:2]) < box[3:5] / 2 + margin).all():
            yield row, local + box[3:6] / 2


def box_cells(points, box, grid, room, margin):
    """Each cell's rows."""
    cells = {}
    for row, local in in_box(points, box, margin):
        cell = tuple(
            min(max(int(at / (side / n)), 0), n - 1) for at, side, n in zip(local, box[3:6], grid, strict=True)
        )
        cells[cell] = [*cells.get(cell, []), row][:room]
    return cells
