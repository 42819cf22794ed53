"""Compiled kernels on disk. A file's name covers all that went into it, so none is ever stale.

The cache only saves time: a folder that cannot be written is still read, and a damaged file is compiled again.
"""

import functools
import hashlib
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import llvmlite
import numba

from oddconv.kernels.cpu.machine import llvm_target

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
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    tools = sys.platform, numba.__version__, llvmlite.__version__, llvm_target()
    return hashlib.sha256(sources + repr(tools).encode()).digest()


def name(label: str, variant: object) -> str:
    return f"{label.replace('.', '_')}_{hashlib.sha256(_build() + repr(variant).encode()).hexdigest()[:24]}"


def read(symbol: str) -> bytes | None:
    if (place := folder()) is not None:
        with suppress(OSError):
            stored = (place / f"{symbol}.bin").read_bytes()
            if hashlib.sha256(stored[_CHECKSUM:]).digest() == stored[:_CHECKSUM]:
                return stored[_CHECKSUM:]
    return None


def write(symbol: str, code: bytes) -> None:
    if (place := folder()) is not None:
        with suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            partial = place / f"{uuid.uuid4().hex}.part"
            try:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
                partial.replace(place / f"{symbol}.bin")
            finally:
                partial.unlink(missing_ok=True)
