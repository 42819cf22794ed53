"""Built models, run from a C++ program: against `oddconv.load`, against the converted graph, and from a cold start."""

import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
import torchvision
from torch import Tensor, nn

import oddconv.compat
import oddconv.torch.sparse
from benchmarks import runtimes
from benchmarks.networks import CenterNet, calibrated, voxel_backbone
from benchmarks.tables import OURS, Facts, Table, milliseconds
from benchmarks.timing import Call, check, race, wall_clock
from benchmarks.workloads import Voxels
from oddconv.base.checks import Array
from oddconv.dispatch.options import thread_count
from oddconv.models.conversion import convert
from oddconv.models.importers.importing import import_model
from oddconv.models.model import fuse
from oddconv.models.onnx_tools import graphs
from oddconv.native.building import build
from oddconv.native.targets import target_named

Feeds = dict[str, Array]  # in the model's order

_ORT = Path(__file__).parents[1] / ".venv-onnxruntime"
_TOLERANCE = 1e-3  # sixteen deformable layers in a row, each moving the next one's samples
_STARTS = 7
_SLOWEST_START = 0.1  # seconds more than ONNX Runtime's own


class Program(NamedTuple):
    """`native.cpp` with its arguments."""

    command: list[str]

    @classmethod
    def of(cls, model: Path, library: Path | None, turns: Sequence[Feeds]) -> "Program":
        """For a model in the folder that has the executable."""
        command = [model.with_name("native"), model, library or "-", thread_count()]
        for number, x in enumerate(x for feeds in turns for x in feeds.values()):
            x.tofile(file := model.with_suffix(f".input{number}"))
            command += file, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, *x.shape
        return cls([str(word) for word in command])

    @contextmanager
    def started(self) -> Iterator[Call]:
        """Gives a call that runs the model once, and returns the seconds by the program's own clock."""
        with subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def call(folder: str = "") -> float:
                print(folder, file=process.stdin, flush=True)
                return float(process.stdout.readline())

            yield call

    def outputs(self, like: Sequence[Array]) -> list[Array]:
        with tempfile.TemporaryDirectory() as folder, self.started() as call:
            call(folder)
            return [np.fromfile(Path(folder, str(i)), x.dtype).reshape(x.shape) for i, x in enumerate(like)]

    def first_result(self) -> float:
        """The median seconds from starting the process."""
        times = []
        for _ in range(_STARTS):
            start = time.perf_counter()
            with self.started() as call:
                call()
                times.append(time.perf_counter() - start)
        return statistics.median(times)


def built_program(path: Path, turns: Sequence[Feeds]) -> Program:
    built = build(path, target_named(None))
    assert not built.lowered, built.lowered
    path.with_suffix(".built").write_bytes(built.model)
    path.with_suffix(".so").write_bytes(built.library)
    return Program.of(path.with_suffix(".built"), path.with_suffix(".so"), turns)


def _converted(path: Path, turns: Sequence[Feeds]) -> Program:
    path.with_suffix(".converted").write_bytes(convert(path))
    return Program.of(path.with_suffix(".converted"), None, turns)


def _results(path: Path, feeds: Feeds) -> list[Array]:
    return list(oddconv.load(path).run(feeds).values())


def _check_bits(path: Path, program: Program, feeds: Feeds) -> None:
    expected = _results(path, feeds)
    for found, wanted in zip(program.outputs(expected), expected, strict=True):
        assert found.tobytes() == wanted.tobytes(), f"{path.name} gives other bits when it is built"


def _our_nodes_alone(path: Path, feeds: Feeds) -> tuple[Path, Feeds]:
    """A model of this one's dense nodes side by side, and what they read in it. Standard nodes may round otherwise."""
    model = onnx.load_from_string(graphs.serialize(fuse(import_model(path).model)[0]))
    graph = model.graph
    fixed = [node for node in graph.node if node.op_type == "Constant"]
    constants = {tensor.name for tensor in graph.initializer} | {node.output[0] for node in fixed}
    ours = [node for node in graph.node if node.domain == "oddconv"]
    reads = sorted({name for node in ours for name in node.input if name} - constants)

    def image(name: str, shape: Sequence[int | None] = (None,) * 4) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    def saved(nodes: Any, inputs: Any, outputs: Sequence[str]) -> Path:
        part = onnx.helper.make_graph(nodes, "part", inputs, list(map(image, outputs)), graph.initializer)
        onnx.save(onnx.helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version), file)
        return file

    file = path.with_name("alone.onnx")
    values = _results(saved(graph.node, graph.input, reads), feeds)
    for node in ours:
        node.output[0] += ".alone"
    inputs = [image(name, x.shape) for name, x in zip(reads, values, strict=True)]
    return saved([*fixed, *ours], inputs, [node.output[0] for node in ours]), dict(zip(reads, values, strict=True))


