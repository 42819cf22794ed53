"""Compiling the C and linking the library, with the `ziglang` package in the place of a compiler."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from oddconv.kernels import disk
from oddconv.native.targets import Target

SOURCES = Path(__file__).with_name("c")
_OLDEST_GLIBC = "2.17"


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise ImportError("building a library needs ziglang; run: pip install 'oddconv[build]'")


def link(folder: Path, files: Sequence[str], target: Target) -> bytes:
    """The library of our C and these C and object files, which are in `folder`, a scratch folder."""
    cache = disk.folder()
    shared = cache / "zig" if cache is not None and os.access(cache, os.W_OK) else folder / "zig"
    environment = {
        **os.environ,
        "ZIG_GLOBAL_CACHE_DIR": str(shared.absolute()),
        "ZIG_LOCAL_CACHE_DIR": str(folder / "zig"),
    }
    command = [
        *(sys.executable, "-m", "ziglang", "cc", "-target", f"{target.architecture}-linux-gnu.{_OLDEST_GLIBC}"),
        *("-O2", "-s", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,defs", f"-DX86_LEVEL={target.level}"),
        *("-I.", f"-I{SOURCES}", *map(str, sorted(SOURCES.glob("*.c"))), *files, "-o", "library.so"),
    ]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the library does not link: {done.stderr.strip()[-2000:]}")
    return (folder / "library.so").read_bytes()
