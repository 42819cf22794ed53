"""How time and memory grow with size, and what starting up costs."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import oddconv
from benchmarks.tables import Facts
from benchmarks.timing import Call, race
from benchmarks.workloads import Deformable, Transposed, Voxels
from oddconv import sparse
from oddconv.kernels.cpu.runtime import buffers

_FIRST_CALLS = {
    "deformable": "oddconv.deform_conv2d(f(1, 64, 32, 32), f(1, 18, 32, 32), f(64, 64, 3, 3), padding=1)",
    "sparse": "oddconv.sparse.conv3d(oddconv.sparse.from_dense(f(1, 8, 8, 8, 16), 4), f(3, 3, 3, 16, 16), subm=True)",
    "transposed": "oddconv.depthwise_conv_transpose2d(f(1, 64, 32, 32), f(64, 1, 4, 4), stride=2)",
}


def deformable(shape: Deformable, backward: bool = False) -> Call:
    x, offset, weight, bias, mask = (tensor.numpy() for tensor in shape.tensors())
    if not backward:
        return lambda: oddconv.deform_conv2d(x, offset, weight, bias, mask=mask, padding=1)
    grad = np.ones((1, shape.out_channels, *shape.out_size), np.float32)
    return lambda: oddconv.deform_conv2d_grad(grad, x, offset, weight, bias, mask=mask, padding=1)


def transposed(shape: Transposed, batch: int = 1) -> Call:
    x, weight = (tensor.numpy() for tensor in shape.tensors(batch))
    return lambda: oddconv.depthwise_conv_transpose2d(x, weight, stride=shape.stride, padding=shape.stride // 2)


def _sparse(voxels: Voxels) -> Call:
    indices, shape = voxels.indices.numpy().T, (int(voxels.indices[-1, 0]) + 1, *voxels.grid, 64)
    features, weight = np.ones((indices.shape[1], 64), np.float32), np.ones((3, 3, 3, 64, 64), np.float32)
    return lambda: sparse.conv3d(sparse.coo_tensor(indices, features, shape), weight, subm=True)


def _peak_bytes(call: Call) -> int:
    """In a new thread, which has no scratch memory from earlier calls."""
    call()
    buffers.release()
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call).result()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _scaling(street: Voxels) -> Facts:
    header = ["", "time at 10x the size (at most 12)", "memory at 10x (at most 12)"]
    workloads: dict[str, Callable[[int], Call]] = {
        "Deformable forward, 128 channels": lambda n: deformable(Deformable(128, 128, 50 * n, 152)),
        "Deformable backward, 128 channels": lambda n: deformable(Deformable(128, 128, 50 * n, 152), backward=True),
        "Sparse layer, rulebook built, 64 channels": lambda n: _sparse(street.batched(n)),
        "Transposed forward, 64 channels at 128x128": lambda n: transposed(Transposed(64, 128, 2), n),
    }
    facts = Facts("Scaling", header)
    for name, make in workloads.items():
        small, large = make(1), make(10)
        t = race({"small": small, "large": large})
        ratios = t["large"] / t["small"], _peak_bytes(large) / _peak_bytes(small)
        facts.rows.append([name, *(f"{ratio:.2f}" for ratio in ratios)])
    return facts


def _extra_memory() -> Facts:
    facts = Facts("Memory of a deformable call, beyond its output and one copy of its input", ["", "KiB"])
    for side in (64, 128, 256, 512):
        shape = Deformable(64, 64, side, side)
        facts.rows.append([str(shape), f"{(_peak_bytes(deformable(shape)) - 2 * 64 * side**2 * 4) / 1024:,.0f}"])
    return facts


def _process(code: str, cache: str, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "ODDCONV_CACHE_DIR": cache})
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _start_up() -> Facts:
    facts = Facts("Start-up, in a new process", ["", "measured", "at most"])
    ratio = _process("import oddconv", "", 15) / _process("import numpy", "", 15)
    facts.rows.append(["`import oddconv` over `import numpy`", f"{ratio:.2f}x", "2x"])
    for name, call in _FIRST_CALLS.items():
        code = f"import numpy, oddconv; f = lambda *shape: numpy.ones(shape, 'float32'); {call}"
        with tempfile.TemporaryDirectory() as cache:
            facts.rows.append([f"First {name} result, empty cache", f"{_process(code, cache, 1):.1f} s", "10 s"])
            facts.rows.append([f"First {name} result, warm cache", f"{_process(code, cache, 5):.2f} s", "2 s"])
    return facts


def run(street: Voxels) -> Iterator[Facts]:
    yield _scaling(street)
    yield _extra_memory()
    yield _start_up()
