"""The name under which a compiled kernel is kept in the cache folder."""

import functools
import hashlib
import os
import sys
from pathlib import Path

import llvmlite
import numba

from oddconv.kernels.cpu.compiler.target import llvm_target

SOURCES = Path(__file__).parents[1]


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
