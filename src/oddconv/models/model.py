"""A loaded model: its inputs and outputs, and running it."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import lowering, schema
from oddconv.models.graph.epilogue import fold_epilogues
from oddconv.models.graph.offsets import fold_offset_packing
from oddconv.models.importers import dialects
from oddconv.models.importers.importing import import_model
from oddconv.models.onnx_tools import graphs
from oddconv.models.runner.execution import Runner, Timing


class TensorInfo(NamedTuple):
    """The name, dtype and shape of a model's input or output.

    An axis of any length is a name or None. `dtype` and `shape` are None where the file does not tell.

    Example:
        >>> print(TensorInfo("image", np.dtype("float32"), ("batch", 3, None, None)))
        image: float32 [batch, 3, ?, ?]
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: graphs.Dims | None

    @classmethod
    def of(cls, value: ir.Value) -> "TensorInfo":
        name = str(value.meta.get("name", value.name))
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            return cls(name, None, None)
        return cls(name, value.dtype.numpy(), graphs.dims(value))

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype or 'any'} {shape_text(self.shape)}"


def shape_text(shape: graphs.Dims | None) -> str:
    """A shape as messages show it, with ? for a free axis that has no name."""
    return "[...]" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def load(path: str | os.PathLike[str]) -> "Model":
    """Open a model file, ready to run on the CPU.

    Deformable, sparse and depthwise transposed nodes run on our kernels, and the rest on ONNX Runtime.

    Args:
        path: An .onnx file, a Paddle .pdmodel or .json file, or a folder that holds one of them.

    Raises:
        ValueError: The file is missing or damaged, or has a node that cannot be run.

    Example:
        >>> import numpy as np, onnx, oddconv
        >>> text = '<ir_version: 9, opset_import: ["" : 19]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
        >>> onnx.save(onnx.parser.parse_model(text), "relu.onnx")
        >>> model = oddconv.load("relu.onnx")
        >>> model
        <oddconv model (x: float32 [n]) -> (y: float32 [n])>
        >>> model.run({"x": np.array([-1, 2], np.float32)})
        {'y': array([0., 2.], dtype=float32)}
    """
    return Model(path)


def fuse(model: ir.Model) -> tuple[ir.Model, Counter[tuple[str, str]]]:
    """An imported model as it is run: with all that our nodes can do folded into them.

    Also returns how many standard nodes of each (dialect, op type) became ours.
    """
    model = lowering.lower_subgraphs(model)
    claimed = dialects.claim_transposed(model.graph) + dialects.claim_attention(model.graph)
    fold_offset_packing(model.graph)
    fold_epilogues(model.graph)
    graphs.remove_dead(model.graph)
    return model, claimed


class Model:
    """A loaded model. `oddconv.load` makes one, and has an example.

    Threads may share a model, and it keeps working after a fork.

    Attributes:
        inputs: The name, dtype and shape of each input, as a `TensorInfo`.
        outputs: The same for each output.
        metadata: The file's metadata, as strings by key.
        grid: A sparse model's (batch size, *grid), where the file fixes them. Otherwise None.
        dialects: How many nodes of each (dialect, op type) were recognised.
        steps: The (name, op) of each step, in the order in which they run.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        model, found = import_model(path)
        self.inputs = tuple(map(TensorInfo.of, model.graph.inputs))
        self.outputs = tuple(map(TensorInfo.of, model.graph.outputs))
        self.metadata = dict(model.metadata_props)
        self.grid = _first_extent(model.graph)
        with graphs.blaming(str(path)):
            model, claimed = fuse(model)
            self.dialects = found + claimed
            self._runner = Runner(model)
        self.steps = self._runner.steps
        self._output_names = [output.name for output in self.outputs]
        self._accepted: list[object] = [None] * len(self.inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model.

        Args:
            inputs: An array for each of `self.inputs`, by name, with its dtype and shape. None is written to.

        Returns:
            The outputs by name, in the model's order. They are the caller's own: no later run changes them.

        Raises:
            ValueError: An input is missing, unknown or of the wrong shape, or a node refuses its values.
            TypeError: An input has the wrong dtype.
        """
        return dict(zip(self._output_names, self._runner.run(self._checked(inputs)), strict=True))

    def profile(self, inputs: Mapping[str, Any]) -> list[Timing]:
        """Run the model once on `inputs`, as `run` does, and return each step's kernel, time and output shapes."""
        timings: list[Timing] = []
        self._runner.run(self._checked(inputs), timings)
        return timings

    def __repr__(self) -> str:
        return f"<oddconv model ({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})>"

    def _checked(self, inputs: Mapping[str, Any]) -> list[Any]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            names = [info.name for info in self.inputs]
            raise TypeError(f"inputs must be a dict of arrays with the keys {names}, got a {type(inputs).__name__}")
        if len(inputs) != len(self.inputs):
            raise self._wrong_names(inputs)
        arrays = []
        for index, info in enumerate(self.inputs):
            if info.name not in inputs:
                raise self._wrong_names(inputs)
            array = inputs[info.name]
            if info.dtype is not None:
                array = np.asarray(array)
                if self._accepted[index] != (signature := (array.shape, array.dtype)):
                    _check_input(info, array)
                    self._accepted[index] = signature
            arrays.append(array)
        return arrays

    def _wrong_names(self, inputs: Mapping[str, Any]) -> ValueError:
        names = [info.name for info in self.inputs]
        faults = {
            "missing": [name for name in names if name not in inputs],
            "unknown": [n for n in inputs if n not in names],
        }
        told = " and ".join(f"{fault} inputs {listed}" for fault, listed in faults.items() if listed)
        return ValueError(f"{told}; the model takes {'; '.join(map(str, self.inputs)) or 'none'}")


def _check_input(info: TensorInfo, array: Array) -> None:
    if array.dtype != info.dtype and not (info.dtype == np.dtype(object) and array.dtype.kind == "U"):
        raise TypeError(f"the input {info.name!r} must be {info.dtype}, got {array.dtype}; use .astype('{info.dtype}')")
    if info.shape is not None and (
        len(info.shape) != array.ndim
        or any(isinstance(n, int) and n != m for n, m in zip(info.shape, array.shape, strict=True))
    ):
        raise ValueError(
            f"the input {info.name!r} must have shape {shape_text(info.shape)}, got {shape_text(array.shape)}"
        )


def _first_extent(graph: ir.Graph) -> tuple[int, ...] | None:
    """The batch size and grid of a sparse model's input, where the file fixes them."""
    sparse = (node for node in graph if graphs.is_ours(node, schema.RULEBOOK, schema.TO_DENSE))
    extent = next((graphs.constant(graphs.operands(node)["extent"]) for node in sparse), None)
    return None if extent is None else tuple(extent.ravel().tolist())
