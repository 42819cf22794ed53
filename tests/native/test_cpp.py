"""What needs ONNX Runtime's headers: our copy of its interface, the example, the glue under sanitizers, the manual."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import oddconv
from oddconv.native import linking
from oddconv.native.example import example
from oddconv.native.targets import TARGETS
from tests.docs.test_examples import ROOT, blocks
from tests.models.graphs import floats, save
from tests.native.guarded import SANITIZED, Guarded
from tests.native.layers import image, two_layers
from tests.native.support import build_into

ORT = ROOT / ".venv-onnxruntime"
FLAGS = (f"-I{ORT}/include", f"-L{ORT}/lib", f"-Wl,-rpath,{ORT}/lib", "-lonnxruntime")

pytestmark = pytest.mark.skipif(not ORT.exists(), reason="make test-native fetches ONNX Runtime's headers")


def run(*words, folder, status=0, **environment):
    done = subprocess.run(words, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def test_our_header_agrees_with_onnx_runtimes(tmp_path):
    header = (linking.SOURCES / "runtime.h").read_text()
    functions = re.findall(r"F\((\d+), ([^,]+), (\w+), \((.*)\)\)", header)
    fields = re.findall(r"\*(\w+)(?:\)\(|;)", header.partition("struct CustomOp {")[2])
    assert len(functions) == header.count("    F(") and len(fields) == 21
    numbers = {
        "STATUS_FAIL": "ORT_FAIL",
        "ARENA_ALLOCATOR": "OrtArenaAllocator",
        "DEFAULT_MEMORY": "OrtMemTypeDefault",
        "VARIADIC": "INPUT_OUTPUT_VARIADIC",
        "ANY_TYPE": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED",
    }
    claims = [f"int({ours}) == int({theirs})" for ours, theirs in numbers.items()]
    for index, result, name, parameters in functions:
        claims.append(f"offsetof(OrtApi, {name}) == {index} * sizeof(void *)")
        claims.append(f"sizes(({result} (*)({parameters}))0) == sizes(decltype(OrtApi::{name})(0))")
    for kind, names in (("CustomOp", fields), ("ApiBase", ["GetApi", "GetVersionString"])):
        claims += [f"offsetof({kind}, {name}) == offsetof(Ort{kind}, {name})" for name in names]
    (tmp_path / "claims.cpp").write_text(
        """#include <onnxruntime_c_api.h>
        #include "runtime.h"
        template <class R, class... P> constexpr long sizes(R (*)(P...)) {  // of the parameters, a digit for each
            long digits = 0;
            return ((digits = 10 * digits + sizeof(P)), ...);
        }
        """
        + "".join(f"static_assert({claim});\n" for claim in claims)
    )
    run("c++", "-std=c++17", "-fsyntax-only", "claims.cpp", f"-I{linking.SOURCES}", FLAGS[0], folder=tmp_path)


def test_the_manual(tmp_path):
    page = ROOT / "docs/deploying.md"
    text = """(float[1, 4, H, W] image) => (float[1, 4, H, W] y) {
        offset = Conv(image, predict)
        y = mmcv.MMCVDeformConv2d<padding = [1, 1]>(image, offset, w) }"""
    save(tmp_path, text, 13, floats(predict=(18, 4, 1, 1), w=(4, 4, 3, 3)))
    np.savez(tmp_path / "inputs.npz", **floats(image=(1, 4, 8, 9)))
    command = f'oddconv() {{ "{sys.executable}" -m oddconv.cli "$@"; }}\n'
    printed = "".join(
        run("bash", "-ec", command + each, folder=tmp_path, ORT=str(ORT)) for each in blocks(page, "bash")
    )
    assert "y: 1 4 8 9, starting with 0\n" in printed
    (line,) = re.findall(r"^// +(c\+\+ .*)", (tmp_path / "built/example.cpp").read_text(), re.MULTILINE)
    assert line in page.read_text()
    run(sys.executable, "-c", blocks(page, "py")[0], folder=tmp_path)
    (tmp_path / "page.cpp").write_text(blocks(page, "cpp")[0])
    run("c++", "-std=c++17", "page.cpp", "-o", "page", *FLAGS, folder=tmp_path)
    run("./page", folder=tmp_path)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return two_layers(tmp_path_factory.mktemp("layers"))


def compile_example(folder, inputs, samples, *flags):
    (folder / "example.cpp").write_text(example(inputs, samples))
    run("c++", "-std=c++17", "-Wall", "-Werror", "example.cpp", "-o", "example", *flags, *FLAGS, folder=folder)


def test_the_example_runs_the_glue_under_sanitizers(pair, tmp_path):
    guarded = Guarded(pair.folder.with_suffix(".onnx"), tmp_path)
    level = f"-DX86_LEVEL={guarded.target.level}"
    guarded.compile(*linking.SOURCES.glob("*.c"), level, "-shared", "-fPIC", "-o", "liboddconv.so")
    (tmp_path / "model.onnx").write_bytes(guarded.graph.content)
    inputs = image(90, 120)
    for name, values in inputs.items():
        values.tofile(tmp_path / name)
    compile_example(tmp_path, pair.loaded.inputs, inputs, *SANITIZED, "-O0")
    first = pair.loaded.run(inputs)["y"].flat[0]
    assert run("./example", "x", "offset", folder=tmp_path) == f"y: 1 4 90 120, starting with {first:g}\n"
    assert run("./example", "offset", folder=tmp_path, status=1).startswith("offset does not fit")
    refused = run("./example", folder=tmp_path, status=1, ODDCONV_THREADS="many")
    assert "ODDCONV_THREADS must be" in refused and "Sanitizer" not in refused


def test_the_example_fits_any_inputs_and_a_processor_that_lacks_the_instructions_is_told(tmp_path):
    text = "(float[n, 3] points, int64 count, bool[2] flags) => (float[n, 3] y) { y = Neg(points) }"
    path = save(tmp_path, text)
    folder = tmp_path / "built"
    build_into(folder, path)
    compile_example(folder, oddconv.load(path).inputs, {})
    np.full((7, 3), 2, np.float32).tofile(folder / "points")
    assert run("./example", "points", folder=folder) == "y: 7 3, starting with -2\n"

    emulator = ["valgrind", "-q", "--tool=none"] if TARGETS["x86-64-v4"].runs_here else []  # which has no AVX-512
    if not TARGETS["x86-64-v3"].runs_here or (emulator and not shutil.which("valgrind")):
        pytest.skip("the rest needs AVX2 without AVX-512, or valgrind")
    build_into(folder, path, "x86-64-v4")
    refused = run(*emulator, "./example", folder=folder, status=1)
    assert "this processor lacks AVX-512; build with --target x86-64-v3" in refused
