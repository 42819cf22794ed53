"""Checks on the files that a model is read from."""

from pathlib import Path

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def check_file(path: Path, what: str) -> None:
    """Refuse a path that is missing, unreadable, empty, not a plain file, or a Git LFS pointer."""
    try:
        if not path.is_file():
            raise ValueError(f"{what} {path} {'is not a file' if path.exists() else 'does not exist'}")
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ValueError(f"{what} {path} cannot be read: {error.strerror}") from error
    if not head:
        raise ValueError(f"{what} {path} is empty")
    if head == _LFS_POINTER:
        raise ValueError(f"{what} {path} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")


def read_bytes(path: Path, what: str) -> bytes:
    """The content of a file that passes `check_file`."""
    check_file(path, what)
    return path.read_bytes()
