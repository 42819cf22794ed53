"""What a batch may replace, and when it trusts an earlier output."""

import hashlib
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from oddconv.io.files import whole_file
from oddconv.models.importers.sources import model_files
from tests.support import SHARED, needs_shared

RUN = ("run", "model.onnx", "in", "-o", "out/")
# What the first release wrote as the comment of an output.
FIRST_STAMP = b"oddconv 42b558eac9cbb5e809e3fb19c778a8b3a5dd0544b746fe5687449768eebac39c"


@pytest.fixture(autouse=True)
def _negation(_in_an_empty_folder, make_model):
    make_model("(float[N] x) => (float[N] y) { y = Neg(x) }")
    os.mkdir("in")
    os.mkdir("out")
    np.save("in/a.npy", [1])


def result(path="out/a.npz"):
    with np.load(path) as arrays:
        return arrays["y"].item()


def test_a_file_that_no_batch_wrote_is_replaced_only_on_request(command):
    np.savez("out/a.npz", y=[7])
    np.save("in/b.npy", [2])
    assert "no batch wrote it" in command(*RUN, status=1)
    assert (result(), result("out/b.npz")) == (7, -2)
    command(*RUN, "--overwrite")
    assert result() == -1


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_a_users_file_under_the_input_folder_is_never_replaced(command, flags):
    os.mkdir("in/val")
    np.savez("in/val/a.npz", y=[7])
    assert "also an input" in command("run", "model.onnx", "in", "-o", "in/val/", *flags, status=2)
    os.symlink("../in/val/a.npz", "out/a.npz")
    assert "also an input" in command(*RUN, *flags, status=2)
    assert result("in/val/a.npz") == 7


def test_inputs_in_the_output_folder_are_told(command):
    os.mkdir("in/val")
    np.save("in/val/b.npy", [2])
    assert "not run: 1 such as in/val/b.npy" in command("run", "model.onnx", "in", "-o", "in/val/")


@pytest.mark.parametrize("in_a_node", [False, True])
def test_side_files_are_read_from_the_model(command, in_a_node):
    os.mkdir("deep")
    for factor in (2, 5):
        model = onnx.load("model.onnx", load_external_data=False)
        weights = onnx.numpy_helper.from_array(np.float32([factor]), "k")
        Path("deep/w.npz").write_bytes(weights.raw_data)
        onnx.external_data_helper.set_external_data(weights, "deep/w.npz")
        weights.ClearField("raw_data")
        nodes = [onnx.helper.make_node("Constant", [], ["k"], value=weights)] * in_a_node
        nodes.append(onnx.helper.make_node("Mul", ["x", "k"], ["y"]))
        graph = onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output, [weights] * (not in_a_node))
        model.graph.CopyFrom(graph)
        Path("model.onnx").write_bytes(model.SerializeToString())
        command(*RUN)
        assert result() == factor
    assert "also an input" in command("run", "model.onnx", "in/a.npy", "-o", "deep/w.npz", status=2)


@needs_shared
def test_a_paddle_models_files_include_its_weights():
    assert [file.suffix for file in model_files(SHARED / "models/paddle/second_encoder_pir")] == [".json", ".pdiparams"]


def test_inputs_are_told_apart_by_content_not_by_size_and_time(command, make_model):
    make_model("(float[N] x, float[N] b) => (float[N] y) { y = Add(x, b) }")
    for x, b in [(1, 10), (2, 10), (2, 20)]:
        for path, value in (("in/a.npy", x), ("b.npy", b)):
            np.save(path, [value])
            os.utime(path, (0, 0))
        command(*RUN, "b=b.npy")
        assert result() == x + b
    shutil.copytree("in", "moved", copy_function=shutil.copy)
    assert "1 up to date" in command("run", "model.onnx", "moved", "b=b.npy", "-o", "out/")


def test_an_output_that_changes_its_name_leaves_no_copy(command):
    command(*RUN)
    np.savez("in/a.npz", x=[2])
    command(*RUN)
    assert sorted(os.listdir("out")) == ["a.npy.npz", "a.npz.npz"]
    np.savez("out/a.npz", y=[7])
    command(*RUN)
    assert result() == 7
    os.remove("in/a.npz")
    command(*RUN, "--overwrite")
    assert sorted(os.listdir("out")) == ["a.npz", "a.npz.npz"]


