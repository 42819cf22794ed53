"""The kernels among threads, forks, a damaged cache and very large arrays."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oddconv
from oddconv import sparse
from oddconv.kernels.cpu.runtime import buffers
from oddconv.ops.memory import address_of, memory_limit

FIRST_CALL = """
import logging, numpy, oddconv
logging.basicConfig(level=logging.INFO)
print(oddconv.depthwise_conv_transpose2d(numpy.ones((1, 1, 2, 2)), numpy.ones((1, 1, 2, 2))).sum())
"""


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


def compiles(cache):
    environment = {**os.environ, "ODDCONV_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True, env=environment)
    assert done.stdout == "16.0\n", done.stderr
    return done.stderr.count("compiling")


def test_the_cache_is_filled_used_and_repaired(tmp_path):
    assert [compiles(tmp_path), compiles(tmp_path)] == [1, 0]
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert [compiles(tmp_path), compiles(tmp_path)] == [1, 0]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache") == 1


@pytest.mark.skipif(memory_limit() < 12 << 30, reason="needs 12 GiB of memory")
def test_features_over_2_gib():
    rows, channels = (1 << 19) + 9, 1024
    features = np.zeros((rows, channels), np.float32)
    features[-3:, -1] = 1, 10, 100
    x = sparse.coo_tensor([np.zeros(rows, int), np.arange(rows)], features, (1, rows, channels))
    out = sparse.conv(x, np.ones((3, channels, 1), np.float32), subm=True).values
    assert out[-4:, 0].tolist() == [1, 11, 111, 110]
    assert out.sum() == 233
