"""The import hook: it serves some modules, and patches others once they have loaded."""

import copy
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if name == served.MMCV_EXTENSION:
            return spec or ModuleSpec(name, self, origin="oddconv.compat")
        if spec is not None and spec.loader is not None:
            spec.loader = self._patching(spec.loader)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        served.fill(module)

    def _patching(self, loader: importlib.abc.Loader) -> importlib.abc.Loader:
        def exec_module(module: ModuleType) -> None:
            loader.exec_module(module)
            patches.PATCHES[module.__name__](module, self.changes)

        wrapper: Any = copy.copy(loader)
        wrapper.exec_module = exec_module
        return wrapper  # type: ignore[no-any-return]
