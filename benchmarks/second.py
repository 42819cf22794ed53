"""A whole LiDAR detector, from points to boxes: SECOND in PyTorch, loaded, and built."""

import importlib
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

import oddconv
from benchmarks import native, sparse
from benchmarks.networks import Second
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race, wall_clock
from oddconv.base.checks import Array
from oddconv.io import read_cloud, simulate_scan
from oddconv.torch.boxes import nms

_STEP = np.array([0, 0.05, 0, 0], np.float32)  # one voxel along y, which changes every strided rulebook


def _points(scan: Path | None) -> Array:
    """[n, 4]: the position, and the next column or zeros."""
    points = simulate_scan().points if scan is None else read_cloud(scan).points
    return np.pad(points, ((0, 0), (0, 1)))[:, :4].astype(np.float32)


def _detector(spconv: ModuleType) -> Second:
    """spconv has no NMS for tensors, so every contender has ours."""
    importlib.import_module(f"{spconv.__name__}.utils")
    return Second(spconv, nms).eval().requires_grad_(False)


def _in_pytorch(model: Second) -> Callable[[Array], Any]:
    return lambda points: model(torch.from_numpy(points))


def _check_boxes(found: Sequence[Any], expected: Sequence[Any]) -> None:
    """Rounding can swap boxes of nearly equal scores, so both are put in the order of their labels and x."""

    def in_order(boxes: Any, scores: Any, labels: Any) -> list[Array]:
        order = np.lexsort((np.asarray(boxes)[:, 0], np.asarray(labels)))
        return [np.asarray(x)[order] for x in (boxes, scores, labels)]

    check(in_order(*found), in_order(*expected))


def _timed(detect: Callable[[Array], Any], scans: Sequence[Array]) -> Call:
    """A call that takes the next scan, and returns its seconds."""
    turns = itertools.cycle(scans)
    return lambda: wall_clock(lambda: detect(next(turns)))


def run(scan: Path | None) -> Iterator[Table]:
    points = _points(scan)
    scans = [points + steps * _STEP for steps in range(8)]
    torch.manual_seed(0)
    models = {name: _detector(spconv) for name, spconv in sparse.libraries(spconv="spconv.pytorch").items()}
    ours = models[OURS].calibrate(torch.from_numpy(points))
    expected = ours(torch.from_numpy(points))
    for name in models.keys() - {OURS}:
        models[name].load_state_dict(ours.state_dict())
        with sparse.one_thread():
            _check_boxes(models[name](torch.from_numpy(points)), expected)
    calls = {name: _timed(_in_pytorch(model), scans) for name, model in models.items()}

    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "second.onnx")
        torch.onnx.export(
            ours, (torch.from_numpy(points[::2].copy()),), path, dynamic_shapes=({0: "n"},), verbose=False
        )
        loaded = oddconv.load(path)
        results = list(loaded.run({"points": points}).values())
        _check_boxes(results, expected)
        calls["loaded"] = _timed(lambda points: loaded.run({"points": points}), scans)
        if native.compile_program(path.parent):
            program = native.built_program(path, [{"points": points} for points in scans])
            _check_boxes(program.outputs(results), expected)
            calls["built"] = stack.enter_context(program.started())
        times = race(calls, clock=lambda call: call())

    label = f"{scan.name if scan else 'simulated scan'}, {len(points):,} points to {len(results[0])} boxes"
    yield Table("SECOND in PyTorch").add(label, {name: times[name] for name in models})
    yield Table("SECOND in oddconv.load").add(label, {OURS: times["loaded"], "PyTorch with our layers": times[OURS]})
    if "built" in times:
        yield Table("SECOND built, from C++").add(label, {OURS: times["built"], "oddconv.load": times["loaded"]})
