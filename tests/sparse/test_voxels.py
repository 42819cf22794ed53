"""Voxels, against a loop over the points and the known counts of real scans."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oddconv import sparse
from oddconv.dispatch.caller import Caller
from oddconv.ops.voxels import VOXELS
from tests.sparse.tensors import assert_is_gradient
from tests.support import SHARED, needs_shared

SIZE, BOUNDS = (0.5, 0.25, 1.0), (-1, -1, -2, 1.5, 1, 1)


def members(points, cap):
    """The points of each voxel (z, y, x), in order of first appearance."""
    voxels = {}
    for index, point in enumerate(points[:, :3]):
        if all(BOUNDS[axis] <= point[axis] < BOUNDS[axis + 3] for axis in range(3)):
            cell = tuple(int((point[axis] - BOUNDS[axis]) // SIZE[axis]) for axis in (2, 1, 0))
            if cell in voxels or cap is None or len(voxels) < cap:
                voxels.setdefault(cell, []).append(index)
    return voxels


@pytest.fixture
def points():
    points = np.random.default_rng(0).standard_normal((400, 5))
    points[[3, 5, 8], [0, 1, 2]] = np.nan, np.inf, -1e300
    points[9, :3], points[10, :3] = BOUNDS[:3], (1.5, 0, 0)
    return points


@pytest.mark.parametrize("cap", [None, 0, 17, 1000])
def test_voxels_are_sorted_means(points, cap):
    expected, voxels = members(points, cap), sparse.voxelize(points, SIZE, bounds=BOUNDS, max_voxels=cap)
    assert voxels.tensor.shape == (1, 3, 8, 5, 5)
    assert voxels.tensor.indices.T.tolist() == [[0, *cell] for cell in sorted(expected)]
    voxel_of_point = np.full(len(points), -1)
    for row, cell in enumerate(sorted(expected)):
        voxel_of_point[expected[cell]] = row
        assert_allclose(voxels.tensor.values[row], points[expected[cell]].mean(0))
        assert voxels.counts[row] == len(expected[cell])
    assert_array_equal(voxels.voxel_of_point, voxel_of_point)


@pytest.mark.parametrize(("max_voxels", "max_points"), [(4000, 5), (4000, 1), (60, 5), (4000, 500)])
def test_the_first_points_are_averaged_as_in_spconv(max_voxels, max_points):
    torch = pytest.importorskip("torch")
    utils = pytest.importorskip("spconv.pytorch.utils")
    points = np.random.default_rng(0).standard_normal((3000, 4), np.float32)
    generator = utils.PointToVoxel(list(SIZE), list(BOUNDS), 4, max_voxels, max_points)
    assert type(generator).__module__.startswith("spconv.")
    members, cells, counts, voxel_of_point = map(np.asarray, generator.generate_voxel_with_id(torch.from_numpy(points)))
    order = np.lexsort(cells.T[::-1])
    voxels = sparse.voxelize(points, SIZE, bounds=BOUNDS, max_voxels=max_voxels, max_points=max_points)
    assert_array_equal(voxels.tensor.indices[1:].T, cells[order])
    assert_array_equal(voxels.counts, counts[order])
    assert_allclose(voxels.tensor.values, (members.sum(1) / counts[:, None])[order], rtol=0, atol=1e-6)
    assert_array_equal(np.append(order, -1)[voxels.voxel_of_point], voxel_of_point)


@pytest.mark.parametrize("cap", [None, 17])
def test_assignment_in_order_of_first_appearance(points, cap):
    expected = members(points, cap)
    grid = {"origin": BOUNDS[:3], "voxel_size": SIZE, "grid": (5, 8, 3), "max_voxels": cap, "places": True}
    cells, _, voxel_of_point, place = Caller(VOXELS)({"positions": points[:, :3]}, grid)
    assert list(map(tuple, cells.tolist())) == list(expected)
    for row, indices in enumerate(expected.values()):
        assert_array_equal(np.flatnonzero(voxel_of_point == row), indices)
        assert_array_equal(place[indices], range(len(indices)))
    assert_array_equal(place < 0, voxel_of_point < 0)


def test_without_bounds_every_finite_point_is_kept():
    voxels = sparse.voxelize(np.array([[1, 2, 3], [np.nan, -50, 0], [3, 2, 3.5]], "float32"), 1)
    assert (voxels.tensor.shape, voxels.tensor.dtype) == ((1, 1, 1, 3, 3), "float32")
    assert (voxels.voxel_of_point.tolist(), voxels.origin.tolist()) == ([0, -1, 1], [1, 2, 3])


def test_a_range_that_is_no_multiple_of_the_size_is_kept_exactly():
    voxels = sparse.voxelize([[2.2, 0, 0], [2.4, 0, 0]], 1, bounds=(0, 0, 0, 2.3, 1, 1))
    assert (voxels.tensor.shape[3], voxels.voxel_of_point.tolist()) == (3, [0, -1])


@pytest.mark.parametrize("points", [np.empty((0, 4)), np.full((2, 4), np.nan)])
def test_no_points(points):
    assert sparse.voxelize(points, 0.1).tensor.values.shape == (0, 4)


def test_survey_coordinates_keep_their_precision():
    points = 4_500_000 + np.arange(50)[:, None] * [0.01, 0, 0] + 0.005
    for bounds in (None, (4_500_000,) * 3 + (4_500_001,) * 3):
        assert_array_equal(sparse.voxelize(points, 0.002, bounds=bounds).tensor.values, points)


@pytest.mark.parametrize("max_points", [None, 1, 2])
def test_gradient_matches_finite_differences(max_points):
    settings = {"bounds": BOUNDS, "max_voxels": 30, "max_points": max_points}
    rng = np.random.default_rng(1)
    points = rng.standard_normal((200, 4))

    def tensor(moved):
        return sparse.voxelize(moved, SIZE, **settings).tensor

    weights = rng.standard_normal((30, 4))
    assert_is_gradient(sparse.voxelize_grad(weights, points, SIZE, **settings), tensor, points, weights, rng)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("points must be", {"points": np.ones((4, 2))}),
        ("voxel_size must be positive", {"voxel_size": 0}),
        ("voxel_size must be one number", {"voxel_size": (1, 1)}),
        ("voxel_size must be one number", {"voxel_size": np.nan}),
        ("bounds must be", {"bounds": (0, 0, 1, 1)}),
        ("bounds must list the lowest", {"bounds": (0, 1, 0, 1, 0, 1)}),
        ("max_voxels", {"max_voxels": -1}),
        ("max_points", {"max_points": 0}),
        ("64-bit keys", {"points": [[0, 0, 0], [1e9, 1e9, 1e9]]}),
        ("64-bit keys", {"points": np.array([[-3e38, 0, 0], [3e38, 0, 0]], "float32")}),
    ],
)
def test_bad_arguments(message, change):
    with pytest.raises(ValueError, match=message):
        sparse.voxelize(**{"points": np.ones((4, 3)), "voxel_size": 1} | change)


@needs_shared
@pytest.mark.parametrize(
    ("name", "columns", "size", "bounds", "count", "grid"),
    [
        ("kitti.bin", 4, (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), 41_969, (40, 1600, 1408)),
        ("kitti.bin", 4, 0.05, None, 91_888, None),
        ("kitti.bin", 4, (0.1, 0.1, 0.15), (-75.2, -75.2, -2, 75.2, 75.2, 4), 52_063, (40, 1504, 1504)),
        (
            "kitti_fov.bin",
            4,
            np.float32([0.05, 0.05, 0.1]),
            np.float32([0, -40, -3, 70.4, 40, 1]),
            13_092,
            (40, 1600, 1408),
        ),
        ("nuscenes.pcd.bin", 5, (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3), 17_509, (40, 1440, 1440)),
        ("nuscenes.pcd.bin", 5, (0.1, 0.1, 0.2), (-51.2, -51.2, -5, 51.2, 51.2, 3), 15_307, (40, 1024, 1024)),
        ("indoor.bin", 6, 0.02, None, 40_349, None),
        ("indoor.bin", 6, 0.05, None, 32_493, None),
    ],
)
def test_counts_of_real_scans(name, columns, size, bounds, count, grid):
    points = np.fromfile(SHARED / "clouds" / name, "float32").reshape(-1, columns)
    tensor = sparse.voxelize(points, size, bounds=bounds).tensor
    assert tensor.nnz == count
    assert grid in (None, tensor.shape[1:4])
