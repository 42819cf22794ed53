"""The ONNX values that stand for Paddle's variables, and a graph builder that tracks their dtypes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx.defs
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir import DataType

from oddconv.base.checks import Array
from oddconv.models.importers.paddle import ranks as open_ranks
from oddconv.models.importers.paddle.program import Dims
from oddconv.models.onnx_tools.builder import OPSET, Builder

SMALL = 1024  # constants of up to this many elements are worked out on import
LAST = 2**63 - 1  # as the end of a slice: all the rest
_DIMS = "paddle.dims"


@dataclass(frozen=True)
class Sparse:
    """A COO tensor, as the `oddconv` nodes take it. `canonical` rows are sorted, with no site twice."""

    coords: ir.Value
    features: ir.Value
    extent: ir.Value  # a constant
    index_dtype: DataType
    canonical: bool = False
    # The kernel size of each keyed layer that it has passed through; None if that layer's sites were others.
    keys: Mapping[str, list[int] | None] = field(default_factory=dict)


# A tensor or tensor array, a COO tensor, or one of PIR's lists.
Item = ir.Value | Sparse | list[ir.Value]


def dtype_of(value: ir.Value) -> DataType:
    assert value.dtype is not None, f"TypedBuilder left {value.name} without a dtype"
    return value.dtype


def is_array(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def constant(value: ir.Value) -> Array | None:
    return None if value.const_value is None else value.const_value.numpy()


def declare(value: ir.Value, dims: Dims) -> ir.Value:
    """Note what Paddle says of a value's shape. It stays out of the ONNX graph, since it is not always right."""
    value.meta.setdefault(_DIMS, tuple(size if size >= 0 else -1 for size in dims))
    return value


def declared_dims(value: ir.Value) -> Dims | None:
    return tuple(value.const_value.shape.numpy()) if value.const_value is not None else value.meta.get(_DIMS)


def dims_of(value: ir.Value, *ranks: int) -> Dims:
    """A value's sizes, -1 where unknown. With `ranks`, its number of axes must be one of them."""
    dims = declared_dims(value)
    open_ranks.rely_on(value)
    if dims is None:
        raise ValueError("the file does not say how many axes one of its inputs has")
    if ranks and len(dims) not in ranks:
        raise ValueError(f"an input of shape {list(dims)} should have {' or '.join(map(str, ranks))} axes")
    return dims


def axis_of(value: ir.Value, axis: int) -> int:
    """`axis`, counted from the front."""
    rank = len(dims_of(value))
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside an input of {rank} axes")
    return axis % rank


def as_dtype(numbers: ArrayLike, dtype: DataType) -> Array:
    """Convert as C++ does, except that a float beyond a signed integer type saturates."""
    array = np.asarray(numbers)
    if array.dtype.kind == "f" and dtype.is_integer():
        limits = np.iinfo(dtype.numpy() if dtype.is_signed() else np.int32)
        whole = [min(max(int(number), limits.min), limits.max) for number in np.nan_to_num(array).flat]
        array = np.array(whole, np.int64).reshape(array.shape)
    with np.errstate(over="ignore"):
        return array.astype(dtype.numpy())


@functools.cache
def _dtype_rule(op_type: str, output: int) -> int | DataType | None:
    """The input that an output takes its dtype from, or its one possible dtype, by ONNX's schema."""
    schema = onnx.defs.get_schema(op_type, OPSET)
    formal = schema.outputs[min(output, len(schema.outputs) - 1)]
    if len(formal.types) == 1:
        return DataType[next(iter(formal.types)).removeprefix("tensor(").rstrip(")").upper()]
    return next((index for index, item in enumerate(schema.inputs) if item.type_str == formal.type_str), None)


