"""Which versions of Numba we accept, and what happens with another."""

import importlib
import re
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import Specifier

from oddconv.kernels.cpu import compiler
from oddconv.kernels.cpu.compiler import jit, translate
from oddconv.kernels.cpu.compiler.native import int64s_at

ROOT = Path(__file__).parents[2]
ADVICE = rf"needs {compiler.NUMBA_REQUIREMENT}.* found Numba {numba.__version__} .*pip install"


def test_the_package_asks_for_the_range_that_messages_name_and_leaves_llvmlite_to_numba():
    declared = re.findall(r'^ +"((?:numba|llvmlite)[<>=~!].*?)",', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert declared == [compiler.NUMBA_REQUIREMENT]


def test_the_range_starts_at_the_numba_of_the_oldest_environment_and_holds_this_one():
    accepted = Requirement(compiler.NUMBA_REQUIREMENT).specifier
    (oldest,) = re.findall(r"^numba==(.*)", (ROOT / "tools/oldest.txt").read_text(), re.MULTILINE)
    assert Specifier(f">={oldest}") in set(accepted)
    assert numba.__version__ in accepted


@pytest.mark.parametrize(("version", "is_accepted"), [("0.60.0", False), ("0.65.1", True), ("0.69.0", False)])
def test_the_range_holds_no_untried_numba(version, is_accepted):
    assert (version in Requirement(compiler.NUMBA_REQUIREMENT).specifier) == is_accepted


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
