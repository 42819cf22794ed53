"""The record that says how one module of another library is served. Each of `libraries` is a table of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib.machinery import ModuleSpec
from types import ModuleType

ORIGIN = "oddconv.compat"


class Made(Enum):
    """When we make a module ourselves, in place of the real one."""

    ALWAYS = auto()  # the real library is hidden, and importing a package imports its submodules too
    IF_ABSENT = auto()  # a real module that works is left as it is
    NEVER = auto()  # the real module is loaded, and then patched


@dataclass(frozen=True)
class Module:
    """What a client gets when it imports one name.

    Our code is named by its path, so that it is imported, and PyTorch with it, only when the client's import asks.

    Attributes:
        made: When we make the module.
        names: Where the names of a module that we make come from. `"a.b"` is the `__all__` of our module `a.b`, or
            without one its public names. `"a.b:x,y"` is just those two.
        values: More of its names, such as `__version__`.
        patch: A function, `"a.b:f"`, that is called with the loaded module and the `Changes` that `uninstall` undoes.
        compiled: Whether it stands for a compiled extension. Then any other name imports too, and fails when called.
        works: Whether the real module that was found can be used, for `Made.IF_ABSENT`.
        warn_if_late: Whether `install` warns if the real module is already imported.
        outlives_uninstall: Whether our module stays in `sys.modules`, because the real library goes on holding it.
    """

    made: Made
    names: Sequence[str] = ()
    values: Mapping[str, object] = field(default_factory=dict)
    patch: str | None = None
    compiled: bool = False
    works: Callable[[ModuleSpec], bool] = field(default=lambda spec: True)
    warn_if_late: bool = False
    outlives_uninstall: bool = False


def is_ours(module: ModuleType | None) -> bool:
    """Whether we made this module."""
    return getattr(getattr(module, "__spec__", None), "origin", None) == ORIGIN
