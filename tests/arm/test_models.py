"""Whole models on Arm: loaded in Python, and as libraries that this machine builds for an Arm onnxruntime."""

import numpy as np
import onnxruntime
import pytest
import torch

import oddconv
from examples.export_detector import Detector, export
from oddconv.cli import main
from oddconv.cli.demo.ground import MODEL
from oddconv.io import Cloud, VoxelSettings, simulate_scan
from oddconv.io.cloud import named_columns
from oddconv.models.conversion import convert
from tests.arm import inside
from tests.arm.loops import DENSE
from tests.native import dense_cases


def built(path, capsys):
    """The folder that the command writes. Every one of our nodes is in its library."""
    folder = path.with_suffix(".built")
    assert main(["build", str(path), "-o", str(folder), "--target", "aarch64"]) == 0
    assert "standard ONNX" not in capsys.readouterr().err
    return folder


def in_standard_onnx(path):
    """A function from feeds to outputs, in which no kernel of ours has a part."""
    session = onnxruntime.InferenceSession(convert(path))
    return lambda feeds: dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_same_outputs(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        scale = np.abs(value).max(initial=0)
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-5 * scale, err_msg=name, strict=True)


def test_the_demos_model_finds_the_ground(arm):
    points, ground = simulate_scan(2_000_000, beams=16, azimuths=512)
    cloud = Cloud.of(named_columns(points))
    features, indices, voxel_of_point = VoxelSettings.from_metadata(oddconv.load(MODEL).metadata).apply(cloud)
    feeds = {"features": features.astype(np.float32), "indices": indices}
    found = arm(inside.run_model, MODEL, feeds)
    assert_same_outputs(found, in_standard_onnx(MODEL)(feeds))
    assert ((found["obstacle"][voxel_of_point] <= 0) == ground).mean() > 0.9


def test_a_library_of_dense_nodes(arm, tmp_path, capsys):
    path = dense_cases.save(tmp_path / "dense.onnx", DENSE)
    folder = built(path, capsys)
    source = in_standard_onnx(path)
    for batch, size in [(1, (1, 2, 1)), (2, (9, 17, 3))]:
        feeds = dense_cases.feeds(DENSE, batch, size)
        assert_same_outputs(arm(inside.run_library, folder, feeds), source(feeds))

    feeds["deformable.offset"] = feeds["deformable.offset"][..., 1:]
    with pytest.raises(pytest.fail.Exception, match=r"node 'deformable' \(DeformConv\): offset must have shape"):
        arm(inside.run_library, folder, feeds)


def by_place(boxes, scores, labels):
    """Scores that differ only by rounding may come in either order, so boxes are compared by their places."""
    order = (boxes[:, 0] + 100 * boxes[:, 1]).argsort()
    return boxes[order], scores[order], labels[order]


def test_a_detectors_library_gives_pytorchs_boxes(arm, tmp_path, capsys):
    """It has voxelising, rulebook, sparse and NMS nodes."""
    torch.manual_seed(0)
    detector = Detector().eval().requires_grad_(False)
    path = tmp_path / "detector.onnx"
    export(detector, torch.from_numpy(simulate_scan(0, beams=16, azimuths=512).points), str(path))
    folder = built(path, capsys)
    scan = simulate_scan(1, beams=32, azimuths=1024).points
    for points, fewest in [(scan, 10), (scan[::20].copy(), 10), (scan[:0], 0)]:
        expected = detector(torch.from_numpy(points))
        assert len(expected[0]) >= fewest
        found = [torch.from_numpy(each) for each in arm(inside.run_library, folder, {"points": points}).values()]
        torch.testing.assert_close(found[1], expected[1])
        torch.testing.assert_close(by_place(*found), by_place(*expected))
