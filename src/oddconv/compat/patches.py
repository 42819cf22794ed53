"""What changes in other libraries' modules. Their classes stay, and find our functions under the old names."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from oddconv.compat import extensions

_ABSENT = object()


class Changes:
    """Attributes that were set, and what they held before."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, str, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._before.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._before:
            owner, name, value = self._before.pop()
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)

    def stale_references(self) -> list[str]:
        """The names under which other modules had already imported a deformable function that we replaced."""
        layers = [value for owner, name, value in self._before if isinstance(owner, ModuleType) and "deform" in name]
        replaced = set(map(id, layers)) - {id(_ABSENT)}
        modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType]
        return [
            f"{name}.{key}"
            for name, module in modules
            for key, value in list(vars(module).items())
            if id(value) in replaced
        ]


def _torchvision(ops: Any, changes: Changes) -> None:
    from oddconv.compat import stand_ins

    deform_conv2d = stand_ins.for_torchvision(ops.deform_conv.deform_conv2d)
    for owner in (ops, ops.deform_conv):
        changes.set(owner, "deform_conv2d", deform_conv2d)


def _attention(module: Any, changes: Changes) -> None:
    """Its authors' path for CPU tensors."""
    from oddconv.compat import stand_ins

    name = "multi_scale_deformable_attn_pytorch"
    changes.set(module, name, stand_ins.for_attention(getattr(module, name)))


def _pkg_resources(module: Any, changes: Changes) -> None:
    """InternImage asks for the version of DCNv3 before it calls it."""
    original = module.get_distribution

    def get_distribution(name: Any) -> Any:
        if name == "DCNv3" and extensions.is_ours(sys.modules.get(name)):
            return module.Distribution(project_name=name, version="1.1")
        return original(name)

    changes.set(module, "get_distribution", get_distribution)


def _mmcv_callers(ops: Any, changes: Changes) -> None:
    from oddconv.compat import mmcv_callers

    for module, name, ours in (
        ("points_in_boxes", "points_in_boxes_all", mmcv_callers.points_in_boxes_all),
        ("points_in_boxes", "points_in_boxes_cpu", mmcv_callers.points_in_boxes_cpu),
        ("points_in_boxes", "points_in_boxes_part", mmcv_callers.points_in_boxes_part),
        ("iou3d", "boxes_iou3d", mmcv_callers.for_boxes_iou3d(ops.boxes_iou3d)),
        ("nms", "batched_nms", mmcv_callers.for_batched_nms(ops.batched_nms)),
        ("focal_loss", "sigmoid_focal_loss", mmcv_callers.for_focal_loss(ops.sigmoid_focal_loss)),
    ):
        for owner in (ops, sys.modules[f"mmcv.ops.{module}"]):
            changes.set(owner, name, ours)


def _mmcv(ops: Any, changes: Changes) -> None:
    from oddconv.compat import stand_ins
    from oddconv.torch.foreign import sparse

    for owner in (ops, ops.deform_conv, ops.saconv):
        changes.set(owner, "deform_conv2d", stand_ins.mmcv_deform_conv2d)
    changes.set(ops.deform_conv.DeformConv2dFunction, "apply", staticmethod(stand_ins.mmcv_deform_conv2d))
    modulated = ops.modulated_deform_conv
    for owner in (ops, modulated):
        changes.set(owner, "modulated_deform_conv2d", stand_ins.mmcv_modulated_deform_conv2d)
    changes.set(modulated.ModulatedDeformConv2dFunction, "apply", staticmethod(stand_ins.mmcv_modulated_deform_conv2d))
    _attention(ops.multi_scale_deform_attn, changes)
    # Ours refuse a few layers that the compiled ones run, so those are left alone.
    if extensions.is_ours(sys.modules.get(extensions.MMCV)):
        _mmcv_callers(ops, changes)
        changes.set(ops.sparse_conv.SparseConvolution, "forward", sparse.mmcv_sparse_forward)
        changes.set(ops.sparse_pool.SparseMaxPool, "forward", sparse.mmcv_pool_forward)


PATCHES: dict[str, Callable[[Any, Changes], None]] = {
    "torchvision.ops": _torchvision,
    "mmcv.ops": _mmcv,
    "groundingdino.models.GroundingDINO.ms_deform_attn": _attention,
    "pkg_resources": _pkg_resources,
}
