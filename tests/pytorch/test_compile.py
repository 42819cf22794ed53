"""`torch.compile`, with no graph break and once for all sizes."""

import copy

import pytest
import torch

from tests.pytorch.nets import UNet, assert_same, cloud, dense_net, gradients


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("make", "inputs"),
    [(UNet, lambda n: cloud(20 * n, seed=n)), (dense_net, lambda n: [torch.randn(2, 4, n, n + 10)])],
    ids=["sparse", "dense"],
)
def test_training(make, inputs, backend):
    net = make()
    compiled = torch.compile(copy.deepcopy(net), fullgraph=True, dynamic=True, backend=backend)
    for size in (7, 9, 13):
        example = inputs(size)
        with torch.compiler.set_stance("default" if size == 7 else "fail_on_recompile"):
            assert_same(gradients(compiled, *example), gradients(net, *example))


def test_inference_with_static_shapes():
    for net, inputs in ((UNet().eval(), cloud()), (dense_net().eval(), [torch.randn(2, 4, 5, 6)])):
        with torch.no_grad():
            assert_same(torch.compile(net, fullgraph=True, backend="aot_eager")(*inputs), net(*inputs))
