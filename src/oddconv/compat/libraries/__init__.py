"""The libraries that we stand in for, a file or a folder for each.

Each opens by saying what it serves and how its numbers differ, and has a table `MODULES` from import names to `Module`
records. It is found by being here. `install` imports every table, so a table's file must not import PyTorch.
"""

import importlib
import pkgutil

from oddconv.compat.module import Module


def modules() -> dict[str, Module]:
    """The tables of all libraries, as one."""
    libraries = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {name: entry for library in libraries for name, entry in library.MODULES.items()}
