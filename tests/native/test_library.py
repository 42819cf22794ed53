"""The library inside ONNX Runtime: wrong files, threads, leaks, and other versions of the runtime."""

import ctypes
import gc
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from tests.native.layers import image, two_layers
from tests.native.support import session_of

OLDEST_PYTHON = Path(__file__).parents[2] / ".venv-oldest/bin/python"
REFUSED = (Fail, RuntimeException)
MISFIT = {**image(), "offset": image(6, 4)["offset"]}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return two_layers(tmp_path_factory.mktemp("layers"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return two_layers(tmp_path_factory.mktemp("other"), seed=1)


def test_an_error_names_the_node_and_the_session_goes_on(pair):
    with pytest.raises(REFUSED, match=r"node 'first' .*offset must have shape \[1, 18, 6, 5\], got \[1, 18, 6, 4\]"):
        pair.run(MISFIT)
    pair.assert_same_bits(image())


def test_two_libraries_share_a_process_and_refuse_each_others_file(pair, other, tmp_path):
    results = [each.assert_same_bits(image())["y"] for each in (pair, other, pair)]
    assert not np.array_equal(*results[:2])
    shutil.copy(pair.folder / "model.onnx", tmp_path)
    shutil.copy(other.folder / "liboddconv.so", tmp_path)
    with pytest.raises(REFUSED, match="node 'first': this library was built for another model"):
        session_of(tmp_path)


def set_plan(number):
    return lambda graph, node: setattr(next(a for a in node.attribute if a.name == "plan"), "i", number)


def make_output_bytes(graph, node):
    graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8


def add_output(graph, node):
    node.output.append("extra")
    graph.output.append(onnx.helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, None))


def give_input(value):
    def edit(graph, node):
        graph.initializer.append(onnx.numpy_helper.from_array(value, "odd"))
        node.input[1] = "odd"

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_plan(2), "another model"),
        (set_plan(-1), "another model"),
        (lambda graph, node: node.ClearField("attribute"), "another model"),
        (lambda graph, node: node.input.pop(), "its inputs or outputs are not"),
        (add_output, "its inputs or outputs are not"),
        (make_output_bytes, "output 0 must have ONNX's type 1, got 2"),
        (give_input(np.zeros((1, 18, 6, 5), np.int8)), "offset must have ONNX's type 1, got 3"),
        (give_input(np.array(["text"], object)), "offset must have ONNX's type 1, got 8"),
        (give_input(np.zeros([1] * 12, np.float32)), "offset must have 4 axes, got 12"),
    ],
)
def test_an_edited_file_is_an_error(pair, tmp_path, edit, message):
    model = onnx.load(pair.folder / "model.onnx")
    edit(model.graph, next(node for node in model.graph.node if node.name == "second"))
    onnx.save(model, tmp_path / "model.onnx")
    shutil.copy(pair.folder / "liboddconv.so", tmp_path)
    with pytest.raises(REFUSED, match=f"oddconv: node 'second'.*{message}"):
        session_of(tmp_path).run(None, image())


@pytest.mark.parametrize("count", ["0", "-2", "two", "2x", "9" * 30])
def test_a_thread_count_that_is_none_is_refused(pair, monkeypatch, count):
    monkeypatch.setenv("ODDCONV_THREADS", count)
    with pytest.raises(REFUSED, match="ODDCONV_THREADS must be a count"):
        session_of(pair.folder)


@pytest.mark.parametrize(("seats", "pool"), [(1, 3), (7, 1), (4, 3)])
def test_threads_share_a_session(pair, monkeypatch, seats, pool):
    inputs = [image(90 + step, 120 - step) for step in range(4)]
    expected = [pair.loaded.run(each)["y"] for each in inputs]
    monkeypatch.setenv("ODDCONV_THREADS", str(seats))
    session = session_of(pair.folder, pool)
    with ThreadPoolExecutor(4) as threads:
        for turn, (found,) in enumerate(threads.map(lambda each: session.run(None, each), inputs * 6)):
            np.testing.assert_array_equal(found, expected[turn % 4])


class HeapReport(ctypes.Structure):
    _fields_ = (("_", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("__", ctypes.c_size_t * 2))
    _fields_ += (("used", ctypes.c_size_t), ("___", ctypes.c_size_t * 2))


def heap_bytes():
    report = ctypes.CFUNCTYPE(HeapReport)(("mallinfo2", ctypes.CDLL(None)))()
    return report.used + report.mapped


def test_ten_thousand_calls_leak_nothing(pair):
    settings = onnxruntime.SessionOptions()
    settings.enable_cpu_mem_arena = False  # which would hide a leak until it is full
    settings.log_severity_level = 4
    settings.register_custom_ops_library(str(pair.folder / "liboddconv.so"))
    session = onnxruntime.InferenceSession(str(pair.folder / "model.onnx"), settings)
    good = image()

    def calls(count):
        for _ in range(count):
            session.run(None, good)
            with pytest.raises(REFUSED):
                session.run(None, MISFIT)
        gc.collect()
        return heap_bytes()

    before = calls(100)
    assert calls(10_000) - before < 10_000 * 8  # a quarter of the smallest block for each


def test_it_needs_only_libc_and_exports_one_symbol(pair):
    def listed(pattern, *command):
        text = subprocess.check_output([*command, pair.folder / "liboddconv.so"], text=True)
        return re.findall(pattern, text, re.MULTILINE)

    assert listed(r"NEEDED.*\[(.*)\]", "readelf", "-d") == ["libc.so.6"]
    assert listed(r"TEXTREL", "readelf", "-d") == []
    assert listed(r"(\S+)$", "nm", "-D", "--defined-only") == ["RegisterCustomOps"]
    assert max(map(int, listed(r"GLIBC_2\.(\d+)", "nm", "-D"))) <= 17


@pytest.mark.skipif(not OLDEST_PYTHON.exists(), reason="make test-native sets up the oldest environment")
def test_the_same_files_run_in_the_oldest_runtime(pair, tmp_path):
    program = """if True:
        import sys, numpy, onnxruntime
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(sys.argv[1] + "/liboddconv.so")
        session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx", options)
        numpy.save("y.npy", session.run(None, dict(numpy.load("inputs.npz")))[0])
        print(onnxruntime.__version__)"""
    inputs = image(90, 120)
    np.savez(tmp_path / "inputs.npz", **inputs)
    version = subprocess.check_output([OLDEST_PYTHON, "-c", program, pair.folder], cwd=tmp_path, text=True)
    assert version.startswith("1.19.")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), pair.assert_same_bits(inputs)["y"])
