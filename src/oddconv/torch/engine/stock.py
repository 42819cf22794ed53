"""Whether calling a module would run only the code that its library shipped, so that a fused kernel may stand in.

Clients patch classes at any time, also before oddconv is imported. So a method counts as shipped by where it was
written, and not by having been there first. Once the shipped methods are known, a check is a few comparisons.
"""

import sys
from types import FunctionType
from typing import NamedTuple

from torch import nn

from oddconv.torch.engine import private

_CALLED = ("__call__", "forward", "_conv_forward", "_of_features")  # what a call passes through, where a class has it


class _Methods(NamedTuple):
    own: list[tuple[str, FunctionType]]  # what the class itself resolves each name to
    inherited: list[tuple[type, str, FunctionType]]  # what those reach through `super()`


_shipped: dict[type, _Methods] = {}


def is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does just what `kind` was written to do.

    It does not if the module has a hook, or if a method on the way is overridden or patched: on the module, on its
    class or on any base.

    Args:
        module: An instance of `kind`, or of a subclass.
        kind: One of PyTorch's classes, or of ours.

    >>> is_stock(nn.ReLU(), nn.ReLU)
    True
    """
    methods = _shipped.get(kind) or _find_shipped(kind)
    if methods is None or private.is_hooked(module):
        return False
    cls = type(module)
    state = module.__dict__
    for name, function in methods.own:
        if getattr(cls, name, None) is not function or name in state:
            return False
    for base, name, function in methods.inherited:  # noqa: SIM110 (a generator takes three times as long)
        if getattr(base, name) is not function:
            return False
    return True


def _find_shipped(kind: type[nn.Module]) -> _Methods | None:
    """Record the methods that a class was shipped with. None while one of them is patched."""
    methods = _Methods(own=[], inherited=[])
    for name in _CALLED:
        owners = [base for base in kind.__mro__ if name in vars(base)]
        if not all(_was_written_in(base, vars(base)[name]) for base in owners):
            return None
        if owners:
            methods.own.append((name, getattr(kind, name)))
        for owner in owners[:-1]:
            base = kind.__mro__[kind.__mro__.index(owner) + 1]
            if getattr(base, name, nn.Module.forward) is not nn.Module.forward:
                methods.inherited.append((base, name, getattr(base, name)))
    _shipped[kind] = methods
    return methods


def _was_written_in(owner: type, method: object) -> bool:
    """Whether a method was defined in this class. `functools.wraps` copies names, but not globals."""
    if type(method) is not FunctionType or method.__globals__ is not vars(sys.modules[owner.__module__]):
        return False
    return owner is nn.Module or method.__qualname__.rpartition(".")[0] == owner.__qualname__
