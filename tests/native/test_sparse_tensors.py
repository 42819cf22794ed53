"""`ToDense`, `Coalesce`, `SparseAdd` and `ViewDtype` in the native library, against the NumPy interface."""

import numpy as np
import pytest

from oddconv import sparse
from tests.models.voxel_graphs import saved
from tests.native.support import Pair


def tensor(rows, grid, channels, seed=0, index=np.int32):
    """Random sites, some of which repeat. The features are whole numbers, so that no sum rounds."""
    rng = np.random.default_rng(seed)
    coords = rng.integers(0, grid, (rows, len(grid))).astype(index)
    return coords, rng.integers(-99, 99, (rows, channels)).astype(np.float32)


def assert_refused(pair, feeds, message):
    for run in (pair.run, pair.loaded.run):
        with pytest.raises(Exception, match=message):
            run(feeds)


def dense_pair(folder, lenient):
    nodes = f"""
        first = oddconv.ToDense<lenient = {lenient}>(coords, features, extent)
        last = oddconv.ToDense<lenient = {lenient}, channels_last = 1>(coords, features, extent)
    """
    outputs = dict.fromkeys(("first", "last"), "float[?, ?, ?, ?]")
    return Pair(
        saved(folder / "model.onnx", "int32[n, 3] coords, float[m, c] features, int64[3] extent", outputs, nodes)
    )


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return dense_pair(tmp_path_factory.mktemp("dense"), lenient=0)


def dense_feeds(coords, features, extent):
    return {"coords": np.int32(coords), "features": np.float32(features), "extent": np.int64(extent)}


def densified(coords, features, grid):
    expected = np.zeros((*grid, features.shape[1]), np.float32)
    for site, row in zip(coords, features, strict=True):
        expected[tuple(site)] = row
    return expected


@pytest.mark.parametrize(
    ("rows", "grid", "channels"),
    [(0, (1, 3, 2), 4), (1, (1, 1, 1), 1), (9, (2, 3, 2), 0), (60, (3, 4, 5), 7), (9000, (2, 70, 61), 130)],
)
def test_the_last_row_of_a_site_wins(dense, rows, grid, channels):
    assert dense.nodes == 2
    coords, features = tensor(rows, grid, channels)
    expected = densified(coords, features, grid)
    for batch in (grid[0], -1):
        found = dense.assert_same_bits(dense_feeds(coords, features, (batch, *grid[1:])))
        np.testing.assert_array_equal(found["last"], expected, strict=True)
        np.testing.assert_array_equal(found["first"], np.moveaxis(expected, -1, 1), strict=True)


@pytest.mark.parametrize(
    ("site", "extent", "message"),
    [
        ((0, 3, 0), (1, 3, 2), r"row 1 is \(0, 3, 0\), outside the grid \(1, 3, 2\)"),
        ((1, 0, 0), (1, 3, 2), "row 1 is .* outside the grid"),
        ((-1, 0, 0), (-1, 3, 2), "row 1 is .* outside the grid"),
        ((0, 0, -(2**31)), (1, 3, 2), "row 1 is .* outside the grid"),
        ((0, 0, 0), (0, 3, 2), "row 0 is .* outside the grid"),
        ((0, 0, 0), (-2, 3, 2), "an extent must be"),
        ((0, 0, 0), (1, 0, 2), "an extent must be"),
        ((0, 0, 0), (-1, 2**62, 2**62), "the dense tensor of shape"),
        ((2**31 - 1, 0, 0), (-1, 2**20, 2**20), "the dense tensor of shape"),
    ],
)
def test_dense_refuses(dense, site, extent, message):
    assert_refused(dense, dense_feeds([(0, 0, 0), site], np.ones((2, 4)), extent), message)


def test_dense_needs_a_row_for_each_site(dense):
    assert_refused(dense, dense_feeds([(0, 0, 0)], np.ones((2, 4)), (1, 3, 2)), "features must have")


