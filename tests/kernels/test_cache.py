"""Machine code on disk is used only if it is the right code, and nobody else can have written it."""

import os
import shutil
import stat
import subprocess
import sys

import pytest

from oddconv.kernels import disk

FIRST_CALL = """
import logging, numpy, oddconv
logging.basicConfig(level=logging.INFO)
print(oddconv.depthwise_conv_transpose2d(numpy.ones((1, 1, 2, 2)), numpy.ones((1, 1, 2, 2))).sum())
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def compiles(folder, **environment):
    environment = os.environ | environment | {"ODDCONV_CACHE_DIR": str(folder)}
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True, env=environment)
    assert done.stdout == "16.0\n", done.stderr
    return done.stderr.count("compiling")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDCONV_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def test_it_is_filled_used_and_repaired(tmp_path):
    count = compiles(tmp_path)
    assert count == len(list(tmp_path.iterdir())) > 0
    damaged = next(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert [compiles(tmp_path), compiles(tmp_path)] == [1, 0]


def test_a_folder_that_cannot_be_written_and_numbas_debugging_switch(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache", NUMBA_DISABLE_JIT="1") > 0


def test_another_kernels_file_is_not_used(folder):
    disk.write("first", b"its code")
    disk.write("second", b"other code")
    shutil.copy(folder / "first.bin", folder / "second.bin")
    assert (disk.read("first"), disk.read("second")) == (b"its code", None)


@posix
def test_only_the_owner_may_write_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        disk.write("kernel", b"code")
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, *folder.iterdir())]
    assert modes == [0o755, 0o755, 0o644]


@posix
@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_a_file_that_others_may_write_is_not_used(mode, folder):
    disk.write("kernel", b"code")
    (folder / "kernel.bin").chmod(mode)
    assert disk.read("kernel") is None
