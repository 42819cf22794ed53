"""A whole detector, exported from one scan, gives PyTorch's boxes on others: loaded, converted and built."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import oddconv
from examples.export_detector import MAX_BOXES, Detector, export
from oddconv.io import simulate_scan
from oddconv.models.conversion import convert
from tests.native.support import Pair
from tests.pytorch.nets import needs_onnx_export

pytestmark = needs_onnx_export

FIRST = simulate_scan(0, beams=16, azimuths=512).points
OTHER = simulate_scan(1, beams=32, azimuths=1024).points
SCANS = {  # the points, and the fewest and the most boxes that show what the case is for
    "first": (FIRST, 10, MAX_BOXES),
    "more boxes than the limit": (OTHER, MAX_BOXES, MAX_BOXES),
    "fewer boxes than the limit": (OTHER[::20].copy(), 10, MAX_BOXES - 1),
    "lost returns": (np.where(np.arange(len(OTHER))[:, None] % 7, OTHER, np.nan), 10, MAX_BOXES),
    "one point": (np.array([[20, -20, -1, 0.5]], np.float32), 0, 5),
    "all out of range": (FIRST + 500, 0, 0),
    "empty": (FIRST[:0], 0, 0),
}


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    return Detector().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def path(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "detector.onnx"
    export(detector, torch.from_numpy(FIRST), str(path))
    return path


@pytest.fixture(scope="module", params=["loaded", "converted", "built"])
def run(request, path):
    """A function from feeds to boxes, scores and labels."""
    if request.param == "converted":
        session = onnxruntime.InferenceSession(convert(path))
        return lambda feeds: session.run(None, feeds)
    by_name = oddconv.load(path).run if request.param == "loaded" else Pair(path).assert_same_bits
    return lambda feeds: list(by_name(feeds).values())


def test_the_file_takes_points_and_gives_boxes(path):
    graph = onnx.load(path).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["points", "boxes", "scores", "labels"]
    assert {"Voxelize", "SparseConv", "RotatedNMS"} <= {node.op_type for node in graph.node}


@pytest.mark.parametrize("name", SCANS)
def test_any_scan_gives_pytorchs_boxes(detector, run, name):
    points, fewest, most = SCANS[name]
    expected = detector(torch.from_numpy(points))
    assert fewest <= len(expected[0]) <= most
    for found, wanted in zip(run({"points": points}), expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(found), wanted)
