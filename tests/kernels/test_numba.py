"""A Numba other than the tested one."""

import importlib
import re
import sys
from pathlib import Path

import llvmlite
import numba
import numpy as np
import pytest

from oddconv.kernels.cpu import compiler
from oddconv.kernels.cpu.compiler import jit, translate
from oddconv.kernels.cpu.compiler.native import int64s_at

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


def test_a_routine_that_asks_for_a_type_gets_each_callers_answer(monkeypatch, tmp_path):
    monkeypatch.setenv("ODDCONV_CACHE_DIR", str(tmp_path))

    @translate.inline
    def kind(value):
        if isinstance(value, float):
            return 1
        return 2

    def write_kinds(address):
        out = int64s_at(address)
        out[0], out[1] = kind(0.5), kind(address)

    kinds = np.zeros(2, np.int64)
    jit.c_function(write_kinds, "kinds").call(kinds.ctypes.data)
    assert kinds.tolist() == [1, 2]
