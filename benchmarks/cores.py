"""What predicts the speed on many cores: the serial share of a call, and the tasks in its long launches."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import oddconv
from benchmarks import deformable, sparse, transposed
from benchmarks.tables import OURS, Facts
from benchmarks.timing import Call, race, wall_clock
from benchmarks.workloads import DEFORMABLE, TRANSPOSED, Voxels
from oddconv.kernels.cpu.runtime import threads

_MANY = 32  # threads
_LONG = 1e-3  # seconds on one thread


class _Launch(NamedTuple):
    tasks: int
    seconds: float


def _on(count: int, call: Call) -> Call:
    def limited() -> None:
        with oddconv.options(threads=count):
            call()

    return limited


def _launches(call: Call) -> tuple[float, list[_Launch]]:
    """The call's time, and its launches."""
    launches, share = [], threads.share

    def timed(function: Any, block: Any, tasks: int, *rest: Any) -> None:
        start = time.perf_counter()
        share(function, block, tasks, *rest)
        launches.append(_Launch(tasks, time.perf_counter() - start))

    call()
    with mock.patch.object(threads, "share", timed):
        return wall_clock(call), launches


def _row(label: str, call: Call) -> list[str]:
    """PyTorch keeps to one thread, so its own work between our launches counts as serial."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runs = [_launches(call) for _ in range(7)]
        _, among_many = _launches(_on(_MANY, call))
    finally:
        torch.set_num_threads(count)
    serial = [1 - sum(each.seconds for each in launches if each.tasks > 1) / total for total, launches in runs]
    seconds = [statistics.median(each.seconds for each in same) for same in zip(*(run[1] for run in runs), strict=True)]
    long = [each.tasks for each, alone in zip(among_many, seconds, strict=True) if alone > _LONG]
    times = race({"one": _on(1, call), "two": _on(2, call)})
    return [label, f"{statistics.median(serial):.1%}", str(min(long, default="")), f"{times['one'] / times['two']:.2f}"]


def _workloads(street: Voxels) -> Iterator[tuple[str, Call]]:
    ours, found = deformable.FUNCTIONS[OURS], sparse.libraries()
    for shape in DEFORMABLE:
        tensors = shape.tensors()
        yield f"Deformable forward, {shape}", partial(deformable.forward, ours, shape, tensors)
        yield f"Deformable, both passes, {shape}", deformable.training_step(ours, shape, tensors)
    for channels in (16, 64):
        features = torch.randn(len(street.indices), channels)
        yield f"Sparse layer, rulebook built, {channels} channels", sparse.layer(found, street, features, False)[OURS]
    yield "Sparse network, inference", sparse.network(found, street, torch.empty(0))[0][OURS]
    size = TRANSPOSED[0]
    for passes, backward in (("forward", False), ("both passes", True)):
        yield f"Transposed, {passes}, {size}", transposed.in_pytorch(size, size.tensors(), "NCHW", backward)[OURS]


def run(street: Voxels) -> Iterator[Facts]:
    header = ["", "serial share (at most 5%)", "fewest tasks (at least 32)", "2 threads over 1 (at least 1.8)"]
    yield Facts("Many cores", header, [_row(label, call) for label, call in _workloads(street)])
