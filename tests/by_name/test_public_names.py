"""The public names: all documented, and none of them heavy to import."""

import re
import subprocess
import sys
from pathlib import Path

import oddconv


def test_importing_loads_nothing_heavy():
    code = "import oddconv, sys; oddconv.sparse.from_dense([1.0]); oddconv.call; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "oddconv.sparse" in loaded
    assert not {"numba", "onnx", "onnxruntime", "scipy", "torch", "triton"}.intersection(loaded)


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "api.md").read_text()))
    for module in (oddconv, oddconv.sparse):
        assert set(module.__all__) <= set(dir(module))
        assert {name.removesuffix("_grad") for name in module.__all__} <= words
