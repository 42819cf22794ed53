"""Each kernel's share of what this machine can do: its multiply-add rate, or the rate at which it writes memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import limits
from benchmarks.tables import Facts
from benchmarks.timing import Call, race
from benchmarks.workloads import DEFORMABLE, OTHER_TRANSPOSED, SPARSE_CHANNELS, TRANSPOSED, Voxels
from oddconv import sparse
from oddconv.dispatch.options import team
from oddconv.kernels.cpu.compiler.native import Floats, Variant, registers
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import fma, load, store

_CHAINS, _STEPS, _TASKS = 12, 1 << 15, 64


class _Job(NamedTuple):
    values: Floats


def _multiply_add(v: Variant, job: _Job, index: int) -> None:
    """Enough independent sums, all in registers, to keep every multiplier busy."""
    values = job.values + index * _CHAINS * v.lanes
    factor = load(v, values)
    sums = registers(factor)
    for i in range(_CHAINS):
        sums[i] = load(v, values + i * v.lanes)
    for _ in range(_STEPS):
        for i in range(_CHAINS):
            sums[i] = fma(factor, factor, sums[i])
    for i in range(_CHAINS):
        store(values + i * v.lanes, sums[i])


def _against_multipliers(label: str, call: Call, multiply_adds: int) -> list[str]:
    v = plain(host(), "float32")
    job, most = _Job(np.zeros(_TASKS * _CHAINS * v.lanes, np.float32)), _TASKS * _STEPS * _CHAINS * v.lanes
    plan = Plan()
    plan.launch(_multiply_add, v, job, tasks=_TASKS, work=most)
    loop = Executor(plan)
    times = race({"kernel": call, "peak": lambda: loop(team(None))})
    rate, peak = 2e-9 * multiply_adds / times["kernel"], 2e-9 * most / times["peak"]
    return [label, f"{rate:.0f} GFLOP/s", f"{peak:.0f} GFLOP/s", f"{rate / peak:.0%}"]


def _against_memory(label: str, call: Call, written: int) -> list[str]:
    target = torch.ones(written // 4)
    times = race({"kernel": call, "peak": lambda: target.fill_(1)})
    rate, peak = (1e-9 * written / seconds for seconds in times.values())
    return [label, f"{rate:.0f} GB/s", f"{peak:.0f} GB/s", f"{rate / peak:.0%}"]


def _sparse_rows(street: Voxels, channels: int) -> Iterator[list[str]]:
    features = np.ones((len(street.indices), channels), np.float32)
    x = sparse.coo_tensor(street.indices.numpy().T, features, (1, *street.grid, channels))
    weight = np.ones((3, 3, 3, channels, channels), np.float32)
    work = int(sparse.rulebook(x, 3, subm=True).counter.sum()) * channels**2
    yield _against_multipliers(f"Sparse forward, {channels}", lambda: sparse.conv3d(x, weight, subm=True), work)
    yield _against_multipliers(
        f"Sparse backward, {channels}", lambda: sparse.conv3d_grad(x, x, weight, subm=True), 2 * work
    )


def run(street: Voxels) -> Iterator[Facts]:
    rows = []
    for shape in DEFORMABLE:
        for name, passes in (("forward", 1), ("backward", 2)):
            call = limits.deformable(shape, backward=passes == 2)
            rows.append(_against_multipliers(f"Deformable {name}, {shape}", call, passes * shape.multiply_adds))
    for channels in SPARSE_CHANNELS:
        rows += _sparse_rows(street, channels)
    for size in (*TRANSPOSED, OTHER_TRANSPOSED[0]):
        written = 4 * size.channels * (size.side * size.stride) ** 2
        rows.append(_against_memory(f"Transposed forward, {size}", limits.transposed(size), written))
    yield Facts("Share of the machine's peak", ["NumPy call, channels", "kernel", "peak", "share"], rows)
