"""An onnxruntime that has renamed the private names through which we list its kernels."""

import re
import sys
from types import SimpleNamespace

import onnxruntime
import pytest
from onnxruntime import capi

import oddconv
from oddconv.models.onnx_tools import runtime
from tests.models.graphs import save


def rename_the_module(patch):
    patch.delattr(capi, "_pybind_state")
    patch.setitem(sys.modules, "onnxruntime.capi._pybind_state", None)


def rename_the_function(patch):
    patch.delattr(capi._pybind_state, "get_all_opkernel_def")


def rename_a_field(patch):
    kernel = SimpleNamespace(provider="CPUExecutionProvider", versions=(1, 2))
    patch.setattr(capi._pybind_state, "get_all_opkernel_def", lambda: [kernel])


@pytest.mark.parametrize("rename", [rename_the_module, rename_the_function, rename_a_field])
def test_loading_names_the_version(rename, monkeypatch, tmp_path):
    path = save(tmp_path, "(int16[2] x) => (int16[2] y) { y = Max(x, x) }")
    runtime.kernels.cache_clear()
    rename(monkeypatch)
    with pytest.raises(ImportError, match=rf"onnxruntime {re.escape(onnxruntime.__version__)} .*pip install"):
        oddconv.load(path)
