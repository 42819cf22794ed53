"""The cache folder, which holds compiled CPU kernels and the verdicts on GPU kernels.

A file's name covers all that went into it, so none is ever stale. The cache only saves time: a folder that cannot be
written is still read, and a file that is damaged, misnamed or open to others' writing counts as missing.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_CHECKSUM = hashlib.sha256().digest_size


def folder() -> Path | None:
    """The cache folder.

    ODDCONV_CACHE_DIR, or `oddconv` inside NUMBA_CACHE_DIR, XDG_CACHE_HOME or ~/.cache. None with no home.
    """
    if chosen := os.environ.get("ODDCONV_CACHE_DIR"):
        return Path(chosen)
    try:
        parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        return None
    return Path(parent) / "oddconv"


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _is_trusted(file: os.stat_result) -> bool:
    """Whether only this user, root or whoever installed oddconv can have written a file."""
    if not hasattr(os, "geteuid"):
        return True
    owners = os.geteuid(), 0, os.stat(__file__).st_uid
    return file.st_uid in owners and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(name: str) -> bytes | None:
    if (place := folder()) is not None:
        with suppress(OSError), open(place / f"{name}.bin", "rb") as file:
            checksum = file.read(_CHECKSUM)
            content = file.read()
            if checksum == _checksum(name, content) and _is_trusted(os.fstat(file.fileno())):
                return content
    return None


def write(name: str, content: bytes) -> None:
    """Store a file atomically, with a checksum, if the folder can be written to.

    Others may read the file, so that an image built by one user serves another.
    """
    if (place := folder()) is not None:
        with suppress(OSError):
            for missing in reversed([path for path in (place, *place.parents) if not path.exists()]):
                missing.mkdir(0o755, exist_ok=True)
            handle, partial = tempfile.mkstemp(".part", dir=place)
            try:
                with open(handle, "wb") as file:
                    file.write(_checksum(name, content) + content)
                os.chmod(partial, 0o644)
                os.replace(partial, place / f"{name}.bin")
            finally:
                Path(partial).unlink(missing_ok=True)
