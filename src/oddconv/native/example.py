"""The C++ example of a build: `c/example.cpp`, with a line for each of the model's inputs."""

import string
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models.model import TensorInfo, shape_text
from oddconv.native.linking import SOURCES
from oddconv.native.tables import c_string

_SIDE = 64  # for a free axis other than the first


def example(inputs: Sequence[TensorInfo], samples: Mapping[str, Array]) -> str:
    """The program. Free axes get the lengths that they have in `samples`, where that has the input."""
    lines = [_line(number, info, samples.get(info.name)) for number, info in enumerate(inputs)]
    names = ", ".join(c_string(info.name) for info in inputs)
    template = string.Template((SOURCES / "example.cpp").read_text(encoding="utf-8"))
    return template.safe_substitute(names=names, inputs="\n".join(lines))


def _line(number: int, info: TensorInfo, sample: Array | None) -> str:
    if info.dtype is None or info.dtype.kind not in "biuf" or (info.shape is None and sample is None):
        return "    inputs.emplace_back(nullptr);  // make this one yourself: it is no numeric tensor of known rank"
    declared = (None,) * np.asarray(sample).ndim if info.shape is None else info.shape
    lengths = (1, *[_SIDE] * len(declared)) if sample is None else np.shape(sample)
    shape = ", ".join(str(n if isinstance(n, int) else lengths[axis]) for axis, n in enumerate(declared))
    free = [axis for axis, n in enumerate(declared) if not isinstance(n, int)]
    kind = f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{ir.DataType.from_numpy(info.dtype).name}"
    arguments = f"file({number}), {kind}, {info.dtype.itemsize}, {{{shape}}}, {free[0] if len(free) == 1 else -1}"
    anonymous = tuple(n if isinstance(n, int) else None for n in declared)
    return f"    inputs.push_back(tensor({arguments}));  // {shape_text(anonymous)}"
