"""The offset gradient at a position of exactly -1, which each library's names take from that library."""

import importlib

import pytest
import torch
import torchvision

import oddconv
import oddconv.torch
from tests.pytorch.nets import assert_same

X, WEIGHT = torch.arange(1.0, 41).view(1, 2, 4, 5), torch.linspace(1, 2, 36).view(2, 2, 3, 3)
MASK = torch.ones(1, 9, 4, 5)


def offset_gradient(convolve):
    offset = torch.zeros(1, 18, 4, 5, requires_grad=True)
    return torch.autograd.grad(convolve(offset).sum(), offset)[0]


def with_slope(weight=WEIGHT):
    """From torchvision's own op, whether or not `install` is in force."""
    rest = MASK, torch.zeros(2), 1, 1, 1, 1, 1, 1, 1, 1, False
    return offset_gradient(lambda offset: torch.ops.torchvision.deform_conv2d(X, weight, offset, *rest))


def without_slope(weight=WEIGHT):
    """The same, but 0 on both axes for each sample whose row or column is -1."""
    inside = torch.nn.functional.pad(torch.ones(1, 1, 4, 5), (1, 0, 1, 0))
    inside = torch.nn.functional.unfold(torch.nn.functional.pad(inside, (0, 1, 0, 1), value=1), 3).view(1, 9, 4, 5)
    expected = with_slope(weight) * inside.repeat_interleave(2, 1)
    assert not torch.equal(expected, with_slope(weight))
    return expected


def test_torchvisions_names_keep_the_slope(installed):
    layers = torchvision.ops.DeformConv2d(2, 2, 3, padding=1), oddconv.torch.DeformConv2d(2, 2, 3, padding=1)
    for layer in layers:
        layer.weight.data = WEIGHT
        assert_same(offset_gradient(lambda offset, layer=layer: layer(X, offset)), with_slope())
    assert_same(offset_gradient(lambda offset: oddconv.torch.deform_conv2d(X, offset, WEIGHT, padding=1)), with_slope())


@pytest.mark.parametrize("compiled", [False, True])
def test_mmcvs_functions_have_none(installed, compiled):
    pytest.importorskip("mmcv")
    ops = importlib.import_module("mmcv.ops")
    for convolve in (
        lambda offset: ops.deform_conv2d(X, offset, WEIGHT, 1, 1),
        lambda offset: ops.modulated_deform_conv2d(X, offset, MASK, WEIGHT, None, 1, 1),
    ):
        run = torch.compile(convolve, backend="aot_eager") if compiled else convolve
        assert_same(offset_gradient(run), without_slope())


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack", "DCN"])
def test_new_layers_with_their_own_offsets_have_none(name):
    layer = getattr(oddconv.torch, name)(2, 2, 3, 1, 1)
    layer.weight.data, (branch,) = WEIGHT, layer.children()
    layer(X).sum().backward()
    mask = 1 if name == "DeformConv2dPack" else 0.5
    assert_same(branch.bias.grad[:18], mask * without_slope().sum((0, 2, 3)))


@pytest.mark.parametrize("name", ["DCNv3", "DCNv4"])
def test_aggregating_layers_have_none(name):
    """Their taps run column by column, and their offsets are (dx, dy)."""
    layer, x = getattr(oddconv.torch, name)(2, group=1), X.permute(0, 2, 3, 1)
    found = offset_gradient(lambda offset: layer._aggregate(x, offset.permute(0, 2, 3, 1), MASK.permute(0, 2, 3, 1)))
    expected = without_slope(torch.eye(2)[..., None, None].expand(2, 2, 3, 3))
    assert_same(found.view(3, 3, 2, 4, 5).transpose(0, 1).flip(2).reshape(expected.shape), expected)


@pytest.mark.parametrize(("name", "extra"), [("deformable_conv_v1", {}), ("deformable_conv", {"Mask": MASK.numpy()})])
def test_paddles_names_have_none(name, extra):
    inputs = {"Input": X, "Offset": torch.zeros(1, 18, 4, 5), "Filter": WEIGHT, "Output@GRAD": torch.ones_like(X)}
    arrays = {key: value.numpy() for key, value in inputs.items()}
    grads = oddconv.call(f"{name}_grad", arrays | extra, {"paddings": [1, 1]})
    assert_same(torch.from_numpy(grads["Offset@GRAD"]), without_slope())