def test_the_earlier_output_of_a_failed_input_is_kept_and_told(command):
    command(*RUN)
    Path("in/a.npy").write_text("damaged")
    assert "out/a.npz is left from an earlier run" in command(*RUN, status=1)
    assert result() == -1


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and links")
def test_whatever_is_no_regular_file_is_one_bad_file(command):
    os.mkfifo("in/pipe.npz")
    os.symlink("loop.npy", "in/loop.npy")
    os.symlink("nowhere", "in/unmounted")
    os.symlink(".", "in/again")
    for name in ("b", "c", os.fsdecode(b"\xff")):
        np.save(f"in/{name}.npy", [2])
    os.mkfifo("out/b.npz")
    os.mkdir("out/c.npz")
    assert "2 written, 0 up to date, 5 failed" in command(*RUN, "--overwrite", status=1)
    assert "0 written, 2 up to date, 5 failed" in command(*RUN, status=1)


def test_a_folder_that_does_not_open_is_one_bad_file(command, monkeypatch):
    os.mkdir("in/locked")
    listdir = os.listdir

    def refusing(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    assert "failed: in/locked: it cannot be opened: Permission denied" in command(*RUN, status=1)
    assert result() == -1


def test_a_file_that_another_batch_is_writing_is_left_alone(command):
    with whole_file("out/other.npz") as temporary:
        temporary.write_text("whole")
        command(*RUN)
    assert Path("out/other.npz").read_text() == "whole"


@pytest.mark.parametrize("other", ["other", "other/a.npy", "in/a.npz"])
def test_the_output_of_another_input_is_replaced_only_on_request(command, other):
    command(*RUN)
    os.mkdir("other")
    np.save("other/a.npy", [2])
    np.savez("in/a.npz", x=[2])
    words = "run", "model.onnx", other, "-o", "out/"
    assert "--overwrite" in command(*words, status=1)
    assert result() == -1
    command(*words, "--overwrite")
    assert result() == -2


def test_another_folders_output_is_not_removed_as_a_former_name(command):
    command(*RUN)
    os.mkdir("other")
    np.save("other/a.npy", [2])
    np.savez("other/a.npz", x=[3])
    command("run", "model.onnx", "other", "-o", "out/")
    assert [result(f"out/{name}.npz") for name in ("a", "a.npy", "a.npz")] == [-1, -2, -3]


def test_a_folder_is_known_by_any_path_and_after_moving_with_its_outputs(command):
    command(*RUN)
    os.mkdir("project")
    for folder in ("in", "out"):
        shutil.move(folder, "project")
    os.symlink("project/in", "link")
    for value, folder in enumerate(["project/in", "link", Path("project/out/../in").absolute()], 2):
        np.save("link/a.npy", [value])
        command("run", "model.onnx", folder, "-o", "project/out/")
        assert result("project/out/a.npz") == -value


def write_second_version(name):
    """The output of `in/NAME.npy`, as version 2 stamped it."""
    model, source = (hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in ("model.onnx", f"in/{name}.npy"))
    digest = hashlib.sha256(f"(['{model}'], [], []) {source}".encode()).hexdigest()
    np.savez(f"out/{name}.npz", y=-np.load(f"in/{name}.npy"))
    with zipfile.ZipFile(f"out/{name}.npz", "a") as archive:
        archive.comment = f"oddconv {digest} {name}.npy".encode()


def test_a_batch_whose_stamps_name_no_folder_resumes_and_is_safe_from_other_folders(command):
    np.save("in/b.npy", [2])
    write_second_version("a")
    write_second_version("b")
    os.mkdir("other")
    np.save("other/a.npy", [9])
    assert "--overwrite" in command("run", "model.onnx", "other", "-o", "out/", status=1)
    np.save("in/b.npy", [3])
    np.save("in/c.npy", [4])
    assert "2 written, 1 up to date" in command(*RUN)
    assert [result(f"out/{name}.npz") for name in "abc"] == [-1, -3, -4]


def test_an_output_of_the_first_release_is_ours_and_is_redone_once(command):
    np.savez("out/a.npz", y=[7])
    with zipfile.ZipFile("out/a.npz", "a") as archive:
        archive.comment = FIRST_STAMP
    assert result() == 7
    assert "1 written" in command(*RUN)
    assert result() == -1
    assert "1 up to date" in command(*RUN)
