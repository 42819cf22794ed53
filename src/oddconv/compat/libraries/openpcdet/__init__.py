"""All of OpenPCDet's compiled modules, where they are absent, and `pcdet.version`, so that a bare clone runs.

The numbers are the originals', except that shared areas are exact. There a corner within 0.01 of a box counts as
inside, so our NMS can keep a few more small boxes. docs/detectors.md lists the differences at the edges.
"""

from oddconv.compat.module import Made, Module

OVERLAP_EXTENSION = "pcdet.ops.iou3d_nms.iou3d_nms_cuda"
MARGIN = 1e-5  # by which the GPU kernels move a box's sides out
_WITH_OLD_NUMPY = (
    "pcdet.datasets.augmentor.augmentor_utils",
    "pcdet.datasets.augmentor.database_sampler",
    "pcdet.models.backbones_2d.base_bev_backbone",
)


def _extension(*files: str) -> Module:
    """A compiled module with the functions of these files of this folder."""
    return Module(Made.IF_ABSENT, [f"{__name__}.{file}" for file in files], compiled=True)


MODULES = {
    "pcdet.version": Module(Made.IF_ABSENT, values={"__version__": "0.6.0"}),
    OVERLAP_EXTENSION: _extension("overlap"),
    "pcdet.ops.iou3d_nms.iou3d_nms_utils": Module(Made.NEVER, patch=f"{__name__}.patches:patch_utils"),
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": _extension("points", "roi_cells"),
    "pcdet.ops.bev_pool.bev_pool_ext": _extension("bev_pool"),
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": _extension("groups"),
    "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": _extension("batch"),
    "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": _extension("stack", "voxel_query", "vector_pool"),
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": _extension("roi_points"),
    **dict.fromkeys(_WITH_OLD_NUMPY, Module(Made.NEVER, patch=f"{__name__}.outdated:restore_aliases")),
    "pcdet.models.backbones_3d.dsvt": Module(Made.NEVER, patch=f"{__name__}.outdated:convert_masks"),
}
