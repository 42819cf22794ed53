"""A batch on a Ray instance that the command starts for itself, on loopback and with usage statistics off."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("ray") is None or sys.platform != "linux", reason="needs Ray, and Linux's /proc"
)


def busy_workers(ancestor):
    """Only among the descendants of our own command."""
    parents, busy = {}, []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if (process / "cmdline").read_bytes().startswith(b"ray::_work"):
                busy.append(int(process.name))

    def descends(pid):
        return pid == ancestor or (pid in parents and descends(parents[pid]))

    return list(filter(descends, busy))


def test_a_killed_worker_changes_no_result(command, upsampler):
    for index in range(60):
        np.save(f"in/large{index}.npy", np.random.default_rng(index).random((1, 2, 200, 200), np.float32))
    Path("in/broken.npy").write_bytes(b"not an array")
    command("run", "model.onnx", "in", "-o", "serial/", status=1)

    words = [sys.executable, "-m", "oddconv.cli", "run", "model.onnx", "in", "-o", "out/", "--ray"]
    with open("log", "w") as log, subprocess.Popen(words, stdout=log, stderr=log) as job:
        while job.poll() is None and not (workers := busy_workers(job.pid)):
            time.sleep(0.02)
        assert workers, Path("log").read_text()
        os.kill(workers[0], signal.SIGKILL)
    assert job.returncode == 1
    assert "66 written, 0 up to date, 1 failed" in Path("log").read_text()

    serial, on_ray = ({str(p.relative_to(f)): p for p in Path(f).rglob("*") if p.is_file()} for f in ("serial", "out"))
    assert on_ray.keys() == serial.keys()
    for name, path in on_ray.items():
        np.testing.assert_array_equal(np.load(path)["y"], np.load(serial[name])["y"])
    assert "0 written, 66 up to date" in command("run", "model.onnx", "in", "-o", "out/", status=1)
