"""SECOND's backbone and CenterNet, forward and backward on the Triton kernels, against the CPU kernels.

The scan is the one that `ODDCONV_TEST_SCAN` names, or else the shared KITTI scan, or else a simulated one.
"""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

import oddconv
import oddconv.torch
from benchmarks import workloads
from benchmarks.networks import CenterNet, calibrated, voxel_backbone
from oddconv.kernels.gpu.checking import check, variants
from oddconv.torch import sparse
from tests.pytorch.nets import assert_same, gradients
from tests.support import SHARED

pytest.importorskip("triton")
full_size = pytest.mark.skipif(
    not torch.cuda.is_available() and not os.environ.get("ODDCONV_TEST_FULL_SIZE"),
    reason="slow in Triton's interpreter; set ODDCONV_TEST_FULL_SIZE=1",
)


class Second(nn.Module):
    def __init__(self, layers, grid=workloads.SECOND_GRID):
        super().__init__()
        self.layers, self.grid = layers, grid

    def forward(self, features, indices):
        return self.layers(sparse.SparseConvTensor(features, indices, self.grid, 1)).features


class Heads(CenterNet):
    def forward(self, image):
        return torch.cat(super().forward(image), 1)


def voxels_of_a_scan():
    kitti = SHARED / "clouds" / "kitti.bin"
    path = os.environ.get("ODDCONV_TEST_SCAN") or (kitti if kitti.exists() else None)
    indices = workloads.street(path and Path(path)).indices
    return torch.randn(len(indices), 4, generator=torch.Generator().manual_seed(0)), indices


@pytest.fixture(scope="module")
def scan():
    return voxels_of_a_scan()


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


def on_triton(net, inputs, device):
    """`gradients` on the device, with every operator on a Triton kernel."""
    results, net, inputs = [], copy.deepcopy(net).to(device), [x.to(device) for x in inputs]
    choices = oddconv.explain(lambda: results.extend(gradients(net, *inputs)))
    assert {(choice.key.device, choice.kernel.name) for choice in choices} == {("gpu", "triton")}
    assert any(choice.key.op.endswith("_grad") for choice in choices)
    return results


@pytest.mark.triton_check
def test_second_on_a_crop(scan, on_device):
    features, indices = scan
    # A tall patch, so that the last layer, which strides upwards only, still has sites to normalise over.
    centre = indices[indices[:, 1] == 20][0]
    nearest = ((indices - centre) * torch.tensor([0, 0.5, 1, 1])).square().sum(1).argsort(stable=True)[:70]
    net, inputs = Second(voxel_backbone(sparse)), (features[nearest], indices[nearest])
    expected = gradients(copy.deepcopy(net), *inputs)
    assert_same(on_triton(net, inputs, on_device()), expected)


def assert_same_throughout(net, inputs, layers, on_device):
    """Each of `layers`, a module with its inputs, must agree to within rounding, and so must the network's output.

    Among millions of values a few fall on the other side of a ReLU's or a pixel's edge, where gradients jump. So the
    whole network's gradients are compared by their length, which those few hardly move.
    """
    expected_of_layers = [gradients(layer, *layer_inputs) for layer, layer_inputs in layers]
    out, *grads = gradients(copy.deepcopy(net), *inputs)
    device = on_device()
    for (layer, layer_inputs), expected in zip(layers, expected_of_layers, strict=True):
        assert_same(on_triton(layer, layer_inputs, device), expected, 1e-4)
    actual_out, *actual_grads = on_triton(net, inputs, device)
    assert_same(actual_out, out, 1e-3)
    errors = [float((mine.cpu() - grad).norm() / grad.norm()) for mine, grad in zip(actual_grads, grads, strict=True)]
    assert max(errors) < 0.05, errors


def calls_of(net, inputs, kinds):
    """Each module of these kinds, with the arguments that it gets in a forward pass."""
    calls, net = [], copy.deepcopy(net)
    modules = [module for module in net.modules() if isinstance(module, kinds)]
    hooks = [module.register_forward_pre_hook(lambda *call: calls.append(call)) for module in modules]
    with torch.no_grad():
        net(*inputs)
    for hook in hooks:
        hook.remove()
    return calls


@pytest.fixture
def long_tiles(device, monkeypatch):
    """The interpreter takes about as long for a tile of any size, and an hour for a scan in those of a GPU."""
    if device.type == "cuda":
        return
    from oddconv.kernels.gpu.rulebook import kernels, keys, outputs, schedule
    from oddconv.kernels.gpu.sparse_conv.kernels import _weight_grad

    for module in (kernels, keys, outputs):
        monkeypatch.setattr(module, "BLOCK", 8192)
    monkeypatch.setattr(outputs, "_WORDS", 8192)
    monkeypatch.setattr(schedule, "TILE", 2048)
    configure = _weight_grad.configure
    monkeypatch.setattr(_weight_grad, "configure", lambda **constants: configure(**constants | {"DEPTH": 1024}))


@full_size
def test_second_on_the_whole_scan(scan, on_device, long_tiles, monkeypatch, tmp_path):
    """No kernel ever gets a verdict, so every call's own result is compared with the fallback's in float64."""
    monkeypatch.setenv("ODDCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(variants, "is_trusted", lambda name: False)
    monkeypatch.setattr(check, "small_calls", lambda problem, operands: [])
    compare = mock.Mock(wraps=check.compare)
    monkeypatch.setattr(check, "compare", compare)
    assert_same_throughout(Second(voxel_backbone(sparse)), scan, [], on_device)
    assert compare.call_count >= 2 * 12


@full_size
def test_centernet(on_device, device):
    side = 512 if device.type == "cuda" else 128
    image = torch.randn(1, 3, side, side)
    net = calibrated(oddconv.torch.accelerate(Heads(torchvision.ops)), image)
    layers = calls_of(net, [image], (torchvision.ops.DeformConv2d, nn.ConvTranspose2d))
    assert len(layers) == 16 + 8
    assert_same_throughout(net, [image], layers, on_device)
