"""The patch that gives our `DCNv3` a version, which InternImage asks for before it calls it."""

import sys
from types import ModuleType

from oddconv.compat.changes import Changes
from oddconv.compat.module import is_ours


def patch_pkg_resources(module: ModuleType, changes: Changes) -> None:
    """Make `get_distribution` know `DCNv3`, while that module is ours."""
    original = module.get_distribution

    def get_distribution(name: object) -> object:
        if name == "DCNv3" and is_ours(sys.modules.get("DCNv3")):
            return module.Distribution(project_name=name, version="1.1")
        return original(name)

    changes.set(module, "get_distribution", get_distribution)
