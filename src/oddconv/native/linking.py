"""Compiling the C and linking the library, with the `ziglang` package in the place of a compiler."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from oddconv.native.targets import Target

SOURCES = Path(__file__).with_name("c")
LIBRARY = "liboddconv.so"
_OLDEST_GLIBC = "2.17"


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise ImportError("building a library needs ziglang; run: pip install 'oddconv[build]'")


def link(folder: Path, files: Sequence[str], target: Target) -> bytes:
    """The library of our C and these C and object files, which are in `folder`, a scratch folder.

    Zig's caches go there too. We need none of its runtime library, and without that it starts from nothing in a second.
    """
    cache = str(folder.absolute() / "zig")
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    command = [
        *(sys.executable, "-m", "ziglang", "cc", "-target", f"{target.architecture}-linux-gnu.{_OLDEST_GLIBC}"),
        *("-O2", "-s", "-shared", "-fPIC", "-fvisibility=hidden", "-rtlib=none", "-Wl,-z,defs"),
        *(f"-DX86_LEVEL={target.level}", "-I.", f"-I{SOURCES}", *map(str, sorted(SOURCES.glob("*.c")))),
        *(*files, "-o", LIBRARY),
    ]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"ziglang cannot link the library: {done.stderr.strip()[-2000:]}")
    return (folder / LIBRARY).read_bytes()
