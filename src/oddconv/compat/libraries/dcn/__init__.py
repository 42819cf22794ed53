"""The original DCNv2, InternImage's DCNv3, and DCNv4, where they are absent or were never built.

Their convolutions are served, forward and backward. DCNv2's position-sensitive pooling is not.

The numbers are those of their CUDA kernels, but for the order of sums. As there, an offset's gradient is 0 at exactly
one pixel outside. `im2col_step` and DCNv4's launch shapes have no effect.
"""

import importlib.util
from importlib.machinery import ModuleSpec
from pathlib import Path

from oddconv.compat.module import Made, Module


def _is_built(dcn_v2: ModuleSpec) -> bool:
    """Whether a copy of DCNv2's Python has the `_ext` that it needs: beside it, or installed."""
    if dcn_v2.origin is None:
        return True
    built = (path for path in Path(dcn_v2.origin).parent.rglob("*") if path.suffix in (".so", ".pyd"))
    return any(built) or getattr(importlib.util.find_spec("_ext"), "origin", None) is not None


_V2 = Module(Made.IF_ABSENT, [f"{__name__}.v2"], works=_is_built)
_V4 = Module(Made.IF_ABSENT, [f"{__name__}.v4"])

MODULES = {
    "dcn_v2": _V2,
    "DCNv2": Module(Made.IF_ABSENT, _V2.names),
    "DCNv2.dcn_v2": _V2,
    "*.DCNv2.dcn_v2": _V2,  # clients keep a copy inside their own package
    "DCNv3": Module(Made.IF_ABSENT, [f"{__name__}.v3"], compiled=True),
    "pkg_resources": Module(Made.NEVER, patch=f"{__name__}.patches:patch_pkg_resources"),
    "DCNv4": _V4,
    "DCNv4.ext": Module(Made.IF_ABSENT, _V4.names, compiled=True),
    "DCNv4.functions": _V4,
    "DCNv4.modules": _V4,
    "DCNv4.modules.dcnv4": _V4,
}
