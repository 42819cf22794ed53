"""`torch.compile`, with no graph break and once for all sizes."""

import copy

import pytest
import torch

from oddconv.torch import DeformConv2d, DepthwiseConvTranspose2d, deform_aggregate2d, sparse
from tests.pytorch.nets import GRID, UNet, assert_same, cloud, dense_net, gradients
from tests.support import variant


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < (2, 10)):
        yield


class OursAlone(torch.nn.Module):
    """Inductor trains PyTorch's own `Conv2d` at one image size only, so this has none."""

    def __init__(self):
        super().__init__()
        self.deform, self.up = DeformConv2d(4, 4, 3, padding=1), DepthwiseConvTranspose2d(4, 4, 4, 2, 1)

    def forward(self, x):
        offset = x.repeat(1, 5, 1, 1)[:, :18]
        return self.up(deform_aggregate2d(self.deform(x, offset).relu(), offset, offset[:, :9], 3, padding=1))


def scan(n):
    return cloud(20 * n, seed=n)


def image(n):
    return [torch.randn(2, 4, n, n + 10)]


@pytest.mark.parametrize(
    ("make", "inputs", "backend"),
    [
        (UNet, scan, "aot_eager"),
        (dense_net, image, "aot_eager"),
        variant(UNet, scan, "inductor"),
        variant(OursAlone, image, "inductor"),
    ],
)
def test_training(make, inputs, backend):
    net = make()
    compiled = torch.compile(copy.deepcopy(net), fullgraph=True, dynamic=True, backend=backend)
    for size in (7, 9, 13):
        example = inputs(size)
        with torch._dynamo.config.patch(error_on_recompile=size != 7):
            assert_same(gradients(compiled, *example), gradients(net, *example))


def test_a_sparse_network_with_default_settings():
    net = UNet()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=False):
        compiled = torch.compile(copy.deepcopy(net), backend="aot_eager")
        assert_same(gradients(compiled, *cloud()), gradients(net, *cloud()))


def test_inference_with_static_shapes():
    for net, inputs in ((UNet().eval(), cloud()), (dense_net().eval(), [torch.randn(2, 4, 5, 6)])):
        with torch.no_grad():
            assert_same(torch.compile(net, fullgraph=True, backend="aot_eager")(*inputs), net(*inputs))


@pytest.mark.parametrize("rows", [slice(None), slice(100)])
def test_indices_assigned_between_layers(rows):
    features, indices = cloud()
    first, second = sparse.SubMConv3d(4, 4, 3), sparse.SubMConv3d(4, 4, 3)

    def network(features, indices):
        x = first(sparse.SparseConvTensor(features, indices, GRID, 2))
        x.indices = x.indices.flip(0)[rows]
        x.features = x.features[rows]
        return second(x).features, second(x.replace_feature(-x.features)).features

    compiled = torch.compile(network, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(features, indices), network(features, indices))
