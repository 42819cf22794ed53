"""`oddconv build`: its files, its check, and what it refuses. tests/native tries the library itself."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import oddconv
from oddconv.native import building, folder, targets
from tests.models.graphs import floats, save
from tests.native.support import session_of

pytest.importorskip("ziglang")

FILES = ["example.cpp", "liboddconv.so", "model.onnx", "oddconv.sha256"]
DEFORMABLE = """(float[N, 4, H, W] x) => (float[N, 4, H, W] y) {
    offset = Conv(x, predict)
    y = mmcv.MMCVDeformConv2d<padding = [1, 1]>(x, offset, w) }"""


def deformable(seed=0):
    np.savez("sample.npz", **floats(x=(1, 4, 6, 5)))
    return save(Path(), DEFORMABLE, 11, floats(seed, predict=(18, 4, 1, 1), w=(4, 4, 3, 3))).name


def contents(path="."):
    return {str(file): file.is_file() and file.read_bytes() for file in Path(path).rglob("*")}


def test_it_builds_checks_and_replaces_its_own_files(command):
    Path("built").mkdir()
    Path("built/notes.txt").write_text("mine")
    for seed in (0, 1):
        printed = command("build", deformable(seed), "sample.npz", "-o", "built")
        assert "[1/" in printed and "with 1 node in the library" in printed and "to 0.0e+00 of" in printed
        assert sorted(os.listdir("built")) == sorted([*FILES, "notes.txt"])
        feeds = floats(x=(2, 4, 9, 7))
        (found,) = session_of(Path(shutil.copytree("built", f"copy{seed}")).absolute()).run(None, feeds)
        np.testing.assert_array_equal(found, oddconv.load("model.onnx").run(feeds)["y"])
    assert Path("built/notes.txt").read_text() == "mine"
    assert "{1, 4, 6, 5}" in Path("built/example.cpp").read_text()

    with open("built/example.cpp", "a") as edited:
        edited.write("// mine\n")
    before = contents()
    assert "example.cpp is not as a build left it" in command("build", "model.onnx", "-o", "built", status=2)
    assert contents() == before


def test_it_needs_no_compiler_no_home_and_no_cache(make_model):
    make_model("(float[n] x) => (float[n] y) { y = Relu(x) }")
    Path("file").touch()  # not even root can make a folder in it
    Path("scratch").mkdir()
    places = {"HOME": "file/home", "ODDCONV_CACHE_DIR": "file/cache", "TMPDIR": "scratch", "PATH": "file"}
    environment = {name: os.path.abspath(path) for name, path in places.items()}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    words = [sys.executable, "-m", "oddconv.cli", "build", "model.onnx", "-o", "built"]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert "with 0 nodes" in done.stdout and "results are unchecked" in done.stdout, done.stderr
    assert [name for name in os.listdir("scratch") if name.startswith("oddconv")] == []
    assert session_of(Path("built").absolute()).run(None, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]


def test_another_machines_library_is_said_to_be_unchecked(command, make_model):
    make_model("(float[n] x) => (float[n] y) { y = Relu(x) }")
    np.save("x.npy", np.float32([1]))
    other = next(name for name, target in reversed(targets.TARGETS.items()) if not target.runs_here)
    words = ("build", "model.onnx", "x.npy", "-o", "built", "--target", other)
    assert "--tolerance needs" in command(*words, "--tolerance", "0.1", status=2)
    assert f"unchecked, since this machine cannot run {other}" in command(*words)


def test_a_build_that_gives_other_results_is_not_written(command, monkeypatch):
    def spoilt(*arguments):
        built = build(*arguments)
        model = onnx.load_from_string(built.model)
        (predict,) = model.graph.initializer
        predict.raw_data = bytes(len(predict.raw_data))
        return built._replace(model=model.SerializeToString())

    build = building.build
    monkeypatch.setattr(building, "build", spoilt)
    assert "the built model gives other" in command("build", deformable(), "sample.npz", "-o", "built", status=2)
    assert not Path("built").exists()


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("model.onnx", "Missing option"),
        ("absent.onnx -o built", "absent.onnx"),
        ("model.onnx absent.npz -o built", "does not exist"),
        ("model.onnx narrow.npz -o built", "shape"),
        ("model.onnx -o built --target pentium", "must be one of"),
        ("model.onnx -o built --tolerance 0.1", "needs an INPUT"),
        ("model.onnx -o built --voxel-size 1", "--voxel-size"),
        ("model.onnx -o .", "is also an input"),
        ("model.onnx -o linked", "is also an input"),
        ("model.onnx -o others", "not as a build left it"),
        ("model.onnx -o sample.npz", "is no folder"),
        ("model.onnx -o absent/built", "does not exist"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(command, words, reason):
    deformable()
    np.savez("narrow.npz", **floats(x=(1, 3, 6, 5)))
    Path("others").mkdir()
    shutil.copy("model.onnx", "others")
    Path("linked").mkdir()
    Path("linked/liboddconv.so").symlink_to("../model.onnx")
    before = contents()
    (line,) = command("build", *words.split(), status=2).splitlines()
    assert reason in line
    assert contents() == before


@pytest.mark.parametrize("earlier", [False, True])
def test_a_full_disk_leaves_what_was_there(monkeypatch, earlier):
    def sync(handle):
        if next(turns) == 2:
            raise OSError("No space left on device")

    names = FILES[:3]
    if earlier:
        folder.write_folder(Path("built"), dict.fromkeys(names, b"old"), [])
    before = contents()
    turns = iter(range(100))
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="No space"):
        folder.write_folder(Path("built"), dict.fromkeys(names, b"new"), [])
    assert contents() == before
