"""The point operators against SciPy, and on the clouds that trouble a tree. tests/kernels has their random cases."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

import oddconv
from oddconv import points
from oddconv.dispatch.options import requesting
from oddconv.io import simulate_scan

RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal((9000, 3))
AWKWARD = {
    "one position": np.ones((9000, 3)),
    "padded with zeros": NORMAL * (RNG.random((9000, 1)) < 0.05),
    "a line": NORMAL * [0, 1, 0],
    "a lattice": np.indices((20, 20, 20)).reshape(3, -1).T,
    "two far clusters": NORMAL + 1e5 * (RNG.random((9000, 1)) < 0.4),
    "every magnitude": NORMAL * 10 ** RNG.uniform(-30, 37, (9000, 1)),
    "mostly lost": np.where(RNG.random((9000, 1)) < 0.9, np.nan, NORMAL),
    "all lost": np.full((40, 3), np.inf),
}


@pytest.fixture(scope="module")
def scan():
    """In float64, so that SciPy rounds as we do."""
    return simulate_scan(beams=64, azimuths=1400).points[:, :3].astype(np.float64)


def test_nearest_matches_scipy(scan):
    distances, rows = cKDTree(scan).query(scan[::40] + 0.01, 20)
    found, squares = points.nearest(scan, scan[::40] + 0.01, 20)
    np.testing.assert_array_equal(found, rows)
    np.testing.assert_allclose(squares, distances**2, rtol=1e-12)


@pytest.mark.parametrize("k", [5, 300])
def test_within_matches_scipy(scan, k):
    balls = cKDTree(scan).query_ball_point(scan[::150], 0.8, return_sorted=True)
    assert min(map(len, balls)) < 5 and max(map(len, balls)) > 300
    assert points.within(scan, scan[::150], 0.8, k).tolist() == [(ball + [-1] * k)[:k] for ball in balls]


def test_each_pick_is_the_farthest_by_scipy(scan):
    rows = points.farthest(scan, 500)
    assert rows[0] == 0
    for count in (1, 2, 30, 499):
        assert rows[count] == cKDTree(scan[rows[:count]]).query(scan)[0].argmax()


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_clouds_match_the_reference(name):
    cloud = AWKWARD[name].astype(np.float32)
    calls = {
        "points_farthest": lambda: points.farthest(cloud, 60),
        "points_nearest": lambda: points.nearest(cloud, cloud[::200], 19),
        "points_within": lambda: points.within(cloud, cloud[::200], 1.0, 19),
    }
    for op, call in calls.items():
        with requesting(op, "reference"):
            expected = call()
        np.testing.assert_equal(call(), expected)


def test_samples_are_apart_and_may_be_empty():
    cloud = np.float32([[0, 0, 0], [1, 0, 0], [np.nan, 0, 0], [0, 0, 0], [0, 0, 0], [2, 0, 0]])
    counts = {"counts": [2, 0, 4], "query_counts": [1, 1, 2]}
    queries = cloud[[0, 0, 0, 2]]
    assert points.farthest(cloud, [3, 1, 3], counts=[2, 0, 4]).tolist() == [0, 1, -1, -1, 3, 5, -1]
    rows, distances = points.nearest(cloud, queries, 3, **counts)
    assert rows.tolist() == [[0, 1, -1], [-1] * 3, [3, 4, 5], [-1] * 3]
    assert distances.tolist() == [[0, 1, np.inf], [np.inf] * 3, [0, 0, 4], [np.inf] * 3]
    assert points.within(cloud, queries, 2, 3, **counts).tolist() == [[0, 1, -1], [-1] * 3, [3, 4, -1], [-1] * 3]


def test_no_samples_at_all():
    none = np.zeros((0, 3), np.float32)
    assert points.farthest(none, 5, counts=[]).shape == (0,)
    assert points.nearest(none, none, 2, counts=[], query_counts=[])[0].shape == (0, 2)


def test_many_small_samples():
    counts = np.arange(600) % 37
    cloud = NORMAL[np.arange(counts.sum()) % 9000].astype(np.float32)
    rows, _ = points.nearest(cloud, cloud, 1, counts=counts, query_counts=counts)
    assert rows.ravel().tolist() == list(range(len(cloud)))


def test_a_missing_row_hides_its_weight():
    features = np.float32([[np.nan], [2]])
    rows = [[-1, 1]]
    weights = np.float32([[np.inf, 3]])
    assert points.gather(features, rows).tolist() == [[[0], [2]]]
    assert points.gather(features, rows, weights).tolist() == [[6]]
    grads = points.gather_grad(np.float32([[1]]), features, rows, weights)
    assert (grads.features.tolist(), grads.weights.tolist()) == ([[0], [3]], [[0, 2]])


CLOUD = np.zeros((5, 3), np.float32)


@pytest.mark.parametrize("kernel", ["tuned", "reference"])
@pytest.mark.parametrize(
    ("op", "call", "message"),
    [
        ("farthest", lambda: points.farthest(CLOUD, 1, counts=[2, 2]), "add up to the 5 rows of points"),
        ("farthest", lambda: points.farthest(CLOUD, 1, counts=[6, -1]), "must not be negative"),
        ("farthest", lambda: points.farthest(CLOUD, 1, counts=[2**62] * 4 + [5]), "add up"),
        ("farthest", lambda: points.farthest(CLOUD, 1, counts=[]), "add up"),
        ("farthest", lambda: points.farthest(CLOUD, 1, counts=[2.0, 3.0]), "counts must be int32 or int64"),
        ("farthest", lambda: points.farthest(CLOUD, [1, 1]), "one for each of the 1 samples"),
        ("farthest", lambda: points.farthest(CLOUD, -1), "at least 0"),
        ("farthest", lambda: points.farthest(CLOUD[:, :2], 1), r"shape \(n, 3\)"),
        ("nearest", lambda: points.nearest(CLOUD, CLOUD, 1, counts=[5], query_counts=[4]), "5 rows of queries"),
        ("nearest", lambda: points.nearest(CLOUD, CLOUD, 1, counts=[5]), "both be left out"),
        ("nearest", lambda: points.nearest(CLOUD, CLOUD, 0), "k must be at least 1"),
        ("nearest", lambda: points.nearest(CLOUD, CLOUD, 1.5), "k must be an integer"),
        ("nearest", lambda: points.nearest(CLOUD, CLOUD, 2**60), "GiB"),
        ("within", lambda: points.within(CLOUD, CLOUD, np.nan, 1), "radius must be at least 0"),
        ("gather", lambda: points.gather(CLOUD, [[5]]), "5 rows of features, got 5"),
        ("gather", lambda: points.gather(CLOUD, [[0, -2]]), "got -2"),
        ("gather", lambda: points.gather(CLOUD, [[2**32]]), "got 4294967296"),
        ("gather", lambda: points.gather(CLOUD, [0]), r"shape \(m, k\)"),
        ("gather_grad", lambda: points.gather_grad(CLOUD[None, :1], CLOUD, [[5]]), "got 5"),
    ],
)
def test_bad_input_is_named(kernel, op, call, message):
    with (
        requesting(f"points_{op}", None if kernel == "tuned" else kernel),
        pytest.raises((ValueError, TypeError, MemoryError), match=message),
    ):
        call()


def test_the_tuned_kernels_run():
    choices = oddconv.explain(lambda: points.gather(CLOUD, points.within(CLOUD, CLOUD, 1, 2)))
    assert [choice.kernel.name for choice in choices] == ["tree", "rows"]
