"""`OpCall`, through which a converter reads its op. An input or attribute that it does not read is an error."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.hints import refuse_unknown
from oddconv.models.importers.paddle.program import DTYPES, PaddleOp, VarType
from oddconv.models.importers.paddle.scope import BlockScope
from oddconv.models.importers.paddle.values import SMALL, Item, Sparse, as_dtype, constant, is_array

T = TypeVar("T")


class OpCall:
    """Typed access to an op's inputs and attributes.

    One argument may be an attribute, a tensor or a list of tensors, under names that differ between the
    formats. So a getter takes several names: the first that is a filled input wins, then the first attribute.
    """

    def __init__(self, scope: BlockScope, op: PaddleOp, operands: Sequence[str], results: list[list[str]]) -> None:
        self.scope = scope
        self.b = scope.b
        self.op = op
        self.legacy = scope.program.format == "legacy"
        self.results = results  # the variables of each output slot, in the converter's order
        names = {str(position): name for position, name in enumerate(operands)}
        self._inputs = {names.get(slot, slot): variables for slot, variables in op.inputs.items() if variables}
        self._asked: set[str] = set()

    def since(self, major: int, minor: int) -> bool:
        """Whether this release of Paddle, or a later one, wrote the file."""
        return self.scope.program.release >= (major, minor)

    def ignore(self, *names: str) -> None:
        """Accept arguments that have no bearing on the result."""
        self._asked.update(names)

    def check_all_used(self) -> None:
        """Raise ValueError if the op has an input or attribute that the converter neither read nor ignored."""
        for slot in sorted(self._inputs.keys() - self._asked):
            raise ValueError(f"input {slot} is not supported")
        refuse_unknown(self.op.attrs, self._asked)

    # Inputs

    def items(self, *slots: str) -> list[Item]:
        self.ignore(*slots)
        variables = next((self._inputs[slot] for slot in slots if slot in self._inputs), [])
        return [self.scope.read(name) for name in variables]

    def item(self, *slots: str) -> Item:
        items = self.items(*slots)
        if len(items) != 1:
            raise ValueError(f"input {slots[0]} should hold one value, not {len(items)}")
        return items[0]

    def tensors(self, *slots: str, required: bool = True) -> list[ir.Value]:
        """The dense tensors of a legacy slot or of a PIR list."""
        tensors = []
        for item in self.items(*slots):
            for tensor in item if isinstance(item, list) else [item]:
                if isinstance(tensor, Sparse) or is_array(tensor):
                    raise ValueError(f"input {slots[0]} should be a dense tensor")
                tensors.append(tensor)
        if required and not tensors:
            raise ValueError(f"input {slots[0]} is missing")
        return tensors

    def tensor(self, *slots: str) -> ir.Value:
        self.item(*slots)
        return self.tensors(*slots)[0]

    def index(self, *slots: str) -> ir.Value:
        """A tensor input, cast to int64."""
        return self.b.cast(self.tensor(*slots), DataType.INT64)

    def optional(self, *slots: str) -> ir.Value | None:
        return self.tensor(*slots) if self.items(*slots) else None

    def sparse(self, slot: str) -> Sparse:
        if not isinstance(item := self.item(slot), Sparse):
            raise ValueError(f"input {slot} should be a sparse COO tensor")
        return item

    def array(self, slot: str) -> ir.Value:
        if not isinstance(item := self.item(slot), ir.Value) or not is_array(item):
            raise ValueError(f"input {slot} should be a tensor array")
        return item

    # Arguments that may be computed while the model runs

    def vector(self, *names: str, default: list[int] | None = None) -> ir.Value:
        """An argument as an int64 vector in the graph, whether it is given as tensors or as an attribute."""
        return self.b.vector(self.tensors(*names, required=False) or [self.integers(*names, default=default)])

    def scalar(self, dtype: DataType, *names: str, default: float | None = None) -> ir.Value:
        """An argument as a scalar in the graph, whether it is given as a tensor or as an attribute."""
        tensor = self.optional(*names)
        if tensor is None:
            return self.b.const(as_dtype(self.number(*names, default=default), dtype))
        return self.b.reshape(self.b.cast(tensor, dtype), [])

    # Arguments that must be known on import

    def attribute(self, *names: str, default: Any = None) -> Any:
        """An argument's value at import: an attribute, or the elements of a constant input as a list."""
        if tensors := self.tensors(*names, required=False):
            arrays = [array for array in map(constant, tensors) if array is not None and array.size <= SMALL]
            if len(arrays) < len(tensors):
                raise ValueError(f"{names[-1]} is computed while the model runs, and must be a constant")
            return [number for array in arrays for number in array.ravel().tolist()]
        value = next((self.op.attrs[name] for name in names if name in self.op.attrs), default)
        if value is None:
            raise ValueError(f"{names[-1]} is missing")
        return value

    def numbers(self, *names: str, default: float | Sequence[float] | None = None) -> list[float]:
        return self._list(names, default, _is_number, "numbers")

    def integers(
        self,
        *names: str,
        default: int | Sequence[int] | None = None,
        lengths: Sequence[int] = (),
        least: int = -(2**63),
    ) -> list[int]:
        """A list of integers, each at least `least`. If `lengths` is given, its length must be one of them."""
        values = [int(value) for value in self._list(names, default, _is_integer, "integers")]
        if lengths and len(values) not in lengths:
            raise ValueError(f"{names[-1]}={values!r:.60} should hold {' or '.join(map(str, lengths))} integers")
        if min(values, default=least) < least:
            raise ValueError(f"{names[-1]}={values!r:.60} should be at least {least}")
        return values

    def number(self, *names: str, default: float | None = None) -> float:
        return _only(names[-1], self.numbers(*names, default=default))

    def integer(self, *names: str, default: int | None = None, least: int = -(2**63)) -> int:
        return _only(names[-1], self.integers(*names, default=default, least=least))

    def flag(self, *names: str, default: bool = False) -> bool:
        return bool(self.integer(*names, default=default))

    def choice(self, options: Sequence[str], *names: str) -> str:
        """A string attribute that must be one of `options`, of which the first is the default."""
        value = self.attribute(*names, default=options[0])
        if value not in options:
            raise ValueError(f"{names[-1]}={value!r:.60} is not supported; only {', '.join(options)}")
        return str(value)

    def dtype(self, *names: str, default: DataType | None = None) -> DataType:
        value = self.attribute(*names, default=-1)
        if default is not None and value in (-1, "Undefined(ALL_DTYPE)"):
            return default
        if not isinstance(value, int | str) or value not in DTYPES:
            raise ValueError(f"{names[-1]}={value!r:.60} is not a supported dtype")
        return DTYPES[value]

    def _list(self, names: Sequence[str], default: Any, accepts: Callable[[Any], bool], kind: str) -> list[Any]:
        value = self.attribute(*names, default=default)
        values = value if isinstance(value, list) else [value]
        if not all(map(accepts, values)):
            raise ValueError(f"{names[-1]}={value!r:.60} should hold {kind}")
        return values

    # Results

    @property
    def declared(self) -> VarType:
        """The type that the file declares for the op's first result."""
        return self.scope.declared(self.results[0][0])

    @property
    def count(self) -> int:
        """How many tensors the first result holds."""
        return self.declared.dims[0] if self.declared.kind == "list" else len(self.results[0])

    def keep_one_axis(self, value: ir.Value) -> ir.Value:
        """Reshape a scalar result to [1] if the file declares that, as Paddle did until it gained scalars in 2.5."""
        return self.b.Reshape(value, [-1]) if self.legacy and self.declared.dims == (1,) else value


def _is_number(value: object) -> bool:
    return isinstance(value, float) or _is_integer(value)


def _is_integer(value: Any) -> bool:
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return whole and -(2**63) <= value < 2**63


def _only(name: str, values: list[T]) -> T:
    if len(values) != 1:
        raise ValueError(f"{name}={values!r:.60} should be one number")
    return values[0]
