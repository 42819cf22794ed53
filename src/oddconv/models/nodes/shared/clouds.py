"""Points and their counts as a node's inputs: checked, named for a step, in standard ONNX, and in the library."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models.nodes.record import Given
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.common import INT64
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import A


def check_axes(given: Given, name: str, *axes: int | str) -> None:
    """Raise if the graph says that an input has another shape. A string stands for any length."""
    shape = graphs.dims(given.get(name))
    if shape is None:
        return
    fixed = [(n, m) for n, m in zip(axes, shape, strict=False) if isinstance(n, int) and isinstance(m, int)]
    if len(shape) != len(axes) or any(n != m for n, m in fixed):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, axes))}], got {list(shape)}")


def check_integers(given: Given, name: str, *axes: int | str) -> None:
    """`check_axes`, for an input that must be int32 or int64."""
    if name in given and given[name].dtype not in (None, ir.DataType.INT32, ir.DataType.INT64):
        raise TypeError(f"{name} must be int32 or int64, got {str(given[name].dtype).lower()}")
    check_axes(given, name, *axes)


def check_one_dtype(given: Given, first: str, second: str) -> None:
    dtypes = [str(given[name].dtype).lower() for name in (first, second) if name in given and given[name].dtype]
    if len(set(dtypes)) > 1:
        raise TypeError(f"{first} and {second} must have one dtype, got {' and '.join(dtypes)}")


class PointStep(NodeStep[A]):
    """The step of a node with optional inputs, which an operator takes by name."""

    def __init__(self, node: ir.Node, attrs: A) -> None:
        super().__init__(node, attrs)
        self._names = list(graphs.operands(node))

    def operands(self, arrays: Sequence[Array], *names: str) -> dict[str, Array | None]:
        """These inputs, with float16 as float32, and None for one that the node leaves out."""
        given = dict(zip(self._names, arrays, strict=True))
        return {name: common.as_computed(given[name]) if name in given else None for name in names}


def computing_dtype(points: ir.Value) -> ir.DataType:
    return ir.DataType.DOUBLE if points.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


def guarded(b: Builder, matrix: ir.Value) -> ir.Value:
    """Require a runtime that really has int64. On a vector, OpenVINO would drop the guard as having no effect."""
    return guards.with_wide_integers(b, matrix, "point operators")


class Cloud(NamedTuple):
    """Points in standard ONNX, with counts that have been checked."""

    columns: list[ir.Value]  # x, y and z, [n] each
    counts: ir.Value  # int64 [samples]
    starts: ir.Value  # int64 [samples + 1]

    def sample(self, b: Builder, number: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """The first row [1] and the columns of the sample whose number is in `number` [1]."""
        first = b.Gather(self.starts, number)
        end = b.Add(first, b.Gather(self.counts, number))
        return first, [b.Slice(column, first, end) for column in self.columns]


def lowered_cloud(b: Builder, given: Given, name: str, counts_name: str) -> Cloud:
    """A run fails unless the points are [n, 3], and the counts share them out."""
    points = guarded(b, b.Cast(given[name], to=int(computing_dtype(given["points"]))))
    split = b.node("Split", [b.Transpose(points, perm=[1, 0]), [1, 1, 1]], outputs=3)
    rows = b.Shape(given[name], end=1)
    counts = b.Cast(given.get(counts_name, rows), to=INT64)
    starts = b.CumSum(b.Concat([0], counts, axis=0), 0)
    fits = b.Concat(common.within(b, counts, 0, b.Add(rows, 1)), b.Equal(b.Gather(starts, [-1]), rows), axis=0)
    message = f"{counts_name} must not be negative, and must add up to the rows of {name}"
    return Cloud([b.Squeeze(column, [0]) for column in split], counts, require_all(b, starts, fits, message))


def squared_distances(b: Builder, points: Sequence[ir.Value], centres: Sequence[ir.Value]) -> ir.Value:
    """Between two sets of columns, which broadcast. Each step is rounded as in the definition."""
    gaps = [b.Sub(column, centre) for column, centre in zip(points, centres, strict=True)]
    x, y, z = (b.Mul(gap, gap) for gap in gaps)
    return b.Add(b.Add(x, y), z)


def zero_and_infinity(dtype: ir.DataType) -> tuple[Array, Array]:
    return np.array(0, dtype.numpy()), np.array(np.inf, dtype.numpy())


def native_integers(n: NativeNode, given: Given, name: str, length: int | None = None) -> View:
    """An input of one axis, as int64."""
    value = given[name]
    if value.dtype == ir.DataType.INT32:
        value = n.b.Cast(value, to=INT64)
        value.dtype = ir.DataType.INT64
    return n.input(name, value, (length,))


def native_cloud(
    n: NativeNode, given: Given, name: str, counts_name: str, samples: int | None = None
) -> tuple[View, View]:
    """Points [n, 3], and their int64 counts [samples]. A size of None is any."""
    points = n.input(name, given[name], (None, 3))
    if counts_name not in given:
        return points, n.plan.integers(points.shape[:1])
    return points, native_integers(n, given, counts_name, samples)
