"""Exports each case as a program of its own, and runs the saved file in Paddle on every feed."""

import contextlib
import inspect
import io
import re
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import paddle

from tools.paddle_fixtures import inputs
from tools.paddle_fixtures.cases import CASES, Case

RELEASE = tuple(map(int, paddle.__version__.split(".")[:2]))
COMPLETE = ((2, 6), (3, 3))  # the releases between keep only the cases that match CHANGED
CHANGED = re.compile(r'round\(|hardshrink|1e-9|"nearest", "|linear", data_format="NC|strided_slice|:-1\]')
REFUSALS = (AssertionError, AttributeError, IndexError, OSError, RuntimeError, TypeError, ValueError)


def write_archive(target: Path) -> None:
    """A folder for each case and dtype that Paddle takes. Its file `label` says which."""
    paddle.enable_static()
    chosen = [case for case in CASES if case.since <= RELEASE and (RELEASE in COMPLETE or CHANGED.search(case.label))]
    with tarfile.open(target / f"cases_{RELEASE[0]}.{RELEASE[1]}.tar.xz", "w:xz") as archive:
        for number, case in enumerate(chosen):
            exports = {dtype: files for dtype in case.dtypes if (files := _first_that_runs(case, dtype))}
            if not exports:
                print("Paddle refuses", case.label)
            for dtype, files in exports.items():
                for name, content in sorted({**files, "label": f"{dtype} {case.label}".encode()}.items()):
                    member = tarfile.TarInfo(f"{number}_{dtype}/{name}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def _first_that_runs(case: Case, dtype: str) -> dict[str, bytes] | None:
    """Sizes are free for Paddle 3 and fixed for Paddle 2, so that both are tested, or else whichever Paddle takes."""
    for free in (RELEASE >= (3, 0), RELEASE < (3, 0)):
        with contextlib.suppress(*REFUSALS):
            files = export(case, dtype, free)
            if any(name.endswith(".npz") for name in files):
                return files
    return None


def export(case: Case, dtype: str, free: bool) -> dict[str, bytes]:
    """The model's files, and an .npz of inputs and outputs for each feed that Paddle takes."""
    names = list(inspect.signature(case.function).parameters)
    feeds = {
        label: {name: inputs.make(name, np.dtype(dtype), feed) for name in names}
        for label, feed in inputs.FEEDS.items()
    }
    executor = paddle.static.Executor(paddle.CPUPlace())
    with tempfile.TemporaryDirectory() as folder, paddle.static.scope_guard(paddle.static.Scope()):
        _save(case, feeds["tied"], free, executor, f"{folder}/model")
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        if "model.pdmodel" in files:
            files["model.pdmodel"] = without_call_stacks(files["model.pdmodel"])
        program, used, fetches = paddle.static.load_inference_model(f"{folder}/model", executor)
        seen = set()
        for label, arrays in feeds.items():
            content = tuple((array.shape, array.tobytes()) for array in arrays.values())
            if content in seen or not (free or all(arrays[name].shape == feeds["tied"][name].shape for name in names)):
                continue
            seen.add(content)
            given = {name: arrays[name] for name in used}
            with contextlib.suppress(*REFUSALS):
                copies = {name: array.copy() for name, array in given.items()}
                outputs = executor.run(program, copies, fetches, return_numpy=False)  # which takes no lists of boxes
                np.savez(stream := io.BytesIO(), *map(np.array, outputs), **given)
                files[f"{label}.npz"] = stream.getvalue()
    return files


def _save(case: Case, example: dict[str, np.ndarray], free: bool, executor: paddle.static.Executor, stem: str) -> None:
    program, startup = paddle.static.Program(), paddle.static.Program()
    paddle.seed(0)
    with paddle.static.program_guard(program, startup), paddle.utils.unique_name.guard():
        given = [
            paddle.static.data(name, inputs.free_shape(name, array) if free else array.shape, array.dtype.name)
            for name, array in example.items()
        ]
        results = paddle.utils.flatten(case.function(*given))
        executor.run(startup)
        paddle.static.save_inference_model(stem, given, results, executor, program=program)


def without_call_stacks(stored: bytes) -> bytes:
    """They hold the paths of the machine that made the file."""
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(stored)
    for attribute in (attribute for block in program.blocks for op in block.ops for attribute in op.attrs):
        if attribute.name == "op_callstack":
            del attribute.strings[:]
    return program.SerializeToString()
