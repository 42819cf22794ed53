"""Reads a `.pdmodel`, the protobuf format that Paddle wrote before version 3."""

from typing import Any

from oddconv.models.importers.paddle import messages
from oddconv.models.importers.paddle.hints import refuse_unknown
from oddconv.models.importers.paddle.program import DTYPES, PaddleOp, PaddleProgram, VarType, by_column, check_nesting

_DENSE = 7
_ARRAY = 13
# The field that holds an attribute's value, by its kind.
_ATTR_FIELDS = dict(
    enumerate(
        (
            *("int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long", "blocks"),
            *("longs", "doubles", "var", "vars", "double", "scalar", "scalars"),
        )
    )
)
_SCALAR_FIELDS = {1: "bool", 2: "long", 3: "double"}


def read_program(data: bytes) -> PaddleProgram:
    """Parse the content of a `.pdmodel` file."""
    message = messages.parse("Program", data)
    blocks = dict(enumerate(message.blocks))
    if not blocks:
        raise ValueError("it holds no program")
    program = PaddleProgram("legacy", divmod(message.version.number // 1000, 1000))  # 2.6.2 is 2006002
    variables = {_text(var.name): var for block in blocks.values() for var in block.vars}
    for name, var in variables.items():
        program.types[name] = _var_type(var.type)
        if var.persistable and var.type.kind == _DENSE:
            program.parameters.append((name, name))

    feeds: list[tuple[Any, str, str]] = []
    fetches: list[tuple[Any, str, str]] = []
    for op in _take_block(blocks, 0, depth=0):
        if op.type in ("feed", "fetch"):
            refuse_unknown(op.attrs, ["col"], of=op.type)
        if op.type == "feed":
            feeds += [(op.attrs.get("col"), name, name) for name in op.outputs.get("Out", [])]
        elif op.type == "fetch":
            fetches += [(op.attrs.get("col"), name, name) for name in op.inputs.get("X", [])]
        else:
            program.ops.append(op)
    program.feeds = by_column(feeds)
    program.fetches = by_column(fetches)
    return program


def _take_block(blocks: dict[int, Any], index: int, depth: int) -> list[PaddleOp]:
    """Remove a block from `blocks` and return its ops. The removal keeps a file from nesting a block in itself."""
    check_nesting(depth)
    if index not in blocks:
        raise ValueError(f"block {index} is missing, or is run from two places")
    ops = []
    for message in blocks.pop(index).ops:
        op = PaddleOp(_text(message.type), _slots(message.inputs), _slots(message.outputs))
        for attr in message.attrs:
            name = _text(attr.name)
            field = _ATTR_FIELDS.get(attr.kind)
            if field is None:
                raise ValueError(f"attribute {name!r} of {op.type!r} is of the unknown kind {attr.kind}")
            if field == "block":
                op.attrs[name] = attr.block
                op.blocks.append(_take_block(blocks, attr.block, depth + 1))
            elif field in ("var", "vars"):  # a tensor given in an attribute's place is one more input
                op.inputs[name] = [_text(attr.var)] if field == "var" else _plain(attr.vars)
            else:
                op.attrs[name] = _plain(getattr(attr, field))
        ops.append(op)
    return ops


def _var_type(message: Any) -> VarType:
    if message.kind == _DENSE:
        return VarType("dense", DTYPES.get(message.dense.tensor.dtype), tuple(message.dense.tensor.dims))
    if message.kind == _ARRAY:
        return VarType("array", DTYPES.get(message.array.tensor.dtype))
    return VarType()


def _slots(slots: Any) -> dict[str, list[str]]:
    return {_text(slot.name): _plain(slot.variables) for slot in slots}


def _plain(value: Any) -> Any:
    """A protobuf field's value as a Python string, number or list."""
    if isinstance(value, bytes):
        return _text(value)
    if isinstance(value, int | float):
        return value
    if hasattr(value, "kind"):  # a Scalar; None stands for a complex one
        return getattr(value, _SCALAR_FIELDS[value.kind]) if value.kind in _SCALAR_FIELDS else None
    return [_plain(item) for item in value]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
