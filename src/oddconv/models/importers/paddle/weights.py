"""Reads a `.pdiparams`: nameless tensors end to end, in the sorted order of the parameters' names."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from oddconv.base.checks import Array
from oddconv.models.importers.files import check_file
from oddconv.models.importers.paddle import messages
from oddconv.models.importers.paddle.program import DTYPES, VarType

_HEADER = struct.Struct("<IQII")  # version, LoD levels, tensor version, bytes of TensorDesc
# In the name of a recurrent layer's dropout state. save_inference_model stores that, and paddle.jit.save does not.
_OPTIONAL = "__non_persistable"


def read_weights(path: Path, declared: Mapping[str, VarType]) -> dict[str, Array]:
    """Read the parameters that a model declares, checking each against its declaration."""
    if not declared:
        return {}
    check_file(path, "the weights file")
    size = path.stat().st_size
    weights = {}
    with path.open("rb") as file:
        for name in sorted(declared):
            if _OPTIONAL in name:
                _skip_if_stored(file, size, declared[name])
                continue
            try:
                weights[name] = _read_tensor(file, size, declared[name])
            except EOFError:
                raise ValueError(
                    f"the weights file {path} is truncated or belongs to another model: it ends in parameter "
                    f"{name!r}, number {len(weights) + 1} of {len(declared)}"
                ) from None
            except ValueError as error:
                raise ValueError(f"the weights file {path} does not match the model at {name!r}: {error}") from error
        if file.tell() < size:
            raise ValueError(
                f"the weights file {path} does not match the model: {size - file.tell():,} bytes are left "
                f"after its {len(declared)} parameters"
            )
    return weights


def _skip_if_stored(file: BinaryIO, size: int, declared: VarType) -> None:
    start = file.tell()
    try:
        _read_tensor(file, size, declared)
    except (EOFError, ValueError):
        file.seek(start)


def _read_tensor(file: BinaryIO, size: int, declared: VarType) -> Array:
    def take(count: int) -> bytes:
        if count > size - file.tell():
            raise EOFError
        return file.read(count)

    version, levels, tensor_version, length = _HEADER.unpack(take(_HEADER.size))
    if version or levels or tensor_version:
        raise ValueError("no tensor starts there; give the .pdiparams that paddle.jit.save wrote, not a .pdparams")
    desc = messages.parse("TensorDesc", take(length))
    stored = VarType("dense", DTYPES.get(desc.dtype), tuple(desc.dims))
    if stored.dtype is None or stored != declared or min(stored.dims, default=0) < 0:
        raise ValueError(f"the model declares {_describe(declared)}, and the file holds {_describe(stored)}")
    dtype = stored.dtype.numpy()
    return np.frombuffer(take(math.prod(stored.dims) * dtype.itemsize), dtype).reshape(stored.dims)


def _describe(tensor: VarType) -> str:
    return f"{'an unsupported dtype' if tensor.dtype is None else tensor.dtype.numpy()} {list(tensor.dims)}"
