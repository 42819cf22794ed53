"""Setting attributes of other libraries' modules and classes, so that it can be undone."""

import sys
from types import ModuleType
from typing import NamedTuple

_ABSENT = object()


class _Change(NamedTuple):
    owner: object
    name: str
    before: object


class Changes:
    """Attributes that were set, and what they held before."""

    def __init__(self) -> None:
        self._made: list[_Change] = []

    def set(self, owner: object, name: str, value: object) -> None:
        self._made.append(_Change(owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._made:
            owner, name, before = self._made.pop()
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def stale_references(self) -> list[str]:
        """The names under which other modules had already imported a deformable function that we replaced."""
        layers = [before for owner, name, before in self._made if isinstance(owner, ModuleType) and "deform" in name]
        replaced = set(map(id, layers)) - {id(_ABSENT)}
        modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType]
        return [
            f"{name}.{key}"
            for name, module in modules
            for key, value in list(vars(module).items())
            if id(value) in replaced
        ]
