"""Our ops' formulas for `torch.utils.flop_counter`.

As in PyTorch's own, a multiply-add is two operations, only products count, and each gradient of a product costs what
the product did. The counter imports Triton, so the formulas wait until someone imports the counter.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch

from oddconv import imports
from oddconv.dispatch.binding import Operands
from oddconv.ops.operator import Operator, Role
from oddconv.ops.sparse_conv import SPARSE_CONV
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.torch.engine import private

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[str, Any] = {}


class Counted(Protocol):
    """What a formula asks of a registered op."""

    operator: Operator

    def named(self, args: Sequence[Any]) -> tuple[Operands, dict[str, Any]]: ...
    def problem(self, operands: Operands, attributes: Mapping[str, Any]) -> Any: ...


def _forward(op: Counted, *args: Any, **result: Any) -> int:
    if op.operator.gradients is None or op.operator is SPARSE_POOL:
        return 0
    operands, attributes = op.named(args)
    if op.operator is not SPARSE_CONV:
        work: int = op.problem(operands, attributes).work
        return 2 * work
    table, weight = operands["table"], operands["weight"]
    # A fake table has no values, so there every tap counts.
    pairs: int = int((table >= 0).sum()) if private.are_plain([table]) else table.numel()
    per_pair: int = weight.shape[1] * weight.shape[2]
    return 2 * pairs * per_pair


def _backward(op: Counted, *args: Any, **result: Any) -> int:
    """One factor is the weight, or without one the image. The gradients of all that make up the other share a pass."""
    wanted, *rest = args[len(op.operator.output_grads) :]
    factors = op.operator.named(Role.DIFFERENTIABLE)
    needed = {name for name, needs in zip(op.named(rest)[0], wanted, strict=True) if needs and name in factors}
    one = "weight" if "weight" in factors else factors[0]
    return _forward(op, *rest) * ((one in needed) + bool(needed - {one}))


def _register_waiting(counter: ModuleType) -> None:
    while _waiting:
        name, formula = _waiting.popitem()
        # PyTorch 2.4's `register_flop_formula` files it under a key that the counter never asks for.
        counter.flop_registry[getattr(torch.ops.oddconv, name)] = formula


def register(name: str, op: Counted, backward: bool) -> None:
    _waiting[name] = functools.partial(_forward, op)
    if backward:
        _waiting[f"{name}_backward"] = functools.partial(_backward, op)
    if _COUNTER in sys.modules:
        _register_waiting(sys.modules[_COUNTER])


imports.when_imported(_COUNTER, _register_waiting)
