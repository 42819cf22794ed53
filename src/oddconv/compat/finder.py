"""The import hook: it serves some modules, and patches others once they have loaded."""

import importlib.abc
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from oddconv import imports
from oddconv.compat import patches, served


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.changes = patches.Changes()
        self.hidden: dict[str, ModuleType] = {}  # the real modules whose names we took

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in served.MODULES:
            return ModuleSpec(name, self, origin="oddconv.compat", is_package=served.is_package(name))
        if name not in patches.PATCHES and name != served.MMCV_EXTENSION:
            return None
        spec = imports.spec_after(self, name, path, target)
        if name == served.MMCV_EXTENSION:
            return spec or ModuleSpec(name, self, origin="oddconv.compat")
        return imports.followed_by(spec, lambda module: patches.PATCHES[name](module, self.changes))

    def exec_module(self, module: ModuleType) -> None:
        served.fill(module)
