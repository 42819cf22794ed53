"""Fused inference runs whatever a client has patched in."""

import functools

import pytest
import torch
from torch import nn

from oddconv.torch import sparse
from oddconv.torch.engine import stock
from oddconv.torch.sparse.norm import OnFeatures
from tests.pytorch.nets import GRID, assert_same, cloud

BATCH_NORM = nn.BatchNorm1d.__base__


def network(norm=nn.BatchNorm1d, relu=nn.ReLU):
    return sparse.SparseSequential(sparse.SparseSequential(sparse.SubMConv3d(4, 4, 3), norm(4), relu())).eval()


def shifted(original):
    @functools.wraps(original)
    def patched(*args, **kwargs):
        out = original(*args, **kwargs)
        return out + torch.ones(4)

    return patched


@pytest.mark.parametrize("warm", [False, True], ids=["before the first call", "after it"])
@pytest.mark.parametrize(
    ("owner", "name", "layers"),
    [
        (nn.BatchNorm1d, "forward", ()),
        (nn.BatchNorm1d, "__call__", ()),
        (BATCH_NORM, "forward", ()),
        (nn.ReLU, "forward", ()),
        (nn.Module, "__call__", ()),
        (nn.SyncBatchNorm, "forward", (nn.SyncBatchNorm,)),
        (nn.BatchNorm1d, "forward", (sparse.SparseBatchNorm,)),
        (BATCH_NORM, "forward", (sparse.SparseSyncBatchNorm,)),
        (nn.ReLU, "forward", (nn.BatchNorm1d, sparse.SparseReLU)),
        (OnFeatures, "forward", (sparse.SparseBatchNorm,)),
        (OnFeatures, "_of_features", (sparse.SparseSyncBatchNorm,)),
        (sparse.SubMConv3d, "forward", ()),
        (sparse.conv.SparseConvolution, "forward", ()),
        (sparse.conv.SparseConvolution, "_conv_forward", ()),
        (sparse.SparseSequential, "forward", ()),
    ],
)
def test_a_patched_class_is_called(owner, name, layers, warm, monkeypatch):
    net = network(*layers)
    x = sparse.SparseConvTensor(*cloud(), GRID, 2)
    unpatched = net(x).features
    monkeypatch.setattr(stock, "_shipped", {})
    if warm:
        with torch.no_grad():
            net(x)
    monkeypatch.setattr(owner, name, shifted(getattr(owner, name)))
    expected = net(x).features
    assert not torch.allclose(expected, unpatched)
    with torch.no_grad():
        assert_same(net(x).features, expected)


def test_a_method_of_another_of_pytorchs_classes_is_a_patch_until_it_is_undone(monkeypatch):
    monkeypatch.setattr(stock, "_shipped", {})
    with monkeypatch.context() as patch:
        patch.setattr(nn.ReLU, "forward", nn.Tanh.forward)
        assert not stock.is_stock(nn.ReLU(), nn.ReLU)
    assert stock.is_stock(nn.ReLU(), nn.ReLU)


def test_a_layers_own_conv_forward_is_called():
    net = network()
    x = sparse.SparseConvTensor(*cloud(), GRID, 2)
    net[0][0]._conv_forward = shifted(net[0][0]._conv_forward)
    with torch.no_grad():
        fused = net(x).features
    assert_same(fused, net(x).features)


@pytest.mark.parametrize("layers", [(), (nn.SyncBatchNorm,), (sparse.SparseSyncBatchNorm, sparse.SparseReLU)])
def test_unpatched_layers_are_fused(layers):
    net = network(*layers)
    with torch.no_grad(), torch.profiler.profile() as profile:
        net(sparse.SparseConvTensor(*cloud(), GRID, 2))
    names = {event.name for event in profile.events()}
    assert "oddconv::sparse_conv_inference" in names
    assert not names & {"aten::batch_norm", "aten::relu"}
