"""Rotated boxes against shapely."""

import numpy as np
import pytest
import torch

import oddconv.torch
from oddconv import boxes

shapely = pytest.importorskip("shapely")


def polygons(rectangles):
    x, y, dx, dy, heading = np.asarray(rectangles, float).T[:, :, None]
    corners = x + 1j * y + np.exp(1j * heading) * (dx * [1, -1, -1, 1] + 1j * dy * [1, 1, -1, -1]) / 2
    return shapely.polygons(np.stack([corners.real, corners.imag], 2))


def rectangles(count, seed=0, spread=6):
    rng = np.random.default_rng(seed)
    return rng.uniform([-spread, -spread, 0.1, 0.1, -7], [spread, spread, 6, 3, 7], (count, 5))


def test_areas_are_shapelys():
    a, b = rectangles(70), rectangles(90, seed=1)
    expected = shapely.area(shapely.intersection(polygons(a)[:, None], polygons(b)))
    np.testing.assert_allclose(boxes.overlap(a, b), expected, atol=1e-12)
    np.testing.assert_array_equal(boxes.overlap(a, b) > 0, expected > 0)
    np.testing.assert_allclose(boxes.overlap(a, b[:70], paired=True), expected.diagonal(), atol=1e-12)


@pytest.mark.parametrize("far", [0, 4e6])
@pytest.mark.parametrize(
    ("a", "b", "area"),
    [
        ((1, 2, 4, 2, 0.7), (1, 2, 4, 2, 0.7), 8),
        ((1, 2, 4, 2, 0), (1, 2, 2, 4, np.pi / 2), 8),
        ((0, 0, 2, 2, 0), (2, 0, 2, 2, 0), 0),
        ((0, 0, 2, 2, 0), (2, 2, 2, 2, 0), 0),
        ((0, 0, 2, 2, 0), (1, 0, 2, 2, 0), 2),
        ((0, 0, 9, 9, 0.2), (1, 1, 2, 1, -1), 2),
        ((0, 0, 2, 2, 0), (0, 0, 0, 2, 0.3), 0),
        ((0, 0, 2, 2, 0), (0, 0, -1, -1, 0), 0),
        ((0, 0, 2, 2, 0), (0, 0, 1, 1, np.nan), 0),
        ((0, 0, 2, 2, 0), (0, 0, np.inf, 1, 0), 0),
    ],
)
def test_awkward_pairs_are_exact(a, b, area, far):
    both = np.float32([a, b]) + np.float32([far, -far, 0, 0, 0])
    assert boxes.overlap(both, both[::-1], paired=True).tolist() == [area, area]


@pytest.mark.parametrize("threshold", [0, 0.1, 0.6])
def test_nms_is_greedy_by_falling_score(threshold):
    given, scores = rectangles(300, spread=15), np.random.default_rng(0).integers(0, 40, 300)
    shapes, expected = polygons(given), []
    for row in sorted(range(300), key=lambda row: -scores[row]):
        shared = shapely.area(shapely.intersection(shapes[row], shapes[expected]))
        if not (shared / (shapes[row].area + shapely.area(shapes[expected]) - shared) > threshold).any():
            expected.append(row)
    assert boxes.nms(given, scores, threshold).tolist() == expected
    assert oddconv.torch.boxes.nms(torch.from_numpy(given), torch.from_numpy(scores), threshold).tolist() == expected


def test_nan_scores_come_last_and_nan_boxes_suppress_nothing():
    given, scores = (
        np.float32([[0, 0, 2, 2, 0], [np.nan] * 5, [0, 0, 2, 2, 0], [9, 9, 1, 1, 0]]),
        [np.nan, 3, 1, np.nan],
    )
    assert boxes.nms(given, scores, 0.5).tolist() == [1, 2, 3]
    assert oddconv.torch.boxes.nms(torch.from_numpy(given), torch.tensor(scores), 0.5).tolist() == [1, 2, 3]


def test_points_in_boxes():
    flat, points = rectangles(9), np.random.default_rng(0).uniform(-7, 7, (2500, 3))
    solid = np.column_stack([flat[:, :2], np.ones(9), flat[:, 2:4], np.full(9, 8), flat[:, 4]])
    expected = shapely.contains_xy(polygons(flat)[:, None], *points.T[:2]) & (abs(points[:, 2] - 1) <= 4)
    np.testing.assert_array_equal(boxes.contain(solid, points), expected, strict=True)
    np.testing.assert_array_equal(oddconv.torch.boxes.contain(*map(torch.from_numpy, (solid, points))), expected)
    assert boxes.contain([[0, 0, 0, 2, 2, 2, 0]], [[0, 0, 1], [1, 0, 0]]).tolist() == [[True, False]]


def test_bad_input():
    with pytest.raises(ValueError, match=r"b must have shape \(n, 5\)"):
        boxes.overlap(rectangles(2), np.zeros((2, 7)))
    with pytest.raises(ValueError, match="as many"):
        boxes.overlap(rectangles(2), rectangles(3), paired=True)
    with pytest.raises(ValueError, match="scores must have shape"):
        boxes.nms(rectangles(2), [1], 0.5)
    with pytest.raises(ValueError, match="threshold"):
        boxes.nms(rectangles(2), [1, 2], np.nan)
    with pytest.raises(ValueError, match="is on meta"):
        oddconv.torch.boxes.nms(torch.ones(2, 5), torch.ones(2, device="meta"), 0.5)


def own_area(batch):
    return oddconv.torch.boxes.overlap(*[torch.stack(batch)] * 2, paired=True)


def test_in_a_data_loader():
    given = torch.from_numpy(rectangles(8))
    own_area(list(given))
    areas = torch.cat(list(torch.utils.data.DataLoader(given, 4, num_workers=1, collate_fn=own_area)))
    torch.testing.assert_close(areas, given[:, 2] * given[:, 3])
