import pickle

import numpy as np
import pytest

from oddconv.io import Scan, simulate_scan


def test_a_seed_fixes_the_scan():
    first, again, other = (simulate_scan(seed, beams=8, azimuths=90).points for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("height", [0.8, 2.4])
def test_the_sensor_is_the_one_asked_for(height):
    points, ground = simulate_scan(3, beams=5, azimuths=360, elevation=(-40, 0), sensor_height=height)
    distance = np.hypot(points[:, 0], points[:, 1])
    angles = np.degrees(np.arctan2(points[:, 2], distance))
    assert set(angles[~ground].round(2)) <= {-40, -30, -20, -10, 0}
    assert np.median(points[ground & (distance < 3.5), 2]) == pytest.approx(-height, abs=0.1)


def test_the_default_is_as_dense_as_a_kitti_scan():
    points, ground = simulate_scan()
    assert 115_000 < len(points) < 130_000
    assert 75_000 < len(np.unique(np.floor(points[:, :3] / 0.05) @ [1, 2.0**14, 2.0**28])) < 100_000
    assert 0.4 < ground.mean() < 0.7


def test_an_impossible_sensor_is_refused():
    with pytest.raises(ValueError, match="beams"):
        simulate_scan(beams=0)


def test_a_scan_pickled_by_the_first_release_opens():
    stored = b"\x80\x02coddconv.io.lidar\nScan\n]K\x01a]\x88a\x86\x81."
    scan = pickle.loads(stored)
    assert (type(scan), scan.points, scan.ground) == (Scan, [1], [True])
