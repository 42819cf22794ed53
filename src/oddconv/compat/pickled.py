"""The paths under which earlier releases pickled served classes and functions, each with where those are now.

A pickle names a class or a function by the module that defined it: that of a `DCNv2` layer in a model, of a voxel
generator in a data set, or of mmcv's convolution in a `torch.fx` graph.
"""

from oddconv.compat.module import Made, Module

_MOVED = {
    "extensions.attention": "attention.extension",
    "extensions.dcn_v2": "dcn.v2",
    "extensions.dcn_v3": "dcn.v3",
    "extensions.dcn_v4": "dcn.v4",
    "extensions.mmcv_attention": "mmcv.attention",
    "extensions.mmcv_boxes": "mmcv.boxes",
    "extensions.mmcv_images": "mmcv.images",
    "extensions.mmcv_voxels": "mmcv.voxels",
    "extensions.pcdet_overlap": "openpcdet.overlap",
    "extensions.pcdet_points": "openpcdet.points",
    "mmcv_callers": "mmcv.callers",
    "spconv_support": "spconv.support",
    "stand_ins": "mmcv.convolutions",
    "tensorview": "cumm.tensorview",
    "voxels": "spconv.voxels",
}

MODULES = {
    "oddconv.compat.extensions": Module(Made.IF_ABSENT),
    **{
        f"oddconv.compat.{old}": Module(Made.IF_ABSENT, [f"oddconv.compat.libraries.{new}"])
        for old, new in _MOVED.items()
    },
}
