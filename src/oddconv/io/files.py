"""Opening input files with clear errors, and writing output files whole or not at all."""

import contextlib
import importlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_unfinished: set[Path] = set()


def optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a package of one of our extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {error.name or module}; run: pip install 'oddconv[{extra}]'") from error


@contextlib.contextmanager
def reading(path: PathLike, what: str) -> Iterator[Path]:
    """Give the path of a non-empty file. Whatever a parser raises in the block becomes a ValueError naming it."""
    file = Path(path)
    if not file.is_file():
        raise ValueError(f"{file} {'is not a file' if file.exists() else 'does not exist'}; expected {what}")
    try:
        with file.open("rb") as stream:
            start = stream.read(64)
        if not start:
            raise ValueError("the file is empty")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; fetch the data with: git lfs pull")
        yield file
    except (ImportError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # parsers answer damaged files with errors of every class; a Rust panic is one
        reason = error if isinstance(error, ValueError | OSError) else f"it is damaged or cut short ({error!r})"
        raise ValueError(f"cannot read {file} as {what}: {reason}") from error


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Refuse a place where a file cannot be put, or where it would replace one of `inputs`. Follows links."""
    target = Path(os.path.realpath(path))
    if target.exists():
        if not target.is_file():
            raise ValueError(f"the output {path} is {'a folder' if target.is_dir() else 'no plain file'}; name a file")
        if any(os.path.exists(source) and target.samefile(source) for source in inputs):
            raise ValueError(f"the output {path} is also an input; choose another name")
    if not target.parent.is_dir():
        raise ValueError(f"the folder of the output {path} does not exist; create it first")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"the folder of the output {path} is not writable; choose another")
    return target


@contextlib.contextmanager
def whole_file(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Give a temporary path to write, which takes the place of `path` only if the block succeeds."""
    target = check_output(path, inputs)
    temporary = target.with_name(f".oddconv-{secrets.token_hex(8)}.part")
    _unfinished.add(temporary)
    try:
        with temporary.open("xb") as stream:
            _claim(stream)
            yield temporary
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
        _unfinished.discard(temporary)


def discard_unfinished() -> None:
    """Remove the temporary files of this process, which is about to exit without unwinding."""
    for temporary in list(_unfinished):
        temporary.unlink(missing_ok=True)


def discard_abandoned(folder: Path) -> None:
    """Remove the temporary files that killed processes left in a folder, but none that is still being written."""
    with contextlib.suppress(OSError):
        for temporary in filter(os.path.isfile, folder.glob(".oddconv-*.part")):
            with contextlib.suppress(OSError):
                with temporary.open("r+b") as stream:
                    abandoned = _claim(stream)
                if abandoned:
                    temporary.unlink()


def _claim(stream: BinaryIO) -> bool:
    """Lock a file until it is closed. False if another has it locked."""
    if sys.platform != "win32":  # where an open file cannot be removed anyway
        import fcntl

        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some file systems have no locks
            return not isinstance(error, BlockingIOError)
    return True
