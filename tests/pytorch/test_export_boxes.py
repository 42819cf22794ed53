"""Box overlap and rotated NMS export with the number of boxes free, and give PyTorch's results on other boxes."""

import importlib
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import oddconv
import oddconv.compat
from oddconv.models.conversion import convert
from oddconv.torch import boxes

pytestmark = pytest.mark.skipif(not hasattr(torch.onnx, "ops"), reason="exporting needs PyTorch 2.8")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, box7, others, scores):
        return self.function(box7, others, scores)


def flat(box7):
    return torch.cat([box7[:, :2], box7[:, 3:5], box7[:, 6:]], 1)


def scene(count, other_count):
    """Crowded boxes, some of them empty or not finite, and scores with ties, NaN and both infinities."""
    rng = np.random.default_rng(count)
    box7, others = (rng.uniform([-6, -6, 0, 1, 1, 1, -4], [6, 6, 1, 5, 3, 2, 4], (n, 7)) for n in (count, other_count))
    box7[5::11, 3] = 0
    box7[6::11, 0] = np.nan
    box7[7::11, 6] = np.inf
    scores = rng.choice([0.1, 0.5, 0.7, 0.9, np.nan, np.inf, -np.inf], count)
    return {"box7": box7.astype("f"), "others": others.astype("f"), "scores": scores.astype("f")}


def check_export(folder, function, counts):
    path = folder / "boxes.onnx"
    free = {0: torch.export.Dim.DYNAMIC}
    example = tuple(map(torch.from_numpy, scene(9, 4).values()))
    torch.onnx.export(Calls(function).eval(), example, path, dynamo=True, dynamic_shapes=[free] * 3, verbose=False)
    assert {"BoxOverlap", "RotatedNMS"} <= {node.op_type for node in onnx.load(path).graph.node}
    loaded = oddconv.load(path)
    plain = onnxruntime.InferenceSession(convert(path))
    for count, other_count in counts:
        feeds = scene(count, other_count)
        expected = function(*map(torch.from_numpy, feeds.values()))
        for found in (loaded.run(feeds).values(), plain.run(None, feeds)):
            for got, wanted in zip(found, expected, strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.numpy().dtype)
                np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.fixture
def _served():
    oddconv.compat.install()
    yield
    oddconv.compat.uninstall()


def test_our_functions(tmp_path):
    def calls(box7, others, scores):
        good = scores > 0.3
        return (
            boxes.nms(flat(box7), scores, 0.1),
            boxes.nms(flat(box7)[good], scores[good], 0.2),
            boxes.overlap(flat(box7), flat(others)),
            boxes.overlap(flat(box7), flat(box7) + 0.25, paired=True),
        )

    check_export(tmp_path, calls, [(0, 0), (0, 3), (1, 0), (1, 1), (150, 20)])


@pytest.mark.usefixtures("_served")
def test_mmcv(tmp_path):
    ops = pytest.importorskip("mmcv.ops")

    def calls(box7, others, scores):
        good = ~(scores < 0.3)
        return (
            *ops.nms_rotated(flat(box7)[good], scores[good], 0.1, clockwise=False),
            ops.nms3d(box7[good], scores[good], 0.2),
            ops.nms3d_normal(box7, scores, 0.2),
            ops.box_iou_rotated(flat(box7), flat(others)),
            ops.box_iou_rotated(flat(box7), flat(box7) + 0.25, "iof", aligned=True),
            ops.boxes_overlap_bev(box7, others),
            ops.boxes_iou3d(box7, others),
        )

    check_export(tmp_path, calls, [(2, 0), (3, 1), (150, 20)])
    nothing = oddconv.load(tmp_path / "boxes.onnx").run(scene(0, 2))
    assert [x.shape for x in nothing.values()] == [(0, 6), (0,), (0,), (0,), (0, 2), (0,), (0, 2), (0, 2)]


@pytest.mark.usefixtures("_served")
def test_openpcdet(tmp_path, monkeypatch):
    package = tmp_path / "pcdet" / "ops" / "iou3d_nms"
    package.mkdir(parents=True)
    for folder in (package, *package.parents[:2]):
        (folder / "__init__.py").touch()
    (package / "iou3d_nms_utils.py").write_text("from . import iou3d_nms_cuda\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        utils = importlib.import_module("pcdet.ops.iou3d_nms.iou3d_nms_utils")
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == "pcdet"]:
            del sys.modules[name]

    def calls(box7, others, scores):
        return (
            utils.nms_gpu(box7, scores, 0.1, pre_maxsize=40, NMS_TYPE="nms_gpu")[0],
            utils.nms_normal_gpu(box7, scores, 0.1)[0],
            utils.boxes_iou_bev(box7, others),
        )

    box7, others, scores = map(torch.from_numpy, scene(150, 20).values())
    order = scores.sort(descending=True, stable=True).indices[:40]
    keep = torch.empty(40, dtype=torch.int64)
    count = utils.iou3d_nms_cuda.nms_gpu(box7[order], keep, 0.1)
    assert calls(box7, others, scores)[0].tolist() == order[keep[:count]].tolist()
    check_export(tmp_path, calls, [(0, 2), (1, 1), (150, 20)])
