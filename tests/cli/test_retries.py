"""How often a batch on Ray tries a file, with a stand-in for a Ray whose workers always die."""

import contextlib
from pathlib import Path
from unittest import mock

import pytest

from oddconv.cli import cluster


@pytest.mark.parametrize("death", ["OutOfMemoryError", "NodeDiedError"])
def test_a_file_whose_worker_dies_is_tried_three_more_times(command, upsampler, monkeypatch, death):
    exceptions = pytest.importorskip("ray.exceptions")
    ray = mock.Mock(exceptions=exceptions)
    submit = ray.remote.return_value.return_value.remote
    submit.side_effect = lambda *_: object()
    ray.wait.side_effect = lambda running: (running[:1], running[1:])
    ray.get.side_effect = getattr(exceptions, death)("killed")
    monkeypatch.setattr(cluster, "connected", lambda _: contextlib.nullcontext(ray))
    assert f"failed: in/a.npy: {death}" in command(
        "run", "model.onnx", "in/a.npy", "-o", "out/", "--ray=auto", status=1
    )
    assert submit.call_count == 4
    assert ray.remote.call_args.kwargs["max_retries"] == 0  # or Ray would add attempts of its own
    assert not Path("out/a.npz").exists()
