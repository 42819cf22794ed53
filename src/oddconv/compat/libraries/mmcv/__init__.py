"""mmcv 2, full or lite. Its own Python and classes stay, and find our functions under the old names.

The deformable convolutions of `mmcv.ops`, and its attention for CPU tensors, are always patched. Where the extension
`mmcv._ext` is absent, we also serve its sparse layers and what detectors call: attention, NMS, RoI pooling, the focal
loss, voxelisation, rotated boxes and the operations on points. To serve another of its functions, add it to the
`__all__` of a file named below.

The numbers are mmcv's, but for the order of sums and these: shared areas of 3-D boxes are exact, with no margin at the
corners; `nms_rotated` keeps a box at exactly the threshold; the focal loss has no upper limit; `deform_roi_pool`'s
offset gradient is the true slope at the border; the differentiable IoU is right for sides that lie on one line.
`docs/migrating.md` and `docs/detectors.md` have the whole list.
"""

from oddconv.compat.module import Made, Module

EXTENSION = "mmcv._ext"

MODULES = {
    "mmcv.ops": Module(Made.NEVER, patch=f"{__name__}.patches:patch_ops"),
    # mmdetection3d has its own copy of mmcv's voxelisers.
    "mmdet3d.models.data_preprocessors.voxelize": Module(
        Made.NEVER, patch=f"{__name__}.voxel_patches:patch_voxelisers"
    ),
    "mmdet.models.losses.focal_loss": Module(Made.NEVER, patch=f"{__name__}.mmdet_patches:patch_focal_loss"),
    "mmdet3d.models.roi_heads.bbox_heads.h3d_bbox_head": Module(
        Made.NEVER, patch=f"{__name__}.mmdet_patches:patch_h3d_head"
    ),
    EXTENSION: Module(
        Made.IF_ABSENT,
        [f"{__name__}.{file}" for file in ("attention", "boxes", "images", "paconv", "points", "polygons", "voxels")],
        # mmcv reports these two at the start of every training run.
        values={"get_compiler_version": lambda: "n/a", "get_compiling_cuda_version": lambda: "n/a"},
        compiled=True,
        outlives_uninstall=True,
    ),
}
