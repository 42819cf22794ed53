"""The inputs that a case names as its arguments, and the awkward ways in which each is filled."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Feed:
    """The sizes of the free axes, and the values that replace some of a float input's."""

    n: int
    h: int
    w: int
    rows: int
    planted: tuple[float, ...] = ()


FEEDS = {
    "tied": Feed(2, 4, 5, 14),
    "infinite": Feed(2, 4, 5, 14, (np.inf, -np.inf)),
    "resized": Feed(1, 7, 3, 5),
    "single": Feed(1, 1, 1, 1),
}

# A letter is a free axis.
SHAPES: dict[str, tuple[int | str, ...]] = {
    "x": ("n", 2, "h", "w"),
    "y": ("n", 2, "h", "w"),
    "volume": ("n", 2, 3, "h", "w"),
    "steps": ("n", "h", 3),
    "m": ("h", "w"),
    "row": ("w",),
    "one": (),
    "grid": ("n", "h", "w", 2),
    "picks": ("h", "w"),
    "lengths": ("n",),
    "sites": (4, "rows"),
    "features": ("rows", 2),
}
_EDGES = [-100, -7, -3, -2.5, -1.5, -1, -0.5, -0.3, 0, 0.1, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 6, 25, 100]
_DIVIDENDS, _DIVISORS = [-7, -6, -2.5, -1, 0, 1, 2, 5.5, 6], [-3, -1, -0.5, 0.1, 1, 2, 6]


def free_shape(name: str, array: np.ndarray) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in SHAPES.get(name, array.shape)]


def _edges(values: list[float], dtype: np.dtype, feed: Feed) -> np.ndarray:
    if dtype.kind == "f":
        return np.array([*values, *(feed.planted or (-0.0, 4.5))], dtype)
    return np.unique(np.array(values).astype(np.int64).astype(dtype))


def make(name: str, dtype: np.dtype, feed: Feed) -> np.ndarray:
    """`v` holds the values at which functions bend or tie, and `a` and `b` broadcast to every pair of signs."""
    if name == "v":
        return _edges(_EDGES, dtype, feed)
    if name == "a":
        return _edges(_DIVIDENDS, dtype, feed)[:, None]
    if name == "b":
        divisors = _edges(_DIVISORS, dtype, feed)
        return divisors if dtype.kind == "b" else np.where(divisors == 0, dtype.type(4), divisors)
    rng = np.random.default_rng(list(SHAPES).index(name))
    shape = [size if isinstance(size, int) else getattr(feed, size) for size in SHAPES[name]]
    if name == "grid":  # eighths fall on the pixels, between them and outside the image
        return (rng.integers(-14, 15, shape) / 8).astype(dtype)
    if name == "picks":  # valid along either axis of `m`, with repeats
        return rng.integers(0, min(shape), shape)
    if name == "sites":  # in no order, and some twice
        return rng.integers(0, [[2], [2], [2], [3]], shape, np.int32)
    if name == "lengths":
        return rng.integers(1, max(feed.h, 2), shape)
    whole = np.asarray(rng.integers(-5, 6, shape))
    if dtype.kind != "f":
        return np.asarray(whole > 0 if dtype.kind == "b" else whole, dtype)
    array = np.array(whole / 2, dtype)
    if feed.planted:
        array.flat[rng.permutation(array.size)[: len(feed.planted)]] = feed.planted
    return array
