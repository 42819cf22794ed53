"""The stamp in each output of a batch: a stored format that records what it was made from, so a rerun can skip it.

Version 3 is `oddconv DIGEST FOLDER/NAME`: NAME is the input file's, and FOLDER a digest of the relative path to its
folder. Version 2 has no `FOLDER/`. Version 1 has no NAME either, and a digest of sizes and times. That equals no digest
of contents, so such an output counts as a batch's own, and as out of date.
"""

import hashlib
import os
import re
import struct
import zipfile
from pathlib import Path
from typing import NamedTuple

# The stamp is the archive's comment, at its very end. This extra field of the first member survives truncation.
MARK = struct.pack("<2sH7s", b"oc", 7, b"oddconv")
_STAMP = re.compile(rb"oddconv ([0-9a-f]{64})(?: (?:([0-9a-f]+)/)?(.+))?", re.DOTALL)
_MEMBER = struct.Struct("<4s22xH2x")  # a zip member's signature, and the length of its name


class Stamp(NamedTuple):
    """What a batch's output was made from. It is stored as the comment of the `.npz` archive."""

    digest: str  # of the model's files, the flags and the input files; empty if the output was cut short
    name: str  # of the input file; empty if unknown
    folder: str = ""  # tells the input's folder from others; empty if unknown

    def encode(self) -> bytes:
        return os.fsencode(f"oddconv {self.digest} {self.folder}/{self.name}")


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def stamp_for(recipe: str, source: Path, target: Path) -> Stamp:
    """The stamp that the output of this input should have at `target`."""
    digest = hashlib.sha256(f"{recipe} {file_digest(source)}".encode()).hexdigest()
    return Stamp(digest, source.name, _way(target.parent, source.parent))


def _way(start: Path, end: Path) -> str:
    """A digest of the relative path between two folders. It gives no name away, and survives moving both together."""
    here = Path(os.path.realpath(start))
    there = Path(os.path.realpath(end))
    way = os.path.relpath(there, here) if here.drive == there.drive else there
    return hashlib.sha256(os.fsencode(way)).hexdigest()[:16]


def stamp_of(path: Path) -> Stamp | None:
    """Read a file's stamp. None if no batch wrote it; an empty stamp if one did, but the file is truncated."""
    if not os.path.isfile(path):  # opening a pipe would hang
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            found = _STAMP.fullmatch(archive.comment)
        if found:
            return Stamp(found[1].decode(), os.fsdecode(found[3] or b""), os.fsdecode(found[2] or b""))
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        pass
    return Stamp("", "") if _is_marked(path) else None


def _is_marked(path: Path) -> bool:
    """Whether the first member of a zip file carries `MARK`."""
    try:
        with path.open("rb") as stream:
            signature, name_length = _MEMBER.unpack(stream.read(_MEMBER.size))
            stream.seek(name_length, os.SEEK_CUR)
            return bool(signature == b"PK\x03\x04" and stream.read(len(MARK)) == MARK)
    except (OSError, struct.error):
        return False