class TypedBuilder(Builder):
    """A `Builder` that gives every value a dtype and a unique name, with helpers that the converters share."""

    def __init__(self, graph: ir.Graph, serials: Iterator[int] | None = None) -> None:
        super().__init__(graph)
        self._serials = serials or itertools.count()
        self.label = "paddle"  # starts the names of new nodes

    def node(
        self,
        op_type: str,
        inputs: Iterable[Any],
        attributes: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> Sequence[ir.Value]:
        results = super().node(op_type, inputs, attributes, outputs=outputs, domain=domain)
        node = self.graph[-1]
        node.name = self._name()
        for position, result in enumerate(results):
            result.name = f"{node.name}:{position}"
            rule = None if domain else _dtype_rule(op_type, position)
            if isinstance(rule, DataType):
                result.dtype = rule
            elif rule is not None and (source := node.inputs[rule]) is not None:
                result.type = source.type
        return results

    def _name(self) -> str:
        return f"{self.label}#{next(self._serials)}"

    def like(self, number: Any, other: ir.Value) -> ir.Value:
        return self.const(as_dtype(number, dtype_of(other)))

    def cast(self, value: ir.Value, dtype: DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (array := constant(value)) is not None and array.size <= SMALL:
            return self.const(as_dtype(array, dtype))
        result = typed(self.Cast(value, to=int(dtype)), dtype)
        open_ranks.inherit(result, [value])
        return result if (dims := declared_dims(value)) is None else declare(result, dims)

    def floating(self, value: ir.Value) -> ir.Value:
        """Integers as float32, which is how Paddle's float functions take them."""
        return value if dtype_of(value).is_floating_point() else self.cast(value, DataType.FLOAT)

    def at_least_float32(self, value: ir.Value) -> ir.Value:
        return value if value.dtype == DataType.DOUBLE else self.cast(value, DataType.FLOAT)

    def round(self, value: ir.Value, to_even: bool) -> ir.Value:
        """Round to the nearest integer. Halves go to the even neighbour if `to_even`, and otherwise away from zero."""
        even = self.Round(value)
        half = self.like(0.5, value)
        if to_even:
            return even
        tied = self.Equal(self.Abs(self.Sub(value, even)), half)
        return self.Where(tied, self.Add(value, self.Mul(self.Sign(value), half)), even)

    def reshape(self, value: ir.Value, shape: list[int]) -> ir.Value:
        """Reshape to a `shape` that has no 0. A small constant stays a constant."""
        if (array := constant(value)) is not None and 0 < array.size <= SMALL:
            return self.const(array.reshape(shape))
        return self.Reshape(value, shape)

    def vector(self, parts: Iterable[Any]) -> ir.Value:
        """One int64 vector of these integers, lists and tensors. It is a constant if they all are."""
        values = [part if isinstance(part, ir.Value) else self.const(part, np.int64) for part in parts]
        arrays = [array for array in map(constant, values) if array is not None and array.size <= SMALL]
        if len(arrays) == len(values):
            return self.const([number for array in arrays for number in as_dtype(array, DataType.INT64).flat], np.int64)
        return self.Concat(*(self.Reshape(self.cast(value, DataType.INT64), [-1]) for value in values), axis=0)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as an int64 scalar."""
        return self.Gather(self.Shape(value), axis)

    def positions(self, count: ir.Value | int) -> ir.Value:
        """`arange(count)`, in int64."""
        return self.Range(0, count, 1)

    def true_positions(self, mask: ir.Value) -> ir.Value:
        """The indices at which a boolean vector is true."""
        return self.Squeeze(self.NonZero(mask), [0])

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        if list(perm) == sorted(perm):
            return value
        dims = dims_of(value, len(perm))
        return declare(self.Transpose(value, perm=list(perm)), tuple(dims[axis] for axis in perm))

    def top(self, value: ir.Value, count: ir.Value, axis: int = -1, largest: bool = True) -> Sequence[ir.Value]:
        """`TopK`: the `count` largest or smallest values, sorted, and their indices. Equal values keep their order."""
        return self.node("TopK", [value, self.vector([count])], {"axis": axis, "largest": largest}, outputs=2)

    def blank(self, like: ir.Value) -> ir.Value:
        """An empty tensor or array with the type of `like`, for a variable that nothing has written yet."""
        return self.empty_array(dtype_of(like)) if is_array(like) else self.like([], like)

    def empty_array(self, dtype: DataType) -> ir.Value:
        array = self.SequenceEmpty(dtype=int(dtype))
        array.type = ir.SequenceType(ir.TensorType(dtype))
        return array

    def branch(
        self, condition: ir.Value, *branches: Callable[["TypedBuilder"], Sequence[ir.Value | None]]
    ) -> Sequence[ir.Value]:
        """Write an `If`. Each of the two `branches` returns a value for each result, or None to leave it unwritten."""
        inner = [self._subgraph([]) for _ in branches]
        results = [build(b) for build, b in zip(branches, inner, strict=True)]
        for choices in zip(*results, strict=True):
            # Paddle fills a variable that one branch leaves unset with a constant of any dtype.
            model = min((value for value in choices if value is not None), key=lambda v: v.const_value is not None)
            for b, value in zip(inner, choices, strict=True):
                b.graph.outputs.append(b.Identity(b._conform(value, model)))
        graphs = {"then_branch": inner[0].graph, "else_branch": inner[1].graph}
        return self._control("If", [condition], graphs, inner[0].graph.outputs)

    def loop(
        self,
        count: ir.Value | None,
        condition: ir.Value | None,
        initial: Sequence[ir.Value | None],
        body: Callable[["TypedBuilder", ir.Value, list[ir.Value]], tuple[ir.Value | None, Sequence[ir.Value]]],
    ) -> Sequence[ir.Value]:
        """Write a `Loop` that runs at most `count` times, and return its final state.

        `body(b, iteration, state)` returns whether to go on (None for always), and the next state.
        """
        step = ir.Value(name=self._name(), type=ir.TensorType(DataType.INT64), shape=ir.Shape([]))
        going = ir.Value(name=self._name(), type=ir.TensorType(DataType.BOOL), shape=ir.Shape([]))
        state = [ir.Value(name=self._name(), type=None if first is None else first.type) for first in initial]
        b = self._subgraph([step, going, *state])
        again, results = body(b, step, state)
        for argument, result in zip(state, results, strict=True):
            if argument.type != result.type and argument.uses():
                raise ValueError("a variable changes its dtype inside the loop")
            argument.type = result.type
        b.graph.outputs.extend(b.Identity(value) for value in (going if again is None else again, *results))
        starts = [self._conform(first, result) for first, result in zip(initial, results, strict=True)]
        inputs = [count, np.array(True) if condition is None else condition, *starts]
        return self._control("Loop", inputs, {"body": b.graph}, results)

    def _subgraph(self, inputs: list[ir.Value]) -> "TypedBuilder":
        inner = TypedBuilder(ir.Graph(inputs, [], nodes=[], name=self._name()), self._serials)
        inner.label = self.label
        return inner

    def _conform(self, value: ir.Value | None, model: ir.Value) -> ir.Value:
        """Cast `value` to the dtype of `model`, or make a blank of that type if it is None."""
        if value is None:
            return self.blank(model)
        if value.type != model.type and (is_array(value) or is_array(model)):
            raise ValueError("a tensor array changes its type")
        return self.cast(value, dtype_of(model))

    def _control(
        self, op_type: str, inputs: list[Any], graphs: dict[str, ir.Graph], models: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        results = self.node(op_type, inputs, graphs, outputs=len(models))
        for result, model in zip(results, models, strict=True):
            result.type = model.type
        return results


def typed(value: ir.Value, dtype: DataType) -> ir.Value:
    """Set the dtype of a node's result, where ONNX's schema does not determine it."""
    value.type = ir.TensorType(dtype)
    return value
