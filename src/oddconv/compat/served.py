"""The modules that exist only while `install` is in force: `spconv`, a little of `cumm`, and `MinkowskiEngine`."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from oddconv.compat import minkowski_names

SPCONV_VERSION = "2.3.8"  # clients parse it, so it takes no suffix

_SPARSE = "oddconv.torch.sparse"
_SUPPORT, _CONSTANTS = "oddconv.compat.spconv_support", "oddconv.compat.spconv_constants"
_ALGO, _ACTIVATION = f"{_SPARSE}.options:ConvAlgo,AlgoHint", f"{_SPARSE}.options:Activation"
# spconv's modules of layers import these, and clients take them from there too.
_COMMON = f"{_SPARSE}.options:ConvAlgo", f"{_SPARSE}.core:SparseConvTensor,SparseModule,IndiceData,expand_nd"

# What each module holds: "ours" is all the public names of that module of ours, "ours:a,b" just those.
MODULES: dict[str, tuple[str, ...]] = {
    "spconv": (_ALGO,),
    "spconv.constants": (_CONSTANTS,),
    "spconv.core": (_ALGO,),
    "spconv.cppconstants": (f"{_SUPPORT}:CPU_ONLY_BUILD",),
    "spconv.debug_utils": (f"{_SUPPORT}:spconv_save_debug_data",),
    "spconv.tools": (f"{_SPARSE}.timer:CUDAKernelTimer",),
    "spconv.utils": ("oddconv.compat.voxels", "contextlib:nullcontext", f"{_SUPPORT}:CPU_ONLY_BUILD"),
    "spconv.pytorch": (_SPARSE,),
    "spconv.pytorch.constants": (f"{_SUPPORT}:PYTORCH_VERSION,TORCH_HAS_AMP,is_amp_enabled",),
    "spconv.pytorch.conv": (f"{_SPARSE}.conv", f"{_CONSTANTS}:FILTER_HWIO", *_COMMON),
    "spconv.pytorch.identity": (f"{_SPARSE}.modules:Identity",),
    **{
        f"spconv.pytorch.{name}": (f"{_SPARSE}.{name}", *_COMMON)
        for name in ("core", "functional", "modules", "ops", "pool", "spatial", "tables", "utils")
    },
    **minkowski_names.MODULES,
    "cumm": (),
    "cumm.tensorview": ("oddconv.compat.tensorview",),
    "cumm.tensorview.gemm": (_ACTIVATION,),
    "cumm.core_cc": (),
    "cumm.core_cc.tensorview_bind": (_ACTIVATION,),
}


class _Constants(ModuleType):
    """`spconv.constants`, which refuses the settings that our layers would not follow."""

    def __setattr__(self, name: str, value: Any) -> None:
        allowed: dict[str, list[object]] = {
            "FILTER_HWIO": [False],
            "ALL_WEIGHT_IS_KRSC": [True],
            "SAVED_WEIGHT_LAYOUT": ["", "KRSC"],
            "SPCONV_DEBUG_WEIGHT": [False],
        }
        if name in allowed and value not in allowed[name]:
            raise ValueError(
                f"spconv's {name} must be {allowed[name][0]!r}, got {value!r}: oddconv's weights are always those of "
                "spconv 2.3's defaults; oddconv.torch.sparse.convert_state_dict converts a checkpoint in another layout"
            )
        super().__setattr__(name, value)


def is_package(name: str) -> bool:
    return any(other.startswith(f"{name}.") for other in MODULES)


def fill(module: ModuleType) -> None:
    """Give a served module its names, and its submodules as attributes."""
    name, contents = module.__name__, vars(module)
    if name == "spconv":
        contents.update(__version__=SPCONV_VERSION, SPCONV_VERSION_NUMBERS=list(map(int, SPCONV_VERSION.split("."))))
    if name == "MinkowskiEngine":
        contents.update(__version__=minkowski_names.VERSION)
    for source in MODULES[name]:
        path, _, only = source.partition(":")
        ours = vars(importlib.import_module(path))
        public = only.split(",") if only else ours.get("__all__") or [key for key in ours if not key.startswith("_")]
        contents.update({key: ours[key] for key in public})
    if name == "spconv.constants":
        module.__class__ = _Constants
        module.SAVED_WEIGHT_LAYOUT = os.getenv("SPCONV_SAVED_WEIGHT_LAYOUT", "")  # type: ignore[attr-defined]
    for child in MODULES:
        if child.rpartition(".")[0] == name:
            namesake = contents.get(child.rpartition(".")[2])
            importlib.import_module(child)
            if isinstance(namesake, type):  # as `MinkowskiConvolution` is, which the import has just replaced
                contents[child.rpartition(".")[2]] = namesake


def unload() -> dict[str, ModuleType]:
    """Take every module of these libraries out of `sys.modules`, real or served, and return them."""
    names = [name for name in sys.modules if name.partition(".")[0] in MODULES]
    return {name: sys.modules.pop(name) for name in names}
