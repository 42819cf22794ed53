"""Numba's settings, and a Numba other than the tested one."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import llvmlite
import numba
import pytest

from oddconv.kernels.cpu import compiler
from oddconv.kernels.cpu.compiler import jit, translate

ADVICE = rf"needs Numba {compiler.TESTED_NUMBA}\.x.* found Numba {numba.__version__} .*pip install"
FIRST_CALL = """
import numba, numpy, oddconv
x = numpy.ones((1, 1, 2, 2), "float32")
print(oddconv.deform_conv2d(x, numpy.zeros((1, 8, 1, 1), "float32"), x).item(), numba.config.DISABLE_JIT)
"""


def only(name, version):
    """The requirement that admits one minor version."""
    major, minor = map(int, version.split(".")[:2])
    return f'"{name}>={major}.{minor},<{major}.{minor + 1}"'


def test_the_package_asks_for_the_tested_versions():
    declared = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert only("numba", numba.__version__) == only("numba", compiler.TESTED_NUMBA)
    assert only("numba", compiler.TESTED_NUMBA) in declared
    assert only("llvmlite", llvmlite.__version__) in declared


def test_a_failed_compile_step_says_which_numba_is_needed(monkeypatch, tmp_path):
    monkeypatch.setenv("ODDCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.delattr(translate.compiler, "compile_internal")
    with pytest.raises(RuntimeError, match=rf"nothing does not compile \(AttributeError\).*{ADVICE}"):
        jit.c_function(lambda word: None, "nothing")
    assert not any(tmp_path.iterdir())


def test_a_failed_import_says_which_numba_is_needed(monkeypatch):
    for name in [name for name in sys.modules if re.match(rf"{compiler.__name__}\b", name)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(translate.codegen, "CodeLibrary")
    with pytest.raises(ImportError, match=f"cannot start.*{ADVICE}"):
        importlib.import_module(compiler.__name__)


def test_a_first_call_with_numba_disabled(tmp_path):
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1", "ODDCONV_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True, env=environment)
    assert done.stdout == "4.0 1\n", done.stderr
    assert any(tmp_path.iterdir())
