"""The import hook that serves a table of modules: it makes or finds a module, and then runs its patch."""

import importlib
import importlib.abc
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from oddconv import imports
from oddconv.compat.changes import Changes
from oddconv.compat.module import ORIGIN, Made, Module, is_ours


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves `modules`, by their import names. The name `"*.a.b"` stands for `a.b` inside any package."""

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self.changes = Changes()
        self._modules = modules
        self._nested = {name[1:]: entry for name, entry in modules.items() if name.startswith("*.")}
        self._hidden: dict[str, ModuleType] = {}  # the real modules whose names we took

    def start(self) -> list[str]:
        """Take over imports, and patch what is loaded. Returns the names that a client had imported too early."""
        late = [name for name, entry in self._modules.items() if entry.warn_if_late and sys.modules.get(name)]
        self._hidden = self._unload_replaced()
        sys.meta_path.insert(0, self)
        for name, entry in self._modules.items():
            if entry.made is Made.NEVER and sys.modules.get(name):
                self._patch(entry, sys.modules[name])
        return late + self.changes.stale_references()

    def stop(self) -> None:
        """Undo `start`, and every patch since."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self.changes.undo()
        self._unload_replaced()
        for name, module in list(sys.modules.items()):
            entry = self._entry(name)
            if entry is not None and not entry.outlives_uninstall and is_ours(module):
                del sys.modules[name]
        sys.modules.update(self._hidden)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        entry = self._entry(name)
        if entry is None:
            return None
        real = None if entry.made is Made.ALWAYS else imports.spec_after(self, name, path, target)
        if entry.made is Made.NEVER:
            return imports.followed_by(real, lambda module: self._patch(entry, module))
        if real is not None and entry.works(real):
            return real
        return ModuleSpec(name, self, origin=ORIGIN, is_package=bool(self._children(name)))

    def exec_module(self, module: ModuleType) -> None:
        """Fill a module that we make."""
        entry = self._entry(module.__name__)
        assert entry is not None
        contents = vars(module)
        contents.update(entry.values)
        for source in entry.names:
            contents.update(_names_of(source))
        if entry.compiled:
            contents["__getattr__"] = _failing_functions(module.__name__)
        self._patch(entry, module)
        if entry.made is Made.ALWAYS:
            self._import_children(module)

    def _entry(self, name: str) -> Module | None:
        nested = (entry for ending, entry in self._nested.items() if name.endswith(ending))
        return self._modules.get(name) or next(nested, None)

    def _children(self, package: str) -> list[str]:
        return [name for name in self._modules if name.rpartition(".")[0] == package]

    def _patch(self, entry: Module, module: ModuleType) -> None:
        if entry.patch is not None:
            pkgutil.resolve_name(entry.patch)(module, self.changes)

    def _import_children(self, package: ModuleType) -> None:
        """Make a package's submodules its attributes, except where it has a class of the same name."""
        for child in self._children(package.__name__):
            attribute = child.rpartition(".")[2]
            namesake = vars(package).get(attribute)
            importlib.import_module(child)
            if isinstance(namesake, type):  # as `MinkowskiConvolution` is, which the import has just replaced
                setattr(package, attribute, namesake)

    def _unload_replaced(self) -> dict[str, ModuleType]:
        """Take the libraries that we always make out of `sys.modules`, real or ours, and return their modules."""
        replaced = {name for name, entry in self._modules.items() if entry.made is Made.ALWAYS}
        names = [name for name in sys.modules if name.partition(".")[0] in replaced]
        return {name: sys.modules.pop(name) for name in names}


def _names_of(source: str) -> dict[str, object]:
    """The names that one item of `Module.names` stands for, with their values."""
    path, _, only = source.partition(":")
    ours = vars(importlib.import_module(path))
    public = only.split(",") if only else ours.get("__all__") or [key for key in ours if not key.startswith("_")]
    return {key: ours[key] for key in public}


def _failing_functions(module: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's `__getattr__`, which answers any name with a function that says that we lack it."""

    def look_up(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(
                f"the compiled function {name} of {module} is not part of oddconv; build that module, or for mmcv "
                "install the full package"
            )

        return missing

    return look_up
