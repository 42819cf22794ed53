"""PyTorch's FLOP counter on our ops, against what it counts for the plain convolutions that they equal."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import oddconv.torch
from oddconv.torch import sparse
from tests.pytorch.nets import GRID, cloud
from tests.pytorch.op_cases import REGISTERED, calls_of


def counted(function, *operands):
    """Operations of the forward pass, and of the backward pass."""
    with FlopCounterMode(display=False) as counter:
        out = function(*operands)
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("name", sorted(REGISTERED))
def test_every_op_counts_two_for_each_multiply_add(name):
    for call in calls_of(name):
        with FlopCounterMode(display=False) as counter:
            call.op(*call.arguments)
        assert counter.get_total_flops() == 2 * call.multiply_adds


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_deformable_counts_as_plain(trained):
    x, weight = torch.randn(2, 4, 5, 6, requires_grad=trained[0]), torch.randn(6, 4, 3, 3, requires_grad=trained[1])
    ours = counted(oddconv.torch.deform_conv2d, x, torch.zeros(2, 18, 3, 4), weight)
    assert ours == counted(functional.conv2d, x, weight)


def test_transposed_counts_as_plain():
    x, weight = torch.randn(2, 4, 5, 6, requires_grad=True), torch.randn(4, 2, 3, 3, requires_grad=True)
    forward, _ = counted(lambda: functional.conv_transpose2d(x, weight, stride=2, groups=4))
    assert counted(lambda: oddconv.torch.depthwise_conv_transpose2d(x, weight, stride=2)) == (forward, 2 * forward)


def test_aggregation_counts_four_corners():
    x, offset, mask = (torch.ones(1, channels, 5, 5, requires_grad=True) for channels in (4, 18, 9))
    forward = 2 * x.numel() * 9 * 4
    assert counted(lambda: oddconv.torch.deform_aggregate2d(x, offset, mask, 3, padding=1)) == (forward, 2 * forward)


def test_sparse_counts_the_pairs_that_exist():
    features, indices = cloud()
    x = sparse.SparseConvTensor(features.requires_grad_(), indices, GRID, 2)
    net = sparse.SparseSequential(sparse.SparseConv3d(4, 6, 3, 2, 1, groups=2), sparse.SparseMaxPool3d(2))
    occupied = x.replace_feature(torch.ones(len(indices), 1)).dense()
    forward = 2 * 2 * 6 * functional.conv3d(occupied, torch.ones(1, 1, 3, 3, 3), stride=2, padding=1).sum()
    assert counted(lambda: net(x).features) == (forward, 2 * forward)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        net(x)
    assert counter.get_total_flops() == forward


def test_the_formulas_wait_for_the_counter():
    code = (
        "import sys, torch, oddconv.torch; assert 'triton' not in sys.modules\n"
        "from torch.utils.flop_counter import flop_registry; assert torch.ops.oddconv.sparse_conv in flop_registry"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
