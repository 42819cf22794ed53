"""Other projects' compiled modules, which `install` serves only where the real one is absent.

Each has the functions of some modules of this package. Any other name imports too, and fails when it is called.
"""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

MMCV = "mmcv._ext"

_PCDET_OTHERS = (
    "bev_pool.bev_pool_ext",
    "ingroup_inds.ingroup_inds_cuda",
    "pointnet2.pointnet2_batch.pointnet2_batch_cuda",
    "pointnet2.pointnet2_stack.pointnet2_stack_cuda",
    "roipoint_pool3d.roipoint_pool3d_cuda",
)
_COMPILED: dict[str, tuple[str, ...]] = {
    MMCV: ("mmcv_attention", "mmcv_boxes", "mmcv_images", "mmcv_voxels"),
    "MultiScaleDeformableAttention": ("attention",),
    "groundingdino._C": ("attention",),
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda": ("pcdet_overlap",),
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": ("pcdet_points",),
    **dict.fromkeys([f"pcdet.ops.{name}" for name in _PCDET_OTHERS], ()),
    "DCNv3": ("dcn_v3",),
    "DCNv4.ext": ("dcn_v4",),
}
_PYTHON: dict[str, tuple[str, ...]] = {
    "pcdet.version": (),
    "dcn_v2": ("dcn_v2",),
    **dict.fromkeys(["DCNv2", "DCNv2.dcn_v2"], ("dcn_v2",)),
    **dict.fromkeys(["DCNv4", "DCNv4.functions", "DCNv4.modules", "DCNv4.modules.dcnv4"], ("dcn_v4",)),
}
_VALUES: dict[str, dict[str, Any]] = {
    # mmcv reports these two at the start of every training run.
    MMCV: {"get_compiler_version": lambda: "n/a", "get_compiling_cuda_version": lambda: "n/a"},
    "pcdet.version": {"__version__": "0.6.0"},
}
ORIGIN = "oddconv.compat.extensions"


def _is_dcn_v2(name: str) -> bool:
    """Clients keep a copy of it inside their own package."""
    return name == "dcn_v2" or name.split(".")[-2:] == ["DCNv2", "dcn_v2"]


def serves(name: str) -> bool:
    return name in _COMPILED or name in _PYTHON or _is_dcn_v2(name)


def is_package(name: str) -> bool:
    return any(other.startswith(f"{name}.") for other in (*_COMPILED, *_PYTHON))


def works_as_found(name: str, origin: str | None) -> bool:
    """A copy of DCNv2's Python works only with its `_ext` built: beside it, or installed."""
    if not _is_dcn_v2(name) or origin is None:
        return True
    built = (path for path in Path(origin).parent.rglob("*") if path.suffix in (".so", ".pyd"))
    return any(built) or getattr(importlib.util.find_spec("_ext"), "origin", None) is not None


def _absent(module: str) -> Callable[[str], Any]:
    def look_up(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"the compiled function {name} of {module} is not part of oddconv; build that module, or for mmcv "
                "install the full package"
            )

        return missing

    return look_up


def fill(module: ModuleType) -> None:
    name, contents = module.__name__, vars(module)
    for source in ("dcn_v2",) if _is_dcn_v2(name) else {**_COMPILED, **_PYTHON}[name]:
        ours = vars(importlib.import_module(f"{__name__}.{source}"))
        contents.update({key: ours[key] for key in ours["__all__"]})
    contents.update(_VALUES.get(name, {}))
    if name in _COMPILED:
        contents["__getattr__"] = _absent(name)


def is_ours(module: ModuleType | None) -> bool:
    return getattr(getattr(module, "__spec__", None), "origin", None) == ORIGIN
