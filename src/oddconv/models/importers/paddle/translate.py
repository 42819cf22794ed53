"""Turns a program into an ONNX model, op by op."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models.importers.paddle import converters, ranks  # noqa: F401  (converters fills the table)
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.program import PaddleOp, PaddleProgram, VarType, walk
from oddconv.models.importers.paddle.scope import BlockScope
from oddconv.models.importers.paddle.table import CONVERTERS, Converter
from oddconv.models.importers.paddle.values import Item, TypedBuilder, declared_dims, is_array
from oddconv.models.onnx_tools.builder import new_model

_DIALECTS = {"0": "builtin.", "1": "", "2": "cf."}


class _Failed(ValueError):
    """Raised on reading the result of an op whose problem is already recorded."""


def _run(scope: BlockScope, ops: list[PaddleOp]) -> None:
    """Convert each op. A refusal is recorded and the rest are still tried, so that one error lists them all."""
    for op in ops:
        try:
            if op.type not in CONVERTERS:
                raise _Failed
            _convert(scope, op, CONVERTERS[op.type])
        except ValueError as error:
            if not isinstance(error, _Failed):
                scope.problems.append(f"{_title(op)}: {error}")
            for names in op.outputs.values():
                _stand_in(scope, names)


def _convert(scope: BlockScope, op: PaddleOp, converter: Converter) -> None:
    """Call an op's converter, and write its results to the op's output variables."""
    if "0" in op.outputs:
        slots = list(op.outputs.values())
    else:
        slots = [[n for slot in either.split("|") for n in op.outputs.get(slot, [])] for either in converter.outputs]
    if slots and not slots[0]:
        raise ValueError("it has no output")
    scope.b.label = _title(op)
    call = OpCall(scope, op, converter.operands, slots)
    result = converter.function(call)
    call.check_all_used()

    made: dict[str, Item] = {}
    for names, item in zip(slots, result if isinstance(result, tuple) else (result,), strict=False):
        if names and item is not None:
            spread = isinstance(item, list) and scope.declared(names[0]).kind != "list"
            items = item if spread and isinstance(item, list) else [item]
            if len(items) != len(names):
                raise ValueError(f"it makes {len(items)} tensors, but the file names {len(names)}")
            made.update(zip(names, items, strict=True))
    inputs = {name for names in op.inputs.values() for name in names}
    sources = _tensors(scope.variables.get(name) for name in inputs)
    for value in _tensors(made.values()):
        ranks.inherit(value, sources)
    for slot, names in op.outputs.items():
        for name in names:
            if name in made:
                scope.write(name, made[name])
            elif name not in inputs and slots:
                scope.variables[name] = ValueError(f"it reads output {slot} of {_title(op)}, which is not supported")


def _tensors(items: Iterable[object]) -> list[ir.Value]:
    flat = [each for item in items for each in (item if isinstance(item, list) else [item])]
    return [each for each in flat if isinstance(each, ir.Value)]


def _stand_in(scope: BlockScope, names: list[str]) -> None:
    """Give a failed op's outputs placeholder values, so that later ops can still be checked."""
    for name in names:
        declared = scope.declared(name)
        if declared.kind == "dense" and declared.dtype is not None:
            scope.write(name, ir.Value(name=name, type=ir.TensorType(declared.dtype)))
        else:
            scope.variables[name] = _Failed()


def translate(program: PaddleProgram, weights: Mapping[str, Array]) -> ir.Model:
    """Convert a Paddle program and its weights to a model of standard nodes and ours."""
    model = new_model()
    model.metadata_props["oddconv.source"] = f"paddle ({program.format})"
    scope = BlockScope(program, TypedBuilder(model.graph), _run)
    taken: set[str] = set()
    for name, variable in program.feeds:
        if not name or name in taken:
            raise ValueError(f"its inputs need distinct names, and one is called {name!r}")
        model.graph.inputs.append(_input(_distinct(name, taken), program.types.get(variable, VarType())))
        scope.write(variable, model.graph.inputs[-1])
    output_names = [_distinct(name, taken) for name, _ in program.fetches]
    for name, variable in program.parameters:
        if name not in weights:  # a dropout state, which nothing reads
            continue
        tensor = ir.tensor(weights[name], name=_distinct(name, taken))
        kind = ir.TensorType(tensor.dtype)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=tensor.name, type=kind, shape=shape, const_value=tensor)
        model.graph.register_initializer(value)
        scope.write(variable, value)

    scope.run(program.ops)
    unknown = sorted({_title(op) for op in walk(program.ops) if op.type not in CONVERTERS})
    problems = [f"unsupported ops: {', '.join(unknown)}"] if unknown else []
    if problems := [*problems, *dict.fromkeys(scope.problems)]:
        raise ValueError("; ".join(problems))
    if not program.fetches:
        raise ValueError("it fetches nothing; export it for inference with paddle.jit.save")
    for name, (_, variable) in zip(output_names, program.fetches, strict=True):
        model.graph.outputs.append(_output(scope, name, variable))
    ranks.settle(scope.open_ranks)
    return model


def _input(name: str, declared: VarType) -> ir.Value:
    if declared.kind != "dense" or declared.dtype is None:
        raise ValueError(f"input {name!r} is not a dense tensor of a supported dtype")
    shape = ir.Shape([size if size >= 0 else None for size in declared.dims])
    return ir.Value(name=name, type=ir.TensorType(declared.dtype), shape=shape)


def _output(scope: BlockScope, name: str, variable: str) -> ir.Value:
    item = scope.read(variable)
    if not isinstance(item, ir.Value) or is_array(item):
        raise ValueError(f"output {name!r} is not a dense tensor; fetch a sparse tensor's indices and values")
    value = scope.b.Identity(item)
    value.name = name
    if (dims := declared_dims(item)) is not None:
        value.shape = ir.Shape([None] * len(dims))
    return value


def _distinct(name: str, taken: set[str]) -> str:
    """`name` with underscores appended until it is not in `taken`, to which it is added.

    A Paddle variable may be fetched twice, or be both an input and an output; an ONNX name may not.
    """
    free = name
    while not free or free in taken:
        free += "_"
    taken.add(free)
    return free


def _title(op: PaddleOp) -> str:
    """An op's type as error messages spell it, without PIR's dialect number."""
    dialect, _, name = op.type.partition(".")
    return _DIALECTS[dialect] + name if name and dialect in _DIALECTS else op.type
