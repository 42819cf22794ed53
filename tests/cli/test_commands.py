"""`demo`, `inspect`, `convert`, `bench` and `doctor`."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oddconv.cli import main
from oddconv.cli.demo.ground import MODEL
from oddconv.io import read_cloud, simulate_scan
from oddconv.kernels.cases import tuned_kernels
from oddconv.kernels.cpu.transposed import planar
from tests.support import SHARED, needs_shared

VENDOR = """(float[1, 1, H, W] x, float[1, 3, H, W] offsets) => (float[1, 1, H, W] y) <float[1, 1, 1, 1] w = {2}>
    { y = DeformableConv2D<strides = [1], pads = [0]>(x, w, offsets) }"""


def labels(path="labels.ply"):
    cloud = read_cloud(Path(path))
    return cloud.points, cloud.points[:, cloud.fields.index("label")]


def test_the_demo_labels_a_scan_that_it_never_saw(command):
    points, ground = simulate_scan(2_000_000, beams=32)
    np.save("scan.npy", points)
    assert "trained on simulated scans only" in command("demo", "scan.npy", "-o", "out.ply")
    assert ((labels("out.ply")[1] == 0) == ground).mean() > 0.97
    assert Image.open("out.png").size == (1200, 900)
    assert MODEL.stat().st_size < 1e6


@needs_shared
@pytest.mark.parametrize(("name", "height"), [("kitti.bin", 1.73), ("nuscenes.pcd.bin", 1.84)])
def test_the_demo_finds_the_road_under_a_real_sensor(command, name, height):
    command("demo", SHARED / "clouds" / name)
    points, obstacle = labels()
    distance, above = np.hypot(points[:, 0], points[:, 1]), points[:, 2] + height
    near = (distance > 3) & (distance < 8)
    assert obstacle[near & (abs(above) < 0.1)].mean() < 0.03
    assert obstacle[near & (above > 1)].mean() > 0.97


@needs_shared
def test_the_backbone_has_openpcdets_voxel_counts(command):
    printed = command("demo", SHARED / "clouds" / "kitti_fov.bin", "--backbone")
    assert "random" in printed
    assert list(dict.fromkeys(re.findall(r"([\d,]+) +tiled", printed))) == [
        "13,092",
        "20,309",
        "12,361",
        "5,298",
        "4,236",
    ]


def test_the_backbone_on_a_simulated_scan(command):
    assert command("demo", "--backbone").count("tiled") == 12
    assert os.listdir() == []


def test_inspect(command, make_model, capsys):
    assert main(["inspect", make_model(VENDOR), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)  # with a cold cache, standard error has notices
    assert report["inputs"][0] == {"name": "x", "dtype": "float32", "shape": [1, 1, "H", "W"]}
    assert report["dialects"] == [{"dialect": "CANN", "op": "DeformableConv2D", "nodes": 1}]
    assert [step["kernel"] for step in report["steps"]] == ["depthwise"]
    assert "tiled scores 50" in command("inspect", "model.onnx")


def test_bench(command, make_model, upsampler):
    assert "times ours" in command("bench", "model.onnx", "in/a.npy", "--runs", 2)
    assert "cannot run this file" in command("bench", make_model(VENDOR), "--runs", 2)


def test_convert_checks_on_a_sample_and_spares_its_source(command, make_model):
    before = Path(make_model(VENDOR)).read_bytes()
    assert "unchecked" in command("convert", "model.onnx", "out.onnx")
    np.savez("inputs.npz", x=np.ones((1, 1, 2, 2), np.float32), offsets=np.full((1, 3, 2, 2), 0.5, np.float32))
    assert "matches the source" in command("convert", "model.onnx", "out.onnx")
    command("convert", "model.onnx", "model.onnx", status=2)
    assert Path("model.onnx").read_bytes() == before


def test_doctor_checks_every_kernel(command):
    printed = command("doctor")
    assert all(word in printed for word in ("processor", "vectors", "threads", "GPU", "cache folder", "extra ray"))
    assert len(re.findall(r" cpu +\w+ +ok", printed)) == len(list(tuned_kernels("cpu"))) > 16


def test_doctor_notices_a_wrong_kernel(command, monkeypatch):
    monkeypatch.setattr(planar.Phased, "reshape", lambda self, call: lambda _: np.zeros(call.problem.out_shape))
    assert re.search(r"phased +FAILED", command("doctor", status=1))


def test_warming_needs_a_cache(command, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ODDCONV_CACHE_DIR", "file/cache")
    assert "set ODDCONV_CACHE_DIR" in command("doctor", "--warm", status=2)
