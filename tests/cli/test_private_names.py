"""A Ray that has renamed the private names that keep our own instance on loopback. No instance is started."""

import os
from unittest import mock

import pytest


@pytest.fixture
def ray(monkeypatch):
    with mock.patch.dict(os.environ):  # importing Ray sets some variables
        ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=AssertionError("Ray must not be started")))
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    return ray


@pytest.mark.parametrize("name", ["ray_constants", "ray_constants.ENABLE_RAY_CLUSTER", "node.Node.start_api_server"])
def test_a_rename_names_the_version(command, upsampler, monkeypatch, ray, name):
    monkeypatch.delattr(f"ray._private.{name}")
    printed = command("run", "model.onnx", "in", "-o", "out/", "--ray", status=2)
    assert f"cannot keep Ray {ray.__version__} on loopback" in printed
    assert name.rpartition(".")[2] in printed


def test_a_ray_that_would_listen_outside_is_refused(command, upsampler, monkeypatch, ray):
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    assert "imported too early" in command("run", "model.onnx", "in", "-o", "out/", "--ray", status=2)
