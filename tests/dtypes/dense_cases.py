"""Deformable and transposed layers, and attention, on images near the top of float16's range."""

import importlib

import torch

import oddconv
import oddconv.torch
from oddconv.compat.libraries.attention import extension as attention
from oddconv.compat.libraries.dcn import v2 as dcn_v2
from oddconv.compat.libraries.dcn import v3 as dcn_v3
from oddconv.compat.libraries.dcn import v4 as dcn_v4
from tests.dtypes.harness import NUMPY_FLOATS, case, each

SHAPES = torch.tensor([[5, 6], [2, 3]])
STARTS = torch.tensor([0, 30])
DCN_SETTINGS = 3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0


def image(n, *size):
    return n.leaf(3e4, 6e4, 1, 8, *(size or (5, 6)))


def deformable(n, rank=2):
    """An image, offsets, a weight, a bias and a mask."""
    size, taps = (5, 6, 4)[:rank], 3**rank
    out = [length - 2 for length in size]
    return (
        image(n, *size),
        n.leaf(-2, 2, 1, rank * taps, *out),
        n.leaf(0, 1 / (8 * taps), 4, 8, *[3] * rank),
        n.leaf(0, 1e3, 4),
        n.leaf(0, 1, 1, taps, *out),
    )


def attended(n):
    return n.leaf(0, 6e4, 1, 36, 2, 8), n.leaf(0, 1, 1, 7, 2, 2, 4, 2), n.leaf(0, 1 / 8, 1, 7, 2, 2, 4)


def aggregated(n):
    return image(n), n.leaf(-2, 2, 1, 36, 5, 6), n.leaf(0, 1 / 9, 1, 18, 5, 6)


def transposed(n):
    return image(n), n.leaf(0, 0.25, 8, 1, 4, 4), n.leaf(0, 1e3, 8)


def arrays(tensors):
    return [x.detach().numpy() for x in tensors]


def small(n, *shape):
    """A gradient under which those of large operands stay in range."""
    return n.uniform(0, 2**-9, *shape)


@each("oddconv.torch", "deform_conv1d deform_conv2d deform_conv3d")
def _(n, name):
    *operands, mask = deformable(n, int(name[-2]))
    return getattr(oddconv.torch, name)(*operands, mask=mask)


@case("oddconv.torch", "deform_attention deform_aggregate2d depthwise_conv_transpose2d")
def _(n):
    value, locations, weights = attended(n)
    return [
        oddconv.torch.deform_attention(value, SHAPES, locations, weights),
        oddconv.torch.deform_aggregate2d(*aggregated(n), 3, padding=1),
        oddconv.torch.depthwise_conv_transpose2d(*transposed(n), stride=2),
    ]


def _with_gradients(n, name, operands, **options):
    out = getattr(oddconv, name)(*operands, **options)
    return out, getattr(oddconv, f"{name}_grad")(small(n, *out.shape).numpy(), *operands, **options)


for _rank in (1, 2, 3):

    @case("oddconv", f"deform_conv{_rank}d deform_conv{_rank}d_grad", NUMPY_FLOATS)
    def _(n, rank=_rank):
        *operands, mask = arrays(deformable(n, rank))
        return _with_gradients(n, f"deform_conv{rank}d", operands, mask=mask)


@case("oddconv", "deform_attention deform_attention_grad", NUMPY_FLOATS)
def _(n):
    value, locations, weights = arrays(attended(n))
    return _with_gradients(n, "deform_attention", (value, SHAPES.numpy(), locations, weights))


@case("oddconv", "deform_aggregate2d deform_aggregate2d_grad", NUMPY_FLOATS)
def _(n):
    return _with_gradients(n, "deform_aggregate2d", (*arrays(aggregated(n)), 3), padding=1)


@case("oddconv", "depthwise_conv_transpose2d depthwise_conv_transpose2d_grad", NUMPY_FLOATS)
def _(n):
    return _with_gradients(n, "depthwise_conv_transpose2d", arrays(transposed(n)), stride=2)


@case("oddconv", "as_strided as_strided_grad", NUMPY_FLOATS)
def _(n):
    window = n.uniform(0, 6e4, 3).numpy(), (5000, 3), (0, 1)
    return oddconv.as_strided(*window), oddconv.as_strided_grad(n.uniform(0, 9, 5000, 3).numpy(), *window)