class _Backbone(nn.Module):
    def __init__(self, grid: list[int]) -> None:
        super().__init__()
        self.grid = grid
        self.layers = voxel_backbone(oddconv.torch.sparse)

    def forward(self, features: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        out = self.layers(oddconv.torch.sparse.SparseConvTensor(features, indices, self.grid, 1))
        return out.features, out.indices


def _backbone(folder: Path, street: Voxels) -> tuple[Path, list[Feeds]]:
    """The exported model, and scans of which each has other sites than the last."""
    torch.manual_seed(0)
    example = torch.randn(len(street.indices), 4), street.indices
    model = calibrated(_Backbone(street.grid), *example)
    torch.onnx.export(model, example, path := folder / "backbone.onnx", verbose=False)
    return path, [{"features": example[0].numpy(), "indices": street.shifted(steps).numpy()} for steps in range(8)]


def _centernet(folder: Path) -> tuple[Path, list[Feeds]]:
    torch.manual_seed(0)
    image = torch.randn(1, 3, 512, 512)
    model = calibrated(CenterNet(torchvision.ops), image)
    oddconv.compat.install()
    try:
        torch.onnx.export(model, (image,), path := folder / "centernet.onnx", input_names=["image"], verbose=False)
    finally:
        oddconv.compat.uninstall()
    return path, [{"image": image.numpy()}]


def _against_load(path: Path, built: Program, turns: Sequence[Feeds]) -> dict[str, float]:
    model = oddconv.load(path)
    feeds = itertools.cycle(turns)
    with built.started() as ours:
        calls = {OURS: ours, "oddconv.load": lambda: wall_clock(lambda: model.run(next(feeds)))}
        return race(calls, clock=lambda call: call())


def _bare_start(folder: Path) -> float:
    """What ONNX Runtime needs for the result of one `Relu`."""
    feeds = {"x": np.zeros((1, 1, 1, 1), np.float32)}
    onnx.save(runtimes.one_node("Relu", feeds, ()), folder / "relu.onnx")
    return Program.of(folder / "relu.onnx", None, [feeds]).first_result()


def compile_program(folder: Path) -> bool:
    """Put `native.cpp`'s executable into the folder, or say why not and return False."""
    if not _ORT.exists() or not shutil.which("c++"):
        print("The built library's tables need c++, and the headers that make bench fetches", file=sys.stderr)
        return False
    runtime = f"-I{_ORT}/include", f"-L{_ORT}/lib", f"-Wl,-rpath,{_ORT}/lib", "-lonnxruntime"
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", "-std=c++17", "-O2", source, "-o", folder / "native", *runtime], check=True)
    return True


def run(street: Voxels) -> Iterator[Table | Facts]:
    with tempfile.TemporaryDirectory() as scratch:
        if compile_program(Path(scratch)):
            yield from _tables(Path(scratch), street)


def _tables(folder: Path, street: Voxels) -> Iterator[Table | Facts]:
    models = {f"SECOND's backbone, {street.name}": _backbone(folder, street), "CenterNet DLA-34": _centernet(folder)}
    level = Table("Built library, from C++", 1)
    faster = Table("Built library, against the converted graph", 10)
    starts = Facts(
        "Built library, from the start of a process to its first result",
        ["ms", OURS, "converted graph", "onnxruntime on one Relu", "more than that", "at most 100", "a later run"],
    )
    for label, (path, turns) in models.items():
        built = built_program(path, turns)
        converted = _converted(path, turns)
        expected = _results(path, turns[0])
        check(built.outputs(expected), converted.outputs(expected), _TOLERANCE)
        if "indices" in turns[0]:
            _check_bits(path, built, turns[0])
            with built.started() as ours, converted.started() as theirs:
                faster.add(label, race({OURS: ours, "converted graph": theirs}, clock=lambda call: call()))
        else:
            check(built.outputs(expected), expected, _TOLERANCE)
            alone, activations = _our_nodes_alone(path, turns[0])
            _check_bits(alone, built_program(alone, [activations]), activations)
        level.add(label, _against_load(path, built, turns))
        times = built.first_result(), converted.first_result(), _bare_start(folder)
        more = times[0] - times[2]
        verdict = "met" if more <= _SLOWEST_START else "missed"
        starts.rows.append([label, *map(milliseconds, (*times, more)), verdict, milliseconds(level.rows[label][OURS])])
    yield from (level, faster, starts)
