import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

RUN = ("run", "model.onnx", "in", "-o", "out")


def written(folder="out"):
    return {str(path.relative_to(folder)): np.load(path)["y"] for path in Path(folder).rglob("*") if path.is_file()}


def test_a_bad_file_is_reported_and_the_rest_run(command, upsampler):
    Path("in/bad.npy").write_text("damaged")
    np.save("in/flat.npy", np.ones(3))
    Path("in/notes.md").touch()
    Path("in/._a.npy").touch()
    printed = command(*RUN, status=1)
    assert "failed: in/bad.npy" in printed
    assert "failed: in/flat.npy" in printed
    assert "8/8" in printed
    assert "6 written, 0 up to date, 2 failed, 1 of other kinds ignored" in printed
    np.testing.assert_equal(written(), upsampler)


def test_only_what_is_missing_or_stale_runs_again(command, upsampler, make_model):
    command(*RUN)
    assert "0 written, 6 up to date" in command(*RUN)
    Path("out/a.npz").unlink()
    Path("out/b.npz").write_bytes(Path("out/b.npz").read_bytes()[:200])
    Path("out/.oddconv-0.part").touch()
    shutil.copy("in/d.npy", "in/c.npy")
    assert "3 written, 3 up to date" in command(*RUN)
    np.testing.assert_equal(written(), upsampler | {"c.npz": upsampler["d.npz"]})
    assert "6 written" in command(*RUN, "--overwrite")
    make_model("(float[1, 2, H, W] x) => (float[1, 2, H, W] y) { y = Neg(x) }")
    assert "6 written" in command(*RUN)


def test_other_flags_make_outputs_stale_and_dropped_points_are_told(command, make_model):
    make_model("(float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }")
    os.mkdir("in")
    Path("in/a.xyz").write_text("1 2 3\nnan 0 0\n")
    assert "in/a.xyz: dropped 1 points" in command(*RUN, "--features", "x")
    command(*RUN, "--features", "z")
    assert written()["a.npz"].tolist() == [[-3]]


def test_listed_files_share_a_named_input_and_keep_distinct_names(command, make_model):
    make_model("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    np.save("b.npy", [100])
    np.save("one.npy", [1])
    np.savez("one.npz", a=[2])
    np.save("two.v1.npy", [3])
    command("run", "model.onnx", "one.npy", "one.npz", "two.v1.npy", "b=b.npy", "-o", "out/")
    assert written() == {"one.npy.npz": [101], "one.npz.npz": [102], "two.v1.npz": [103]}


def test_outputs_inside_the_input_folder_are_no_inputs(command, upsampler):
    command("run", "model.onnx", "in", "-o", "in/out")
    assert "0 written, 6 up to date, 0 failed" in command("run", "model.onnx", "in", "-o", "in/out")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["in"], "-o OUT/"),
        (["in", "-o", "all.npz"], "-o OUT/"),
        (["in", "-o", "in"], "folder of inputs"),
        (["in", "-o", "model.onnx"], "is a file"),
        (["empty", "-o", "out"], "found no file"),
        (["in/a.npy", "in/deep/a.npy", "-o", "out/"], "would both become"),
        (["x.npz", "-o", "./"], "also an input"),
    ],
)
def test_a_job_that_could_lose_files_is_refused(command, upsampler, words, message):
    os.mkdir("empty")
    np.savez("x.npz", x=np.load("in/a.npy"))
    assert message in command("run", "model.onnx", *words, status=2)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_ends_a_run_that_is_deep_in_native_code_and_the_next_resumes(command, make_model):
    make_model("""(int64 n) => (float y) <bool go = {1}, float zero = {0}> {
        y = Loop(n, go, zero) <body = b (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) t = Cos(s) }>
    }""")
    os.mkdir("in")
    np.save("in/a.npy", 1)
    np.save("in/b.npy", 10**15)  # would take years
    with subprocess.Popen(
        [sys.executable, "-m", "oddconv.cli", *RUN],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` leaves it ignored
    ) as process:
        try:
            assert process.stderr.readline() == "1/2 files\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
            assert process.stderr.read() == "oddconv: interrupted\n"
        finally:
            process.kill()
    assert written() == {"a.npz": 1}
    np.save("in/b.npy", 0)
    assert "1 written, 1 up to date" in command(*RUN)