def test_lenient_drops_only_sites_past_the_far_end(tmp_path):
    pair = dense_pair(tmp_path, lenient=1)
    coords, features = tensor(200, (2, 9, 9), 3)
    inside = (coords[:, 1:] < (5, 6)).all(1)
    found = pair.assert_same_bits(dense_feeds(coords, features, (2, 5, 6)))
    np.testing.assert_array_equal(found["last"], densified(coords[inside], features[inside], (2, 5, 6)))
    assert_refused(pair, dense_feeds([(0, -1, 0)], [[1]], (2, 5, 6)), "outside the grid")


@pytest.fixture(scope="module")
def merges(tmp_path_factory):
    inputs = "int32[n, a] coords, float[m, c] features, int64[k, b] other_coords, float16[l, d] other_features"
    nodes = """
        merged_coords, merged = oddconv.Coalesce(other_coords, other_features)
        union, total = oddconv.SparseAdd(coords, features, other_coords, other_features)
    """
    outputs = {
        "merged_coords": "int64[?, ?]",
        "merged": "float16[?, ?]",
        "union": "int32[?, ?]",
        "total": "float[?, ?]",
    }
    return Pair(saved(tmp_path_factory.mktemp("merges") / "model.onnx", inputs, outputs, nodes))


def merge_feeds(coords, features, other_coords, other_features):
    arrays = np.int32(coords), np.float32(features), np.int64(other_coords), np.float16(other_features)
    return dict(zip(("coords", "features", "other_coords", "other_features"), arrays, strict=True))


@pytest.mark.parametrize(
    ("rows", "other_rows", "grid", "channels"),
    [
        (0, 0, (1, 2), 3),
        (0, 5, (1, 2), 3),
        (5, 0, (1, 2), 3),
        (1, 1, (2, 9, 9), 1),
        (7, 9, (2, 3), 0),
        (700, 700, (1, 2), 5),
        (5000, 3000, (2, 20, 20, 20), 35),
        (40, 40, (2, 2**30, 2**30), 16),
    ],
)
def test_merging(merges, rows, other_rows, grid, channels):
    assert merges.nodes == 2
    first = tensor(rows, grid, channels)
    same_sites = first[0], first[1][::-1]
    for second in (tensor(other_rows, grid, channels, seed=1), same_sites):
        found = merges.assert_same_bits(merge_feeds(*first, *second))
        x, y = (sparse.coo_tensor(coords.T, features, (*grid, channels)) for coords, features in (first, second))
        for coords, values, expected in [
            ("merged_coords", "merged", sparse.coalesce(y)),
            ("union", "total", sparse.add(x, y)),
        ]:
            np.testing.assert_array_equal(found[coords], expected.indices.T)
            np.testing.assert_array_equal(found[values], expected.values.astype(found[values].dtype))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([[0, -1]], [[1]], [[0, 1]], [[1]]), "row 0 has a negative index"),
        (([[0, -1]], [[1]], [[0, -1]], [[1]]), "row 0 has a negative index"),
        (([[0, 0]], [[1]], [[0, 2**31]], [[1]]), "does not fit the first tensor's int32"),
        (([[0, 0]], [[1]], [[0, 2**63 - 1]], [[1]]), "too large for 64-bit keys"),
        (([[0, 0]], [[1]], [[2**32, 2**32]], [[1]]), "too large for 64-bit keys"),
        (([[0, 0]], [[1]], [[0, 0, 0]], [[1]]), r"same \(axes, channels\)|must have shape"),
        (([[0, 0]], [[1]], [[0, 0]], [[1, 2]]), r"same \(axes, channels\)|must have shape"),
        (([[0, 0]], [[1], [2]], [[0, 0]], [[1]]), "features must have"),
        (([[0]], [[1]], [[0]], [[1]]), "indices must have shape"),
    ],
)
def test_merging_refuses(merges, arrays, message):
    assert_refused(merges, merge_feeds(*arrays), message)


def test_a_view_of_another_dtype_is_lowered(tmp_path):
    node = "y = oddconv.ViewDtype<source = 6, to = 2>(x)"
    pair = Pair(saved(tmp_path / "model.onnx", "int32[n, 2] x", {"y": "uint8[n, 8]"}, node))
    x = np.int32([[1, -2], [2**31 - 1, 77777]])
    np.testing.assert_array_equal(pair.assert_same_bits({"x": x})["y"], x.view(np.uint8))
