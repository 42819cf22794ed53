"""Dense layers, and `accelerate`."""

import copy
import pickle

import pytest
import torch
import torchvision
from torch import nn

import oddconv
import oddconv.torch as ours
from tests.pytorch.nets import UNet, assert_same, cloud, gradients

LAYERS = {
    "pack": (lambda: ours.DeformConv2dPack(4, 6, 3, padding=1), (2, 4, 5, 6)),
    "modulated": (lambda: ours.ModulatedDeformConv2dPack(4, 6, 3, 2, deform_groups=2), (2, 4, 5, 6)),
    "centernet": (lambda: ours.DCN(4, 6, (3, 3), 1, 1), (2, 4, 5, 6)),
    "transposed": (lambda: ours.DepthwiseConvTranspose2d(4, 8, 4, 2, 1), (2, 4, 5, 6)),
    "dcnv3": (lambda: ours.DCNv3(8, group=2, center_feature_scale=True, remove_center=True), (2, 5, 6, 8)),
    "dcnv4": (lambda: ours.DCNv4(8, group=2, dw_kernel_size=3), (2, 25, 8)),
}


@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_layers_train_copy_and_pickle(make, shape):
    layer, x = make(), torch.randn(shape)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.2)
    expected = gradients(layer, x)
    assert all(grad.any() for grad in expected)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(gradients(twin, x), expected, 0)


def test_a_new_modulated_layer_is_half_a_convolution():
    layer, x = ours.ModulatedDeformConv2dPack(4, 6, 3, padding=1), torch.randn(2, 4, 5, 6)
    assert list(layer.state_dict()) == ["weight", "bias", "conv_offset.weight", "conv_offset.bias"]
    assert_same(layer(x), torch.conv2d(x, layer.weight / 2, padding=1))


def test_torchvisions_checkpoint_loads():
    theirs, mine = (library.DeformConv2d(4, 6, (3, 2), 2, 1, groups=2) for library in (torchvision.ops, ours))
    mine.load_state_dict(theirs.state_dict())
    inputs = torch.randn(2, 4, 5, 6), torch.randn(2, 12, 3, 4), torch.rand(2, 6, 3, 4)
    assert_same(gradients(mine, *inputs), gradients(theirs, *inputs))


def test_output_size_and_an_unbatched_image():
    theirs, mine = nn.ConvTranspose2d(3, 3, 3, 2, groups=3), ours.DepthwiseConvTranspose2d(3, 3, 3, 2)
    mine.load_state_dict(theirs.state_dict())
    assert_same(mine(x := torch.randn(3, 4, 4), [10, 9]), theirs(x, [10, 9]))


class Doubled(torchvision.ops.DeformConv2d):
    def forward(self, x):
        return 2 * super().forward(x, x.repeat(1, 9, 1, 1)[:, :18])


def test_accelerate_keeps_the_numbers_and_the_state():
    net = nn.Sequential(
        Doubled(2, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 4, 2, groups=4), nn.ConvTranspose2d(4, 2, 2)
    )
    x, state = torch.randn(2, 2, 5, 6), net.state_dict(keep_vars=True)
    expected = gradients(net, x)
    assert ours.accelerate(ours.accelerate(net)) is net
    assert all(value is state[name] for name, value in net.state_dict(keep_vars=True).items())
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert [choice.key.op for choice in oddconv.explain(twin, x)] == [
            "deformable_conv",
            "depthwise_conv2d_transpose",
        ]
        assert_same(gradients(twin, x), expected)


def test_accelerate_gives_spconvs_layers_a_backward_pass():
    net, inputs = UNet(pytest.importorskip("spconv.pytorch")), cloud()
    twin = UNet()
    twin.load_state_dict(net.state_dict())
    assert_same(gradients(ours.accelerate(net), *inputs), gradients(twin, *inputs))
