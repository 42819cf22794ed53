"""mmcv's sparse layers, against dense layers that do what its CUDA source does."""

import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from oddconv.torch import sparse
from tests.pytorch.nets import GRID, assert_same, cloud, gradients, in_order, needs_onnx_export, repeated_cloud
from tests.pytorch.test_export import exported


@pytest.fixture
def ops(installed):
    pytest.importorskip("mmcv")
    return importlib.import_module("mmcv.ops")


class Asymmetric(nn.Module):
    """As Cylinder3D's blocks: one key for two branches from the same tensor, and for kernels of 9 and 27 taps."""

    def __init__(self, ops):
        super().__init__()
        torch.manual_seed(0)
        self.tensor = ops.SparseConvTensor
        kernels = (1, 3, 3), (3, 1, 3), (3, 1, 3), 3
        self.layers = nn.ModuleList(ops.SubMConv3d(4, 4, kernel, indice_key="shared") for kernel in kernels)

    def forward(self, features, indices):
        x, (a, b, c, d) = self.tensor(features, indices, GRID, 2), self.layers
        return b(a(x)).features + d(c(x)).features


class Densely(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, features, indices):
        def convolve(layer, rows):
            weight = layer.weight.flatten(0, 2)[:9].view(1, 3, 3, 4, 4).permute(4, 3, 0, 1, 2)
            image = sparse.SparseConvTensor(rows, indices, GRID, 2).dense()
            return functional.conv3d(image, weight, layer.bias, padding="same").movedim(1, -1)[tuple(indices.T)]

        a, b, c, d = self.layers
        return convolve(b, convolve(a, features)) + convolve(d, convolve(c, features))


@pytest.mark.parametrize("compiled", [False, True])
def test_layers_that_share_a_key_use_the_first_ones_pairs(ops, compiled):
    net, inputs = Asymmetric(ops).double(), cloud(600, dtype=torch.float64)
    run = torch.compile(net, fullgraph=True, backend="aot_eager") if compiled else net
    assert_same(gradients(run, *inputs), gradients(Densely(net.layers), *inputs), 1e-11)


@needs_onnx_export
def test_shared_keys_are_exported(ops, tmp_path):
    check, _ = exported(Asymmetric(ops), cloud(), tmp_path)
    check(*cloud(600))


def test_a_strided_layer_follows_the_first_with_its_key_and_keeps_its_own_grid(ops):
    x = ops.SparseConvTensor(*cloud(), GRID, 2)
    first = ops.SparseConv3d(4, 4, (1, 3, 3), 2, indice_key="down")
    second = ops.SparseConv3d(4, 4, (3, 3, 1), 1, indice_key="down")
    second.load_state_dict({"weight": first.weight.view_as(second.weight), "bias": first.bias})
    expected, out = first(x), second(x)
    assert_same((out.features, out.indices), (expected.features, expected.indices), 0)
    assert out.spatial_shape == [7, 10, 11]
    assert torch.equal(ops.SparseInverseConv3d(4, 4, (3, 1, 3), "down")(expected).indices, x.indices)


def test_pairs_that_mmcv_could_not_use_are_refused(ops):
    x = ops.SubMConv3d(4, 4, 3, indice_key="same")(ops.SparseConvTensor(*cloud(), GRID, 2))
    coarse = ops.SparseConv3d(4, 4, 3, 2, indice_key="down")(x)
    for layer, given, message in (
        (ops.SubMConv3d(4, 4, (1, 3, 3), indice_key="same"), x, "more taps"),
        (ops.SubMConv3d(4, 4, 3, indice_key="same"), coarse, "had 150 sites"),
        (ops.SubMConv3d(4, 4, 3, indice_key="down"), x, "no submanifold layer"),
        (ops.SubMConv3d(4, 4, 3, dilation=2), x, "off its centre"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(given)


def test_spconv_2s_layers_refuse_a_checkpoint_that_was_trained_on_shared_pairs(ops):
    with pytest.raises(ValueError, match="share indice_key 'shared'"):
        sparse.convert_state_dict(Asymmetric(sparse), Asymmetric(ops).state_dict(), "mmcv")


def test_a_maximum_starts_from_zero(ops):
    x = ops.SparseConvTensor(*cloud(), GRID, 2)
    assert_same(ops.SparseMaxPool3d(2, 2)(x).dense(), functional.max_pool3d(x.dense(), 2).relu(), 0)


def test_every_row_of_a_site_counts(ops):
    (features, indices), layer = repeated_cloud(), ops.SparseConv3d(4, 4, 3, 2)
    merged = sparse.functional.sparse_add(sparse.SparseConvTensor(features, indices, GRID, 2))
    actual, expected = (
        layer(ops.SparseConvTensor(*rows, GRID, 2)) for rows in ((features, indices), (merged.features, merged.indices))
    )
    assert_same(in_order(actual), in_order(expected))
