"""Loops, branches, tensor arrays, and the ops that only move values between variables."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle import ranks
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.pir import COPY
from oddconv.models.importers.paddle.program import PaddleOp, walk
from oddconv.models.importers.paddle.scope import BlockScope
from oddconv.models.importers.paddle.table import Result, converts
from oddconv.models.importers.paddle.values import Item, TypedBuilder, dtype_of, typed


@converts("assign share_data/share_data_ /assign_out_ memcpy memcpy_d2h memcpy_h2d", "X output")
def assign(op: OpCall) -> Item:
    op.ignore("output", "dst_place_type")
    return op.item("X")


@converts("/0.shadow_output", outputs="")
def shadow_output(op: OpCall) -> Result:
    """PIR's `builtin.shadow_output`, which only names a value."""
    op.ignore("X", "output_name")
    return ()


@converts("/0.combine")
def combine(op: OpCall) -> list[ir.Value]:
    """PIR's `builtin.combine`: pack tensors into a list."""
    return [op.tensor(slot) for slot in ("X", *list(op.op.inputs)[1:])] if op.op.inputs else []


@converts("/0.split")
def separate(op: OpCall) -> Result:
    """PIR's `builtin.split`: unpack a list into its tensors."""
    return tuple(op.tensors("X"))


@converts("/0.slice")
def pick(op: OpCall) -> ir.Value:
    """PIR's `builtin.slice`: one tensor of a list."""
    tensors = op.tensors("X")
    index = op.integer("index", least=0)
    if index >= len(tensors):
        raise ValueError(f"index={index} is outside a list of {len(tensors)}")
    return tensors[index]


@converts(f"{COPY}/", outputs="")
def copy(op: OpCall) -> Result:
    """The parallel assignment that `pir` inserts for a block's arguments and results."""
    items = op.items("X")
    names = op.op.outputs.get("Out", [])
    if len(items) != len(names):
        raise ValueError(f"a block passes {len(items)} values where {len(names)} are expected")
    for name, item in zip(names, items, strict=True):
        op.scope.write(name, item)
    return ()


# Blocks


def _escaping(op: OpCall, blocks: Sequence[int]) -> list[str]:
    """The variables that the op's blocks write, and that live on outside them."""
    if len(op.op.blocks) not in blocks:
        raise ValueError(f"it has {len(op.op.blocks)} blocks")
    inner = (each for block in op.op.blocks for each in walk(block))
    written = {name for each in inner for names in each.outputs.values() for name in names}
    read = op.scope.program.read_variables
    listed = set(op.op.outputs.get("Out", []))
    return sorted(name for name in written & read if name in listed or op.scope.has(name))


def _current(scope: BlockScope, name: str) -> ir.Value | None:
    """A variable's present value, to be passed into or out of a block. None if it is not yet written."""
    if not scope.has(name):
        return None
    if not isinstance(item := scope.read(name), ir.Value):
        raise ValueError("a sparse tensor or a list cannot be passed out of a block")
    ranks.rely_on(item)  # nothing follows it through a block's arguments
    return item


def _condition(b: TypedBuilder, value: ir.Value | None) -> ir.Value:
    if value is None:
        raise ValueError("its condition is missing")
    return b.reshape(b.cast(value, DataType.BOOL), [])


def _write(op: OpCall, names: list[str], values: Sequence[ir.Value]) -> Result:
    for name, value in zip(names, values, strict=True):
        op.scope.write(name, value)
    return ()


@converts("while/", outputs="")
def while_(op: OpCall) -> Result:
    """`while`, as an ONNX `Loop` whose state is the variables that outlive the block."""
    op.ignore("X", "sub_block", "skip_eager_deletion_vars")
    condition = op.tensor("Condition")
    names = _escaping(op, [1])
    flag = op.op.inputs["Condition"][0]
    if flag not in names:
        raise ValueError("its condition never changes")
    initial = [_current(op.scope, name) for name in names]

    def body(b: TypedBuilder, _: ir.Value, state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        scope = op.scope.nested(b)
        for name, first, argument in zip(names, initial, state, strict=True):
            if first is not None:
                scope.write(name, argument)
        scope.run(op.op.blocks[0])
        results = [value for name in names if (value := _current(scope, name)) is not None]
        return _condition(b, _current(scope, flag)), results

    return _write(op, names, op.b.loop(None, _condition(op.b, condition), initial, body))


@converts("conditional_block/", outputs="")
def conditional_block(op: OpCall) -> Result:
    """`conditional_block`, as an ONNX `If`. A legacy file has one for each branch; PIR's `if` is one of two blocks."""
    op.ignore("Input", "sub_block", "skip_eager_deletion_vars")
    if not op.flag("is_scalar_condition", default=True):
        raise ValueError("is_scalar_condition=False is not supported")
    condition = _condition(op.b, op.tensor("Cond"))
    names = _escaping(op, [1, 2])

    def branch(ops: list[PaddleOp]) -> Callable[[TypedBuilder], list[ir.Value | None]]:
        def build(b: TypedBuilder) -> list[ir.Value | None]:
            scope = op.scope.nested(b)
            scope.run(ops)
            return [_current(scope, name) for name in names]

        return build

    return _write(op, names, op.b.branch(condition, *map(branch, [*op.op.blocks, []][:2])) if names else [])


@converts("select_input/")
def select_input(op: OpCall) -> ir.Value:
    """`select_input`: the second input if `Mask` is true, else the first. It merges a legacy file's two branches."""
    op.ignore("X")
    choices = [_current(op.scope, name) for name in op.op.inputs.get("X", [])]
    if len(choices) != 2:
        raise ValueError(f"it chooses among {len(choices)} inputs, not 2")
    return op.b.branch(_condition(op.b, op.tensor("Mask")), lambda _: choices[1:], lambda _: choices[:1])[0]


# Tensor arrays


@converts("/create_array")
def create_array(op: OpCall) -> ir.Value:
    op.ignore("dtype")  # often unset, unlike the result's
    if op.declared.dtype is None:
        raise ValueError("the file does not give the array's dtype")
    return op.b.empty_array(op.declared.dtype)


@converts("lod_array_length/array_length")
def array_length(op: OpCall) -> ir.Value:
    return op.b.Reshape(op.b.SequenceLength(op.array("X")), [1])


@converts("read_from_array/array_read /slice_array_dense", "X I")
def array_read(op: OpCall) -> ir.Value:
    array = op.array("X")
    return typed(op.b.SequenceAt(array, op.scalar(DataType.INT64, "I")), dtype_of(array))


@converts("write_to_array/array_write_", "Array X I")
def array_write(op: OpCall) -> ir.Value:
    """`array_write`: replace an element, or append one. The op's output variable is the array that it changes."""
    b = op.b
    index = op.scalar(DataType.INT64, "I")
    op.ignore("Array")
    array = _current(op.scope, op.results[0][0])
    if array is None or not isinstance(array.type, ir.SequenceType) or array.dtype != op.tensor("X").dtype:
        raise ValueError("its output is not an array of the written tensor's dtype")
    replaces = b.Less(index, b.SequenceLength(array))
    (rest,) = b.branch(replaces, lambda b: [b.SequenceErase(array, index)], lambda _: [array])
    return b.SequenceInsert(rest, op.tensor("X"), index)


@converts("tensor_array_to_tensor/array_to_tensor")
def array_to_tensor(op: OpCall) -> ir.Value:
    array = op.array("X")
    return typed(
        op.b.ConcatFromSequence(array, axis=op.integer("axis"), new_axis=op.flag("use_stack")), dtype_of(array)
    )
