"""The libraries' tables, the hook that serves a table, and the paths that stored pickles name."""

import importlib
import pickle
import pkgutil
import subprocess
import sys

import pytest

from oddconv.compat import libraries, pickled
from oddconv.compat.finder import Finder
from oddconv.compat.module import Made, Module, is_ours


def test_no_two_libraries_serve_one_name():
    files = [f"{libraries.__name__}.{found.name}" for found in pkgutil.iter_modules(libraries.__path__)]
    names = [name for file in files for name in importlib.import_module(file).MODULES]
    assert sorted(names) == sorted(libraries.modules())


def test_every_path_in_the_tables_exists():
    """They are strings, which otherwise only a client's import would try."""
    for entry in {**libraries.modules(), **pickled.MODULES}.values():
        assert entry.patch is None or callable(pkgutil.resolve_name(entry.patch))
        for path, _, only in (source.partition(":") for source in entry.names):
            assert set(filter(None, only.split(","))) <= vars(importlib.import_module(path)).keys()


def mark(module, changes):
    changes.set(module, "patched", True)


@pytest.mark.parametrize(
    ("made", "is_installed", "expected"),
    [
        (Made.ALWAYS, True, "ours"),
        (Made.ALWAYS, False, "ours"),
        (Made.IF_ABSENT, True, "real"),
        (Made.IF_ABSENT, False, "ours"),
        (Made.NEVER, True, "patched"),
        (Made.NEVER, False, None),
    ],
)
def test_one_entry_serves_a_new_library(made, is_installed, expected, tmp_path, monkeypatch):
    if is_installed:
        (tmp_path / "novel.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    finder = Finder({"novel": Module(made, ["math:sqrt"], patch=f"{__name__}:mark")})
    finder.start()
    try:
        if expected is None:
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module("novel")
            return
        novel = importlib.import_module("novel")
        assert is_ours(novel) == hasattr(novel, "sqrt") == (expected == "ours")
        assert hasattr(novel, "patched") == (expected != "real")
    finally:
        finder.stop()
        left = sys.modules.pop("novel", None)
    assert left is (None if expected == "ours" else novel)
    assert not hasattr(novel, "patched")


@pytest.mark.parametrize(
    ("old", "name", "new"),
    [
        ("compat.extensions.dcn_v2", "DCNv2", "compat.libraries.dcn.v2"),
        ("compat.voxels", "Point2VoxelCPU3d", "compat.libraries.spconv.voxels"),
        ("compat.tensorview", "Tensor", "compat.libraries.cumm.tensorview"),
        ("compat.stand_ins", "mmcv_deform_conv2d", "compat.libraries.mmcv.convolutions"),
        ("torch.foreign", "mmcv_modulated_deform_conv2d", "torch.foreign.mmcv"),
    ],
)
def test_a_name_that_a_release_pickled(old, name, new):
    assert pickle.loads(f"coddconv.{old}\n{name}\n.".encode()) is pkgutil.resolve_name(f"oddconv.{new}:{name}")


def test_such_a_pickle_may_be_the_first_to_import_oddconv():
    code = r"import pickle; print(pickle.loads(b'coddconv.compat.tensorview\nTensor\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Tensor\n"
