"""Arithmetic on validated problems. An operator's kernels are imported, and so registered, on first use."""

import importlib
import importlib.util
import os
import pkgutil

from oddconv.dispatch import registry
from oddconv.kernels import reference
from oddconv.ops.operator import definition

forked = False  # here, since the runtime that needs to know may first be imported after the fork


def _load(op: str, device: str) -> None:
    """Import the module that the definition names under the device's package, and any modules inside it."""
    if (operator := definition(op)) is None:
        return
    spec = importlib.util.find_spec(f"{__name__}.{device}.{operator.kernels}")
    if device == "cpu":
        reference.register(operator)
    if spec and device == "cpu":
        importlib.import_module(spec.name)
        for module in pkgutil.iter_modules(spec.submodule_search_locations or ()):
            importlib.import_module(f"{spec.name}.{module.name}")
    elif spec:
        importlib.import_module(f"{__name__}.gpu.registration").register(operator)


def _after_fork() -> None:
    global forked
    forked = True


registry.loaders.append(_load)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
