"""The import hook: it serves some modules, and patches others once they have loaded."""

import importlib.abc
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from oddconv import imports
from oddconv.compat import extensions, patches, served


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.changes = patches.Changes()
        self.hidden: dict[str, ModuleType] = {}  # the real modules whose names we took

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in served.MODULES:
            return ModuleSpec(name, self, origin="oddconv.compat", is_package=served.is_package(name))
        if extensions.serves(name):
            spec = imports.spec_after(self, name, path, target)
            if spec is not None and extensions.works_as_found(name, spec.origin):
                return spec
            return ModuleSpec(name, self, origin=extensions.ORIGIN, is_package=extensions.is_package(name))
        if name not in patches.PATCHES:
            return None
        spec = imports.spec_after(self, name, path, target)
        return imports.followed_by(spec, lambda module: patches.PATCHES[name](module, self.changes))

    def exec_module(self, module: ModuleType) -> None:
        (extensions.fill if extensions.is_ours(module) else served.fill)(module)
