"""OpenPCDet's compiled modules, where they are absent: box overlap, NMS and points in boxes.

Its other extensions and `pcdet.version` exist too, so that a bare clone imports. Their functions fail when called. To
serve one, name a file that has it in that extension's entry.

The numbers are the originals', except that shared areas are exact. There a corner within 0.01 of a box counts as
inside, so our NMS can keep a few more small boxes.
"""

from oddconv.compat.module import Made, Module

OVERLAP_EXTENSION = "pcdet.ops.iou3d_nms.iou3d_nms_cuda"


def _extension(*files: str) -> Module:
    """A compiled module with the functions of these files of this folder."""
    return Module(Made.IF_ABSENT, [f"{__name__}.{file}" for file in files], compiled=True)


MODULES = {
    "pcdet.version": Module(Made.IF_ABSENT, values={"__version__": "0.6.0"}),
    OVERLAP_EXTENSION: _extension("overlap"),
    "pcdet.ops.iou3d_nms.iou3d_nms_utils": Module(Made.NEVER, patch=f"{__name__}.patches:patch_utils"),
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": _extension("points"),
    "pcdet.ops.bev_pool.bev_pool_ext": _extension(),
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": _extension(),
    "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": _extension(),
    "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": _extension(),
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": _extension(),
}
