"""The vendors' deformable convolution nodes. Pairs are (height, width) unless a function says otherwise."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects.fields import Fields, inputs
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder


def _accept_repeats(f: Fields) -> None:
    """Accept the redundant attributes that exporters add: the weight's shape, and whether there is a bias."""
    f.without_effect("kernel_shape", "kernel_size", "kernel_sizes", "in_channels", "out_channels")
    f.only("bias", 0, 1)


def cann_or_openvino(b: Builder, node: ir.Node) -> ir.Value:
    """`DeformableConv2D` in the empty domain, which both CANN and OpenVINO write, with different inputs.

    CANN has the weight second and one or two pads; OpenVINO has it third, and four pads or none.
    """
    second, third = graphs.padded_inputs(node, 3)[1:]
    is_cann = len(Fields(node).ints("pads", ())) in (1, 2)
    if _fits(weight=second, offset=third, planes=3) != _fits(weight=third, offset=second, planes=2):
        is_cann = _fits(weight=second, offset=third, planes=3)
    elif (graphs.constant(second) is None) != (graphs.constant(third) is None):
        is_cann = graphs.constant(second) is not None
    node.meta["dialect"] = "CANN" if is_cann else "OpenVINO"
    return cann(b, node) if is_cann else openvino(b, node)


def _fits(weight: ir.Value | None, offset: ir.Value | None, planes: int) -> bool:
    """Whether these can be the weight and the offsets, with `planes` channels for each tap. Unknown shapes can."""
    channels = graphs.size(offset, 1)
    height = graphs.size(weight, 2)
    width = graphs.size(weight, 3)
    return not (channels and height and width) or channels % (planes * height * width) == 0


def cann(b: Builder, node: ir.Node) -> ir.Value:
    """CANN's `DeformableConv2D`, for Huawei's Ascend. `_ascend` describes its inputs."""
    f = Fields(node)
    window = {"strides": f.per_axis("strides"), "pads": f.per_axis("pads") * 2, "dilations": f.per_axis("dilations", 1)}
    return _ascend(b, node, **window)


