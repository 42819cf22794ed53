"""KITTI's rotated IoU, against Shapely's polygons."""

import importlib
import sys

import numpy as np
import pytest

from oddconv.compat.libraries import kitti

shapely = pytest.importorskip("shapely")


def polygon(x, y, dx, dy, angle):
    """KITTI's angle runs clockwise."""
    upright = shapely.box(x - dx / 2, y - dy / 2, x + dx / 2, y + dy / 2)
    return importlib.import_module("shapely.affinity").rotate(upright, -angle, use_radians=True)


@pytest.mark.parametrize("criterion", [-1, 0, 1, 2])
def test_each_criterion(criterion):
    rectangles = np.random.default_rng(0).uniform([0, 0, 1, 1, -4], [4, 4, 5, 2, 4], (12, 5))
    boxes, queries = rectangles[:7], rectangles[4:]  # three are identical

    def ratio(a, b):
        return (a & b).area / {-1: (a | b).area, 0: b.area, 1: a.area, 2: 1}[criterion]

    found = kitti.rotate_iou_gpu_eval(boxes, queries, criterion)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, [[ratio(polygon(*a), polygon(*b)) for b in queries] for a in boxes], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_no_boxes_and_the_placeholders_of_dont_care_regions():
    boxes = np.array([[-1000, -1000, -1, -1, -10], [0, 0, 0, 0, 0.0]])
    assert kitti.rotate_iou_gpu_eval(boxes, boxes).tolist() == [[0, 0], [0, 0]]
    assert kitti.rotate_iou_gpu_eval(boxes[:0], boxes).shape == (0, 2)
    with pytest.raises(ValueError, match=r"query_boxes must have shape \(n, 5\)"):
        kitti.rotate_iou_gpu_eval(boxes, boxes[:, :4])


@pytest.mark.parametrize("name", kitti.MODULES)
def test_it_takes_the_place_of_the_clients_file(name, installed, tmp_path, monkeypatch):
    path = tmp_path / f"{name.replace('.', '/')}.py"
    path.parent.mkdir(parents=True)
    path.write_text("raise RuntimeError('no GPU')")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert importlib.import_module(name).rotate_iou_gpu_eval is kitti.rotate_iou_gpu_eval
    finally:
        for loaded in [loaded for loaded in sys.modules if f"{name}.".startswith(f"{loaded}.")]:
            del sys.modules[loaded]