@case("oddconv.torch", "DeformConv2d DepthwiseConvTranspose2d accelerate")
def _(n):
    theirs = importlib.import_module("torchvision.ops").DeformConv2d
    layers = oddconv.torch.DeformConv2d(8, 4, 3), theirs(8, 4, 3), oddconv.torch.accelerate(theirs(8, 4, 3))
    upsampling = n.module(oddconv.torch.DepthwiseConvTranspose2d(8, 8, 4, 2))
    return [n.module(layer, 0.01)(image(n), *deformable(n)[1::3]) for layer in layers], upsampling(image(n))


def _with_fixed_offsets(n, layer, *branches):
    """A rounded offset would move its sample, which is no fault of the layer. So biases alone predict them."""
    n.module(layer, 0.02)
    for branch in branches:
        getattr(layer, branch).weight.data.zero_()
    return layer


@each("oddconv.torch", "DCN DeformConv2dPack ModulatedDeformConv2dPack", roundings=4)
def _(n, name):
    branch = "conv_offset_mask" if name == "DCN" else "conv_offset"
    return _with_fixed_offsets(n, getattr(oddconv.torch, name)(8, 4, 3, 1, 1), branch)(n.leaf(0, 2e3, 1, 8, 5, 6))


@case("oddconv.torch", "DCNv3", roundings=8)
def _(n):
    layer = _with_fixed_offsets(n, oddconv.torch.DCNv3(8, group=2), "offset", "mask")
    return layer(n.leaf(0, 6e4, 1, 5, 6, 8))


@case("oddconv.torch", "DCNv4", roundings=8)
def _(n):
    return _with_fixed_offsets(n, oddconv.torch.DCNv4(8, group=2), "offset_mask")(n.leaf(0, 6e3, 1, 25, 8))


@case("dcn.v2", "dcn_v2_conv DCNv2")
def _(n):
    x, offset, weight, bias, mask = deformable(n)
    layer = n.module(dcn_v2.DCNv2(8, 4, 3, 1, 0), 0.01)
    return dcn_v2.dcn_v2_conv(x, offset, mask, weight, bias, 1, 0, 1, 1), layer(image(n), *deformable(n)[1::3])


@case("dcn.v3", "dcnv3_forward dcnv3_backward")
def _(n):
    operands = [x.detach().movedim(1, 3) for x in aggregated(n)]
    return [
        dcn_v3.dcnv3_forward(*operands, *DCN_SETTINGS, 256),
        dcn_v3.dcnv3_backward(*operands, *DCN_SETTINGS, small(n, 1, 5, 6, 8), 256),
    ]


@case("dcn.v4", "dcnv4_forward dcnv4_backward DCNv4Function")
def _(n):
    operands = n.uniform(3e4, 6e4, 1, 5, 6, 8), n.uniform(-2, 2, 1, 5, 6, 56), *DCN_SETTINGS, 256
    return [
        dcn_v4.dcnv4_forward(*operands, 0, 8, 64, True),
        dcn_v4.dcnv4_backward(*operands, small(n, 1, 5, 6, 8), 0, 8, 64, True),
        dcn_v4.DCNv4Function.apply(n.leaf(3e4, 6e4, 1, 5, 6, 8), n.leaf(0, 0.1, 1, 5, 6, 56), *DCN_SETTINGS, 256, 0),
    ]


@case("attention.extension", "ms_deform_attn_forward ms_deform_attn_backward")
def _(n):
    value, *samples = (x.detach() for x in attended(n))
    operands = value, SHAPES, STARTS, *samples
    return [
        attention.ms_deform_attn_forward(*operands, 64),
        attention.ms_deform_attn_backward(*operands, small(n, 1, 7, 16), 64),
    ]


@case("mmcv.attention", "ms_deform_attn_backward")
def _(n):
    """And mmcv's other dense functions that `install` replaces."""
    ops = importlib.import_module("mmcv.ops")
    module = ops.multi_scale_deform_attn
    value, *samples = attended(n)
    other, *its_samples = attended(n)
    x, offset, weight, bias, mask = deformable(n)
    return [
        module.MultiScaleDeformableAttnFunction.apply(value, SHAPES, STARTS, *samples, 64),
        module.multi_scale_deformable_attn_pytorch(other, SHAPES, *its_samples),
        ops.modulated_deform_conv2d(x, offset, mask, weight, bias),
        ops.deform_conv2d(*deformable(n)[:3]),
    ]
