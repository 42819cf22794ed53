"""A run's outputs as an `.npz` file, which can carry a stamp of what it was made from."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from oddconv.base.checks import Array
from oddconv.cli.stamps import MARK, Stamp
from oddconv.io.files import whole_file


def save_results(
    path: Path, arrays: Mapping[str, Array], inputs: Iterable[Path] = (), stamp: Stamp | None = None
) -> None:
    """Write `arrays` atomically as an `.npz` file that replaces none of `inputs`. Unlike `savez`, any key will do."""
    with whole_file(path, inputs) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.comment = stamp.encode() if stamp else b""
        for name, value in arrays.items():
            if not isinstance(value, np.ndarray | np.generic):
                raise ValueError(f"the output {name!r} is no tensor, so it cannot be saved; use oddconv.load instead")
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.extra = MARK if stamp else b""
            with archive.open(entry, "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype == object else value, allow_pickle=False)
