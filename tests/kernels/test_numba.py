"""A Numba other than the tested one."""

import importlib
import re
import sys
from pathlib import Path

import llvmlite
import numba
import pytest

from oddconv.kernels.cpu import compiler
from oddconv.kernels.cpu.compiler import jit, translate

ADVICE = rf"needs Numba {compiler.TESTED_NUMBA}\.x.* found Numba {numba.__version__} .*pip install"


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
    monkeypatch.delattr(translate.compiler, "DefaultPassBuilder")
    with pytest.raises(RuntimeError, match=rf"nothing does not compile \(AttributeError\).*{ADVICE}"):
        jit.c_function(lambda word: None, "nothing")
    assert not any(tmp_path.iterdir())


def test_a_failed_import_says_which_numba_is_needed(monkeypatch):
    for name in [name for name in sys.modules if re.match(rf"{compiler.__name__}\b", name)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(translate.codegen, "CodeLibrary")
    with pytest.raises(ImportError, match=f"cannot start.*{ADVICE}"):
        importlib.import_module(compiler.__name__)
