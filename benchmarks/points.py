"""Sampling and searching a scan, on one thread, against fpsample, pykdtree and SciPy. Each call builds its tree."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

import oddconv
from benchmarks.tables import OURS, Facts, Table
from benchmarks.timing import Call, check, on_threads, race
from oddconv import points
from oddconv.base.checks import Array
from oddconv.dispatch.options import thread_count
from oddconv.io import read_cloud, simulate_scan

_SUBSET = 16_384
_PICKS = 4096
_RADIUS = 0.8
_BALL = 32
_BUCKET_HEIGHTS = (5, 7, 9)  # fpsample's one setting, of which the best counts
_PEERS = ("fpsample", "pykdtree", "threadpoolctl")


def _ours(cloud: Array, picks: int = _PICKS) -> dict[str, Call]:
    centres = cloud[points.farthest(cloud, picks)]
    return {
        f"{_PICKS:,} farthest points": partial(points.farthest, cloud, picks),
        f"{_BALL} within {_RADIUS} of those": partial(points.within, cloud, centres, _RADIUS, _BALL),
        "every point's 16 nearest": partial(points.nearest, cloud, cloud, 16),
        f"every point's 3 nearest of the {_PICKS:,}": partial(points.nearest, centres, cloud, 3),
    }


def _with_pykdtree(cloud: Array, queries: Array, k: int, **limit: float) -> tuple[Array, Array]:
    return importlib.import_module("pykdtree.kdtree").KDTree(cloud).query(queries, k, sqr_dists=True, **limit)


def _sampling(cloud: Array, ours: Call) -> dict[str, float]:
    """The bucket sampler starts where it likes, so the plain one is the check. That orders ties differently."""
    fpsample = importlib.import_module("fpsample")
    check(np.sort(ours()), np.sort(fpsample.fps_sampling(cloud, _PICKS, start_idx=0)).astype(np.int64), 0)
    heights = {str(h): partial(fpsample.bucket_fps_kdline_sampling, cloud, _PICKS, h) for h in _BUCKET_HEIGHTS}
    times = race({OURS: ours, **heights})
    return {OURS: times.pop(OURS), "fpsample": min(times.values())}


def _balls(cloud: Array, centres: Array, ours: Call) -> dict[str, float]:
    """pykdtree gives the nearest within the radius, not the first. SciPy gives them all."""

    def with_scipy() -> Array:
        return cKDTree(cloud).query_ball_point(centres, _RADIUS, return_sorted=True)

    check(ours(), np.array([(rows + [-1] * _BALL)[:_BALL] for rows in with_scipy()]), 0)
    bounded = partial(_with_pykdtree, cloud, centres, _BALL, distance_upper_bound=_RADIUS)
    return race({OURS: ours, "pykdtree": bounded, "SciPy": with_scipy})


def _neighbours(cloud: Array, queries: Array, k: int, ours: Call) -> dict[str, float]:
    theirs = partial(_with_pykdtree, cloud, queries, k)
    check(ours()[1], theirs()[0], 1e-6)
    return race({OURS: ours, "pykdtree": theirs, "SciPy": lambda: cKDTree(cloud).query(queries, k)})


def _scaling(cloud: Array) -> Facts:
    """Ten times the points are ten copies of the scan, each a little moved, and so ten times as dense."""
    jitter = np.random.default_rng(0).normal(0, 0.02, (10, *cloud.shape))
    denser = (cloud + jitter).reshape(-1, 3).astype(np.float32)
    larger = {"points": _ours(denser), "picks": _ours(denser, 10 * _PICKS)}
    count = thread_count()
    header = ["", "time at 10x the points (at most 15)", "with 10x the picks too", f"{count} threads over 1"]
    facts = Facts("Points, scaling", header)
    for label, call in _ours(cloud).items():
        alone = {name: on_threads(1, x[label]) for name, x in larger.items()}
        t = race({"one": on_threads(1, call), "all": on_threads(count, call), **alone})
        facts.rows.append([label, *(f"{t[name] / t['one']:.1f}" for name in larger), f"{t['one'] / t['all']:.2f}"])
    return facts


def run(scan: Path | None) -> Iterator[Table | Facts]:
    if missing := [name for name in _PEERS if importlib.util.find_spec(name) is None]:
        print(f"The points' tables need {missing}", file=sys.stderr)
        return
    importlib.import_module("pykdtree.kdtree")  # so that its threads can be limited
    whole = np.ascontiguousarray((simulate_scan().points if scan is None else read_cloud(scan).points)[:, :3], "f")
    subset = whole[np.random.default_rng(0).permutation(len(whole))[:_SUBSET]]
    table = Table("Points, on one thread", 1.5)
    with oddconv.options(threads=1), importlib.import_module("threadpoolctl").threadpool_limits(1):
        for cloud in (subset, whole):
            calls = _ours(cloud)
            farthest, within, nearest, three = calls.values()
            centres = cloud[farthest()]
            times = (
                _sampling(cloud, farthest),
                _balls(cloud, centres, within),
                _neighbours(cloud, cloud, 16, nearest),
                _neighbours(centres, cloud, 3, three),
            )
            for label, row in zip(calls, times, strict=True):
                table.add(f"{len(cloud):,} points, {label}", row)
    yield table
    yield _scaling(whole)
