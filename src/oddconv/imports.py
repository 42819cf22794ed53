"""Acting on another library's module once it has loaded, without being the one who imports it."""

import copy
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def spec_after(finder: object, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    """What importing `name` would find, were it not for this finder."""
    others = (other for other in sys.meta_path if other is not finder and hasattr(other, "find_spec"))
    return next(filter(None, (other.find_spec(name, path, target) for other in others)), None)


def followed_by(spec: ModuleSpec | None, action: Callable[[ModuleType], None]) -> ModuleSpec | None:
    """The same spec, whose module is handed to `action` once it has run."""
    if spec is None or (loader := spec.loader) is None:
        return spec

    def exec_module(module: ModuleType) -> None:
        loader.exec_module(module)
        action(module)

    wrapper: Any = copy.copy(loader)
    wrapper.exec_module = exec_module
    spec.loader = wrapper
    return spec


class _Waiting(importlib.abc.MetaPathFinder):
    """An import hook that hands one module to `action` once it has loaded."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return followed_by(spec_after(self, name, path, target), self._action) if name == self._name else None


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Hand a module to `action`: now if it is loaded, or else when someone imports it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Waiting(name, action))
