"""What import-linter cannot see: which private parts of other libraries are used where, and what an import loads."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import oddconv

PACKAGE = Path(oddconv.__file__).parent


@pytest.mark.parametrize(
    ("pattern", "room"),
    [
        (r"numba\.(core|cpython)", "kernels/cpu/compiler/"),
        (r"llvmlite(\.| import )binding", ("kernels/cpu/compiler/", "native/objects.py")),
        (r"(?<!\")\btorch\._[A-Za-z]|\._base\b", ("torch/engine/private.py", "kernels/gpu/assertions.py")),
    ],
)
def test_private_names_stay_in_their_room(pattern, room):
    users = [
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if re.search(pattern, path.read_text("utf-8"))
    ]
    assert users and [path for path in users if not path.startswith(room)] == []


def test_the_pytorch_interface_loads_neither_the_runner_nor_a_compiler():
    code = "import sys, oddconv.torch, oddconv.torch.sparse; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"onnx", "onnx_ir", "onnxruntime", "numba", "triton"}.intersection(loaded) == set()
