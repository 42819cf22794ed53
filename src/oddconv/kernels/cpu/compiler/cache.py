"""Compiled kernels on disk. A file's name covers all that went into it, so none is ever stale.

The cache only saves time: a folder that cannot be written is still read, and a file that is damaged, misnamed or
open to others' writing is compiled again.
"""

import functools
import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import llvmlite
import numba

from oddconv.kernels.cpu.compiler.target import llvm_target

SOURCES = Path(__file__).parents[1]
_CHECKSUM = hashlib.sha256().digest_size


def folder() -> Path | None:
    """ODDCONV_CACHE_DIR, or `oddconv` inside NUMBA_CACHE_DIR, XDG_CACHE_HOME or ~/.cache. None with no home."""
    if chosen := os.environ.get("ODDCONV_CACHE_DIR"):
        return Path(chosen)
    try:
        parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        return None
    return Path(parent) / "oddconv"


@functools.cache
def _build() -> bytes:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.py")))
    tools = sys.platform, numba.__version__, llvmlite.__version__, llvm_target()
    return hashlib.sha256(sources + repr(tools).encode()).digest()


def name(label: str, variant: object, source: Path) -> str:
    """A kernel's symbol. It also covers the kernel's own file, which need not be among ours."""
    own = source.read_bytes() if source.is_file() else os.urandom(16)
    digest = hashlib.sha256(_build() + own + repr((label, variant)).encode()).hexdigest()
    return f"{label.replace('.', '_')}_{digest[:24]}"


def _checksum(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _is_trusted(file: os.stat_result) -> bool:
    """Whether only this user, root or whoever installed oddconv can have written a file."""
    if not hasattr(os, "geteuid"):
        return True
    owners = os.geteuid(), 0, SOURCES.stat().st_uid
    return file.st_uid in owners and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(symbol: str) -> bytes | None:
    if (place := folder()) is not None:
        with suppress(OSError), open(place / f"{symbol}.bin", "rb") as file:
            checksum, code = file.read(_CHECKSUM), file.read()
            if checksum == _checksum(symbol, code) and _is_trusted(os.fstat(file.fileno())):
                return code
    return None


def write(symbol: str, code: bytes) -> None:
    """Others may read the file, so that an image built by one user serves another."""
    if (place := folder()) is not None:
        with suppress(OSError):
            for missing in reversed([path for path in (place, *place.parents) if not path.exists()]):
                missing.mkdir(0o755, exist_ok=True)
            handle, partial = tempfile.mkstemp(".part", dir=place)
            try:
                with open(handle, "wb") as file:
                    file.write(_checksum(symbol, code) + code)
                os.chmod(partial, 0o644)
                os.replace(partial, place / f"{symbol}.bin")
            finally:
                Path(partial).unlink(missing_ok=True)
