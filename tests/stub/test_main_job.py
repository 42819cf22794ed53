"""SECOND's backbone on a whole scan and CenterNet, forward and backward, as far as the driver."""

import pytest
import torch
import torchvision

import oddconv
import oddconv.torch
from benchmarks.networks import voxel_backbone
from oddconv.torch import sparse
from tests.gpu.test_main_job import Heads, Second, voxels_of_a_scan
from tests.pytorch.nets import gradients


def second():
    return Second(voxel_backbone(sparse)), voxels_of_a_scan()


def centernet():
    return oddconv.torch.accelerate(Heads(torchvision.ops)), [torch.randn(1, 3, 512, 512)]


@pytest.mark.parametrize(
    ("job", "layers"),
    [(second, {"conv3d_coo": 12}), (centernet, {"deformable_conv": 16, "depthwise_conv2d_transpose": 8})],
)
def test_both_passes_launch_triton_kernels_alone(nvidia, job, layers):
    net, inputs = job()
    choices = oddconv.explain(gradients, net, *inputs)
    assert {(choice.key.device, choice.kernel.name) for choice in choices} == {("gpu", "triton")}
    operators = [choice.key.op for choice in choices]
    for name, count in layers.items():
        assert (operators.count(name), operators.count(f"{name}_grad")) == (count, count)

    looked_up, launched = nvidia.through_triton, len(nvidia.launches)
    gradients(net, *inputs)
    assert len(nvidia.launches) - launched >= 2 * sum(layers.values())
    assert nvidia.through_triton == looked_up
