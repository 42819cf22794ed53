"""The folder of a build, whose files are written all or not at all, and replace only those of an earlier build."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from oddconv.io.files import check_output, whole_file
from oddconv.native.linking import LIBRARY

MODEL = "model.onnx"
EXAMPLE = "example.cpp"
CHECKSUMS = "oddconv.sha256"  # as sha256sum writes them; by these the next build knows what it may replace


def check_folder(folder: Path, inputs: Sequence[Path]) -> None:
    """Refuse a folder that cannot be written, or where a build would replace one of `inputs` or the user's own file."""
    if not os.path.lexists(folder):
        check_output(folder)
        return
    if not folder.is_dir():
        raise ValueError(f"the output {folder} is no folder; name a folder, such as built")
    checksums = check_output(folder / CHECKSUMS, inputs)
    written = checksums.read_bytes().splitlines(keepends=True) if checksums.exists() else []
    for name in (MODEL, LIBRARY, EXAMPLE):
        file = check_output(folder / name, inputs)
        if file.exists() and _checksum(name, file.read_bytes()) not in written:
            raise ValueError(f"{folder / name} is not as a build left it; move it away, or choose another folder")


def write_folder(folder: Path, files: Mapping[str, bytes], inputs: Sequence[Path]) -> None:
    """Write these contents by name. None takes its place before all are on the disk."""
    check_folder(folder, inputs)
    checksums = b"".join(_checksum(name, content) for name, content in files.items())
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        with contextlib.ExitStack() as unfinished:
            for name, content in {**files, CHECKSUMS: checksums}.items():
                with unfinished.enter_context(whole_file(folder / name, inputs)).open("wb") as stream:
                    stream.write(content)
                    stream.flush()
                    os.fsync(stream.fileno())
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _checksum(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()
