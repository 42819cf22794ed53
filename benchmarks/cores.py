"""What predicts the speed on many cores: the serial share of a call, and the tasks in its long launches."""

import functools
import statistics
from collections.abc import Iterator
from unittest import mock

import torch

from benchmarks import deformable, launches, sparse, transposed
from benchmarks.tables import OURS, Facts
from benchmarks.timing import Call, on_threads, race, wall_clock
from benchmarks.workloads import DEFORMABLE, TRANSPOSED, Voxels
from oddconv.kernels.cpu.runtime import threads

_MANY = 32  # threads
_WARM = 9  # calls, by which a network has met each of its scans
_RUNS = 9
_LONG = 1e-3  # seconds on one thread


def _timed_launches(call: Call) -> list[tuple[float, list[launches.Launch]]]:
    """Some calls' times on one thread, each with its launches."""
    with launches.logged():
        return [(wall_clock(call), launches.taken()) for _ in range(_WARM + _RUNS)][_WARM:]


def _task_counts(call: Call) -> list[int]:
    """Of each launch in a call."""
    with mock.patch.object(threads, "PATIENCE", 0), mock.patch.object(threads, "share", wraps=threads.share) as share:
        call()
    return [each.args[2] for each in share.call_args_list]


def _row(label: str, call: Call) -> list[str]:
    """PyTorch keeps to one thread, so its own work between our launches counts as serial."""
    with sparse.one_thread():
        runs = _timed_launches(call)
        among_many = _task_counts(on_threads(_MANY, call))
    serial = [1 - sum(each.seconds for each in run if each.tasks > 1) / total for total, run in runs]
    seconds = [statistics.median(each.seconds for each in same) for same in zip(*(run[1] for run in runs), strict=True)]
    long = [tasks for tasks, alone in zip(among_many, seconds, strict=True) if alone > _LONG]
    times = race({"one": on_threads(1, call), "two": on_threads(2, call)})
    return [label, f"{statistics.median(serial):.1%}", str(min(long, default="")), f"{times['one'] / times['two']:.2f}"]


def _workloads(street: Voxels) -> Iterator[tuple[str, Call]]:
    ours, found = deformable.FUNCTIONS[OURS], sparse.libraries()
    for shape in DEFORMABLE:
        tensors = shape.tensors()
        yield f"Deformable forward, {shape}", functools.partial(deformable.forward, ours, shape, tensors)
        yield f"Deformable, both passes, {shape}", deformable.training_step(ours, shape, tensors)
    for channels in (16, 64):
        features = torch.randn(len(street.indices), channels)
        yield f"Sparse layer, rulebook built, {channels} channels", sparse.layer(found, street, features, False)[OURS]
    yield "Sparse network, inference", sparse.network(found, street, torch.empty(0)).inference[OURS]
    size = TRANSPOSED[0]
    for passes, backward in (("forward", False), ("both passes", True)):
        yield f"Transposed, {passes}, {size}", transposed.in_pytorch(size, size.tensors(), "NCHW", backward)[OURS]


def run(street: Voxels) -> Iterator[Facts]:
    header = ["", "serial share (at most 5%)", "fewest tasks (at least 32)", "2 threads over 1 (at least 1.8)"]
    yield Facts("Many cores", header, [_row(label, call) for label, call in _workloads(street)])
