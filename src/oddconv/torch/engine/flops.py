"""Gives `torch.utils.flop_counter` the `multiply_adds` of each operator's definition.

As in PyTorch's own, a multiply-add is two operations, only products count, and each gradient of a product costs what
the product did. The counter imports Triton, so the formulas wait until someone imports the counter.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch

from oddconv import imports
from oddconv.base.checks import Attribute, AttributeValues
from oddconv.dispatch.binding import Operands
from oddconv.ops.operator import Operator, Problem, Role
from oddconv.torch.engine import private

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[str, Callable[..., int]] = {}


class Counted(Protocol):
    """What a formula asks of a registered op."""

    operator: Operator

    def named(self, args: Sequence[Any]) -> tuple[Operands, dict[str, Attribute]]: ...
    def problem(self, operands: Operands, attributes: AttributeValues) -> Problem: ...


def _named_rows(table: torch.Tensor) -> int:
    """How many entries of a table name a row. A fake table has no values, so there all count."""
    return int((table >= 0).sum()) if private.are_plain([table]) else table.numel()


def _forward(op: Counted, *args: Any, **result: object) -> int:
    if op.operator.gradients is None:
        return 0
    operands, attributes = op.named(args)
    return 2 * op.operator.multiply_adds(op.problem(operands, attributes), lambda name: _named_rows(operands[name]))


def _backward(op: Counted, *args: Any, **result: object) -> int:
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
