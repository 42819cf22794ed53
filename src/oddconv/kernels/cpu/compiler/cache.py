"""The name under which a compiled kernel is kept in the cache folder.

It is a digest of all that is compiled into the kernel: its own module, the modules of `kernels.cpu` that this imports,
directly or not, the numbers that those import from elsewhere, the `compiler` package, Numba, LLVM and the processor.
So an edit to one operator leaves the others' kernels in the cache.
"""

import functools
import hashlib
import importlib
import numbers
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import llvmlite
import numba

from oddconv.kernels.cpu.compiler.target import llvm_target

SOURCES = Path(__file__).parents[1]
_PACKAGE = "oddconv.kernels.cpu"
# `ast` would parse whole files, which takes longer than loading the kernels that they name.
_IMPORT = re.compile(r"from (oddconv[\w.]*) import (\([^)]*\)|.*)")


@functools.cache
def _texts() -> dict[str, str]:
    """The source of every module of the package, by name, as it was when the first kernel was asked for."""
    texts = {}
    for path in SOURCES.rglob("*.py"):
        module = ".".join([_PACKAGE, *path.relative_to(SOURCES).with_suffix("").parts])
        texts[module.removesuffix(".__init__")] = path.read_text("utf-8")
    return texts


@functools.cache
def _imports(module: str) -> list[tuple[str, str]]:
    """Each name that a module imports from oddconv, after the module that it comes from."""
    statements = _IMPORT.findall(_texts()[module])
    return [(origin, name) for origin, names in statements for name in re.findall(r"\w+", names)]


def covered(modules: Iterable[str]) -> set[str]:
    """The modules of the package that can be compiled into a kernel that is written in `modules`."""
    texts = _texts()
    waiting = {*modules, *(module for module in texts if module.startswith(f"{_PACKAGE}.compiler"))}
    if not waiting <= texts.keys():  # a kernel from elsewhere can use any of ours
        return set(texts)
    found = set()
    while waiting:
        found.add(module := waiting.pop())
        imported = {each for origin, name in _imports(module) for each in (origin, f"{origin}.{name}")}
        waiting |= (imported & texts.keys()) - found
    return found


@functools.cache
def _digest(module: str) -> bytes:
    """Of a module's source, and of the numbers that it imports from outside the package."""
    outside = [(origin, name) for origin, name in _imports(module) if origin not in _texts()]
    values = [getattr(importlib.import_module(origin), name, None) for origin, name in outside]
    constants = [value for value in values if isinstance(value, numbers.Number)]
    return hashlib.sha256(f"{_texts()[module]}{constants}".encode()).digest()


def name(label: str, variant: object, source: Path, modules: Iterable[str]) -> str:
    """A kernel's symbol.

    `source` is the file of its function, which need not be among ours. `modules` define that function and the types
    of its arguments.
    """
    own = source.read_bytes() if source.is_file() else os.urandom(16)
    ours = b"".join(map(_digest, sorted(covered(modules))))
    tools = sys.platform, numba.__version__, llvmlite.__version__, llvm_target()
    digest = hashlib.sha256(ours + own + repr((tools, label, variant)).encode()).hexdigest()
    return f"{label.replace('.', '_')}_{digest[:24]}"
