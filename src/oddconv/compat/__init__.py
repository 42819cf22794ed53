"""Runs code written for spconv, MinkowskiEngine, mmcv or torchvision on our kernels, unchanged.

`install` imports none of them, nor PyTorch: each is served or patched when the client imports it.
"""

import multiprocessing.spawn
import sys
import warnings
from types import ModuleType
from typing import Any

from oddconv.compat import extensions, patches, served
from oddconv.compat.finder import Finder

__all__ = ["install", "uninstall"]

_finder: Finder | None = None


def install() -> None:
    """Serve `spconv`, `MinkowskiEngine` and absent extensions; replace mmcv's and torchvision's deformable layers.

    Call it before importing the model. It warns about what was imported too early; a second call does nothing.
    """
    global _finder
    if _finder is not None:
        return
    late = [name for name in ("spconv", "MinkowskiEngine") if sys.modules.get(name)]
    _finder = Finder()
    _finder.hidden = served.unload()
    sys.meta_path.insert(0, _finder)
    _finder.changes.set(multiprocessing.spawn, "get_preparation_data", _for_children(multiprocessing.spawn))
    for name, patch in patches.PATCHES.items():
        if sys.modules.get(name):
            patch(sys.modules[name], _finder.changes)
    late += _finder.changes.stale_references()
    if late:
        warnings.warn(
            f"oddconv.compat.install() came too late for what is already imported: {', '.join(late)}. Code that "
            "holds those keeps using the original library. Call install() first, or run the script with "
            "`python -m oddconv.compat`; oddconv.torch.accelerate converts a model that is already built",
            RuntimeWarning,
            stacklevel=2,
        )


def uninstall() -> None:
    """Undo `install`. Names that a client has imported from a served module in the meantime stay ours."""
    global _finder
    if _finder is None:
        return
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    _finder.changes.undo()
    served.unload()
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and extensions.is_ours(module) and name != extensions.MMCV:
            del sys.modules[name]
    sys.modules.update(_finder.hidden)
    _finder = None


class _InstallWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def _for_children(spawn: Any) -> Any:
    """A spawned process unpickles this data first, and only then imports the client's script."""
    original = spawn.get_preparation_data
    return lambda name: {**original(name), "oddconv": _InstallWhenUnpickled()}
