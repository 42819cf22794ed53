"""The kernels among threads, forks, interrupts, limits and very large arrays."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oddconv
from oddconv import sparse
from oddconv.base import cgroups
from oddconv.base.memory import address_of, memory_limit
from oddconv.kernels.cpu.runtime import buffers


def work(seed):
    rng = np.random.default_rng(seed)
    shapes = (1, 32, 40, 40), (1, 18, 40, 40), (32, 32, 3, 3)
    with oddconv.options(threads=2):
        return oddconv.deform_conv2d(*(rng.standard_normal(shape, np.float32) for shape in shapes), padding=1)


def test_several_python_threads():
    expected = [work(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(work, list(range(4)) * 10)), expected * 10)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork():
    expected = [work(seed) for seed in range(4)]
    with multiprocessing.get_context("fork").Pool(2) as children:
        np.testing.assert_array_equal(children.map_async(work, range(4)).get(120), expected)


def test_memory_is_reused_only_once_every_view_is_gone():
    buffers.release()
    first = buffers.empty((512, 512), np.float32)
    place, view = first.ctypes.data, first[3:].T
    assert address_of(first) == place
    del first
    assert not np.shares_memory(view, buffers.empty((512, 512), np.float32))
    del view
    assert buffers.empty((500, 512), np.float32).ctypes.data == place


def test_kept_memory_is_bounded():
    held = [buffers.empty((40 << 20,), np.uint8) for _ in range(10)]
    held.clear()
    assert 0 < sum(block.size for block in buffers._free) <= 256 << 20


def python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)
    assert done.returncode == 0, done.stderr[-2000:]


INTERRUPTED = """
import faulthandler, signal, numpy, oddconv
rng = numpy.random.default_rng(0)
operands = [rng.standard_normal(shape, "f4") for shape in [(1, 32, 14, 14), (1, 18, 14, 14), (32, 32, 3, 3)]]
expected = oddconv.deform_conv2d(*operands, padding=1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in rng.uniform(1e-5, 5e-4, 1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(200):
            oddconv.deform_conv2d(*operands, padding=1)
    except KeyboardInterrupt:
        pass
signal.setitimer(signal.ITIMER_REAL, 0)
faulthandler.dump_traceback_later(30, exit=True)
assert (oddconv.deform_conv2d(*operands, padding=1) == expected).all()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_after_ctrl_c_kernels_still_run_and_the_process_exits():
    python(INTERRUPTED, ODDCONV_THREADS="2")


FORKED_BEFORE_FIRST_USE = """
import faulthandler, os, torch, oddconv.torch
torch.set_num_threads(2)
torch.ones(2000, 1000).exp()  # starts OpenMP's threads, which a child does not inherit
x, offset, weight = torch.ones(1, 16, 40, 40), torch.zeros(1, 2, 40, 40), torch.ones(64, 16, 1, 1)
if os.fork() == 0:
    faulthandler.dump_traceback_later(120, exit=True)
    os._exit(int((oddconv.torch.deform_conv2d(x, offset, weight).numpy() != 16).any()))
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_first_use_in_a_child_of_a_process_that_ran_openmp():
    pytest.importorskip("torch")
    python(FORKED_BEFORE_FIRST_USE)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/7", {"jobs/memory.max": "5000", "jobs/7/memory.max": "max", "jobs/7/cpu.max": "250000 100000"}),
        ("0::/", {"memory.max": "5000", "cpu.max": "250000 100000"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 2 in a container", "version 1"],
)
def test_limits_of_control_groups(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    assert (set(cgroups.memory_limits()), set(cgroups.processor_limits())) == ({5000}, {3})


@pytest.mark.skipif(memory_limit() < 12 << 30, reason="needs 12 GiB of memory")
def test_features_over_2_gib():
    rows, channels = (1 << 19) + 9, 1024
    features = np.zeros((rows, channels), np.float32)
    features[-3:, -1] = 1, 10, 100
    x = sparse.coo_tensor([np.zeros(rows, int), np.arange(rows)], features, (1, rows, channels))
    out = sparse.conv(x, np.ones((3, channels, 1), np.float32), subm=True).values
    assert out[-4:, 0].tolist() == [1, 11, 111, 110]
    assert out.sum() == 233
