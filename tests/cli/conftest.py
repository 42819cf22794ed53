import os

import numpy as np
import onnx
import pytest

from oddconv.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs a command line, checks its exit status, and gives what it printed."""

    def command(*words, status=0):
        returned = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        if status == 2:
            assert printed.err.splitlines()[-1].startswith("oddconv: ")
        return printed.out + printed.err

    return command


@pytest.fixture
def make_model():
    """Saves a graph in ONNX's text syntax."""

    def make_model(graph, path="model.onnx"):
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> g {graph}'), path)
        return path

    return make_model


@pytest.fixture
def upsampler(make_model):
    """`model.onnx` repeats each pixel of two channels 2 x 2 times. `in/` has six inputs, whose answers this gives."""
    make_model("""(float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) <float[2, 1, 2, 2] w = {1, 1, 1, 1, 1, 1, 1, 1}>
        { y = ConvTranspose<group = 2, strides = [2, 2]>(x, w) }""")
    os.makedirs("in/deep")
    answers = {}
    for index, name in enumerate(["a", "b", "c", "d", "e", "deep/a"]):
        x = np.random.default_rng(index).random((1, 2, 3, 2 + index), np.float32)
        np.save(f"in/{name}.npy", x)
        answers[f"{name}.npz"] = x.repeat(2, 2).repeat(2, 3)
    return answers
