"""Operations whose instructions depend on the processor that a kernel is compiled for.

That need not be this processor, and Numba's translation of a function is shared by all of them. So a kernel only
calls such an operation by name. Its body is written when the kernel is linked, and LLVM then inlines it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils


class _Operation(NamedTuple):
    kind: ir.FunctionType
    body: Callable[..., Any]


_operations: dict[str, _Operation] = {}  # by symbol


def emit_for_target(builder: Any, body: Callable[..., Any], result: Any, *values: Any) -> Any:
    """Emit a call of the operation that `body(builder, features, result, *values)` writes, given the target's features.

    `result` is the LLVM type of what it returns. `body` is a function of a module, and depends only on its arguments.
    """
    kind = ir.FunctionType(result, [value.type for value in values])
    symbol = f"{body.__module__}.{body.__name__} {kind}"
    _operations[symbol] = _Operation(kind, body)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), values)


def define(module: ir.Module, symbols: list[str], features: frozenset[str]) -> None:
    """Write into `module` the body of each of these symbols that is such an operation."""
    for symbol in filter(_operations.__contains__, symbols):
        kind, body = _operations[symbol]
        function = ir.Function(module, kind, symbol)
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        value = body(builder, features, kind.return_type, *function.args)
        if value is None:
            builder.ret_void()
        else:
            builder.ret(value)