def torch_npu(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """torch_npu's `NPUDeformableConv2d`: Ascend's inputs, with paddings as (top, bottom, left, right)."""
    f = Fields(node)
    top, bottom, left, right = f.ints("paddings", lengths=[4])
    strides = f.ints("strides", lengths=[4])
    dilations = f.ints("dilations", (1, 1, 1, 1), lengths=[4])
    if strides[:2] != (1, 1) or dilations[:2] != (1, 1):
        raise ValueError(f"strides and dilations must be [1, 1, h, w], got {list(strides)} and {list(dilations)}")
    y = _ascend(b, node, strides=strides[2:], pads=(top, left, bottom, right), dilations=dilations[2:])
    declared = node.outputs[-1].dtype or ir.DataType.FLOAT
    return y, b.const(np.zeros((), declared.numpy()))  # the second output serves training only


def _ascend(b: Builder, node: ir.Node, **window: Any) -> ir.Value:
    """Ascend's inputs (x, W, offsets, bias), where `offsets` has all x offsets, then all y offsets, then the mask."""
    f = Fields(node)
    _accept_repeats(f)
    f.without_effect("data_format")  # the parser forces NCHW
    f.only("modulated", 1)
    groups = {"group": f.integer("groups", 1) or 1, "offset_group": f.integer("deformable_groups", 1)}
    operands = inputs(node, "x", "W", "offsets", "B?")
    return b.ours(schema.DEFORM_CONV, *operands, offset_layout="planes_mask", **groups, **window)[0]


def openvino(b: Builder, node: ir.Node) -> ir.Value:
    """OpenVINO's `DeformableConv2D`: inputs (x, offset, W, mask), no bias, and the border rule "edge"."""
    f = Fields(node)
    _accept_repeats(f)
    x, offset, weight, mask = inputs(node, "x", "offset", "W", "mask?")
    pads = f.ints("pads", (0, 0, 0, 0), lengths=[2, 4])
    return b.ours(
        schema.DEFORM_CONV,
        *(x, weight, offset, None, mask),
        strides=f.per_axis("strides", 1),
        pads=pads * (4 // len(pads)),
        dilations=f.per_axis("dilations", 1),
        auto_pad=f.get("auto_pad", "") or "NOTSET",
        group=f.integer("group", f.integer("groups", 1)),
        offset_group=f.integer("deformable_groups", 1),
        border="edge",
    )[0]


def _plain(f: Fields, group: str | None, offset_group: str, padding: int = 0) -> dict[str, Any]:
    """The attributes that mmcv and the plugins share, given their names for the two group counts."""
    _accept_repeats(f)
    pads = f.ints("padding", padding, lengths=[1, 2, 4])
    top, bottom, left, right = np.repeat(pads, 4 // len(pads)).tolist()  # mmdeploy's v1 node writes [h, h, w, w]
    return {
        "strides": f.per_axis("stride", 1),
        "pads": (top, left, bottom, right),
        "dilations": f.per_axis("dilation", 1),
        "group": f.integer(group, 1) if group else 1,
        "offset_group": f.integer(offset_group, 1),
    }


def _modulated(b: Builder, node: ir.Node, attrs: dict[str, Any]) -> ir.Value:
    """A DCNv2 node whose inputs are (x, offset, mask, W, bias)."""
    x, offset, mask, weight, bias = inputs(node, "x", "offset", "mask", "W", "B?")
    return b.ours(schema.DEFORM_CONV, x, weight, offset, bias, mask, **attrs)[0]


def mmcv(b: Builder, node: ir.Node) -> ir.Value:
    """mmcv's `MMCVDeformConv2d`: DCNv1, with neither mask nor bias."""
    x, offset, weight = inputs(node, "x", "offset", "W")
    return b.ours(schema.DEFORM_CONV, x, weight, offset, **_plain(Fields(node), "groups", "deform_groups"))[0]


def mmcv_modulated(b: Builder, node: ir.Node) -> ir.Value:
    """mmcv's `MMCVModulatedDeformConv2d`: DCNv2."""
    return _modulated(b, node, _plain(Fields(node), "groups", "deform_groups"))


def tensorrt(b: Builder, node: ir.Node) -> ir.Value:
    """TensorRT's `ModulatedDeformConv2d` plug-in. Every attribute is required, and pairs come width first."""
    f = Fields(node)
    _accept_repeats(f)
    strides, pads, dilations = (f.per_axis(name)[::-1] for name in ("stride", "padding", "dilation"))
    groups = {"group": f.integer("group"), "offset_group": f.integer("deformable_group")}
    return _modulated(b, node, {"strides": strides, "pads": pads * 2, "dilations": dilations, **groups})


def dcnv2(b: Builder, node: ir.Node) -> ir.Value:
    """The `DCNv2` plug-in node, whose padding defaults to 1."""
    return _modulated(b, node, _plain(Fields(node), "groups", "deformable_group", padding=1))


def dcnv2_2(b: Builder, node: ir.Node) -> ir.Value:
    """The `DCNv2_2` plug-in node, which has no weight groups."""
    return _modulated(b, node, _plain(Fields(node), None, "deformable_groups"))


def dcnv2_packed(b: Builder, node: ir.Node, f: Fields | None = None) -> ir.Value:
    """The `DCNv2_TRT` plug-in node, whose second input has the offset pairs and then the mask's logits."""
    x, packed, weight, bias = inputs(node, "x", "packed", "W", "B?")
    attrs = _plain(f or Fields(node), None, "deformable_groups")
    return b.ours(schema.DEFORM_CONV, x, weight, packed, bias, offset_layout="pairs_mask", mask_sigmoid=1, **attrs)[0]


def dcnv2_plugin(b: Builder, node: ir.Node) -> ir.Value | None:
    """A generic `Plugin` node named "DCNv2": `dcnv2_packed`, with its attributes as JSON in `info`."""
    f = Fields(node)
    if f.get("name", "") != "DCNv2":
        return None
    text = f.get("info")
    try:
        info = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        info = None
    if not isinstance(info, dict):
        raise ValueError(f"info must be a JSON object, got {str(text)[:80]!r}")
    inner = Fields(info)
    y = dcnv2_packed(b, node, inner)
    inner.refuse_unread()
    return y


def dcnv3(b: Builder, node: ir.Node) -> ir.Value:
    """InternImage's `TRTDCNv3`, whose x, offset and mask are all channels-last."""
    f = Fields(node)
    f.only("remove_center", 0)
    x, offset, mask = inputs(node, "x", "offset", "mask")
    kernel, strides, pads, dilations = (
        (f.integer(f"{name}_h"), f.integer(f"{name}_w")) for name in ("kernel", "stride", "pad", "dilation")
    )
    group = f.integer("group")
    channels = f.integer("group_channels")
    if graphs.size(x, 3) not in (None, group * channels):
        raise ValueError(f"x has {graphs.size(x, 3)} channels, not group {group} times group_channels {channels}")
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "dilations": dilations}
    options = {"group": group, "offset_scale": float(f.get("offset_scale")), "channels_last": 1}
    return b.ours(schema.DEFORM_AGGREGATE, x, offset, mask, **options, **window)[0]
