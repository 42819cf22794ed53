"""What the runner asks of a step, and what the steps for our nodes share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from oddconv.dispatch.plan import Plan
from oddconv.dispatch.registry import Key
from oddconv.models import graphs
from oddconv.ops.checks import ITEMSIZE, Array, float_dtype
from oddconv.ops.memory import check_fits


class Step:
    """Takes an array for each of `reads`, and gives one for each of `writes`. Threads may share a step."""

    name: str
    op: str
    label: str
    reads: Sequence[ir.Value]
    writes: Sequence[ir.Value]
    fresh: ClassVar[bool] = True  # whether its results share memory with nothing else

    def run(self, *arrays: Any) -> Sequence[Any]:
        raise NotImplementedError


class NodeStep(Step):
    """Runs one node of ours."""

    def __init__(self, node: ir.Node) -> None:
        self.name, self.op, self.label = str(node.name), node.op_type, graphs.label(node)
        self.attrs = graphs.attributes(node)
        self.reads, self.writes = list(graphs.operands(node).values()), node.outputs


class Convolution(NodeStep):
    """Keeps a plan with packed weights, and the problem for the latest shapes."""

    key: ClassVar[Key]

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        given = graphs.operands(node)
        known = {name: graphs.constant(given.get(name)) for name in ("weight", "bias")}
        self._constants = {name: array for name, array in known.items() if array is not None}
        self._names = [name for name in given if name not in self._constants]
        self.reads = [given[name] for name in self._names]
        self._plan = Plan(self.key, self.arrange(dict(self._constants)))
        self._latest: tuple[Any, Any, bool] = (None, None, True)

    def describe(self, operands: dict[str, Array], dtype: str, relu: bool) -> Any:
        """Validate the node's operands, and return their problem."""
        raise NotImplementedError

    def arrange(self, operands: dict[str, Array]) -> dict[str, Array]:
        """Turn some of the node's operands into the kernel's."""
        return operands

    def result(self, y: Array) -> Array:
        """Turn the kernel's result into the node's."""
        return y

    def out_shape(self, problem: Any) -> tuple[int, ...]:
        return tuple(problem.out_shape)

    def run(self, *arrays: Array) -> Sequence[Array]:
        operands = dict(zip(self._names, arrays, strict=True))
        signature, problem, fused = self._latest
        if signature != (found := [(array.shape, array.strides) for array in arrays]):
            problem, fused = self._examine({**operands, **self._constants})
            self._latest = (found, problem, fused)
        residual = None if fused else operands.pop("residual")
        y = self.result(self._plan.run(problem, **self.arrange(operands)))
        if residual is None:
            return (y,)
        y = np.ascontiguousarray(y + residual, y.dtype)
        return (np.maximum(y, 0, out=y) if self.attrs["relu"] else y,)

    def _examine(self, operands: dict[str, Array]) -> tuple[Any, bool]:
        """The problem, and whether the kernel can do the whole epilogue: not if the residual is broadcast."""
        order = ("x", "features", "offset", "weight", "mask", "bias", "residual")
        dtype = float_dtype(**{name: operands[name] for name in order if name in operands})
        problem = self.describe(operands, dtype, bool(self.attrs.get("relu")))
        check_fits("the output", problem.out_shape, ITEMSIZE[dtype])
        if "residual" not in operands or operands["residual"].shape == self.out_shape(problem):
            return problem, True
        return self.describe(operands, dtype, False), False


def expect_count(name: str, declared: int, found: int) -> None:
    if declared != found:
        raise ValueError(f"the attribute {name} is {declared}, but the operands' shapes mean {found}")
