"""The functions behind the layers give what the layers do."""

import pytest
import torch

from oddconv.torch import minkowski as ME
from tests.minkowski.nets import cloud


def check(function, x, before, expected):
    """With no output key, one to be set, and the layer's."""
    unset, manager = ME.CoordinateMapKey(4), x.coordinate_manager
    for key in (None, unset, expected.coordinate_key):
        assert torch.equal(function.apply(x.F, *before, x.coordinate_key, key, manager), expected.F)
    assert torch.equal(manager.get_coordinates(unset), expected.C)


def test_windows():
    x = ME.SparseTensor(*cloud())
    for kind, function in [
        (ME.MinkowskiConvolution, ME.MinkowskiConvolutionFunction),
        (ME.MinkowskiConvolutionTranspose, ME.MinkowskiConvolutionTransposeFunction),
    ]:
        layer = kind(4, 4, 3, 2, dimension=3)
        check(function, x, (layer.kernel, layer.kernel_generator, layer.convolution_mode), x := layer(x))
    for kind, function in [
        (ME.MinkowskiMaxPooling, ME.MinkowskiLocalPoolingFunction),
        (ME.MinkowskiPoolingTranspose, ME.MinkowskiLocalPoolingTransposeFunction),
    ]:
        layer = kind(3, 2, dimension=3)
        check(function, x, (layer.pooling_mode, layer.kernel_generator), x := layer(x))


def test_samples():
    features, coordinates = cloud()
    field, pool = (
        ME.TensorField(features, coordinates * torch.tensor([1, 0.5, 0.5, 0.5])),
        ME.MinkowskiGlobalMaxPooling(),
    )
    for x in (field, field.sparse()):
        check(ME.MinkowskiGlobalPoolingFunction, x, (pool.pooling_mode,), pooled := pool(x))
    keys = x.coordinate_key, pooled.coordinate_key, x.coordinate_manager
    assert torch.equal(ME.MinkowskiInstanceNormFunction.apply(x.F, *keys), ME.MinkowskiInstanceNorm(4)(x).F)
    spread = pooled.F[x.C[:, 0]]
    for layer, out in [
        (ME.MinkowskiBroadcastAddition(), x.F + spread),
        (ME.MinkowskiBroadcastMultiplication(), x.F * spread),
    ]:
        assert torch.equal(ME.MinkowskiBroadcastFunction.apply(x.F, pooled.F, layer.operation_type, *keys), out)


def test_pruning_and_union():
    x = ME.SparseTensor(*cloud())
    key, manager, mask = x.coordinate_key, x.coordinate_manager, x.F[:, 0] > 0
    check(ME.MinkowskiPruningFunction, x, (mask,), kept := ME.MinkowskiPruning()(x, mask))
    assert torch.equal(
        ME.MinkowskiUnionFunction.apply([key, kept.coordinate_key], None, manager, x.F, kept.F), (x + kept).F
    )
    with pytest.raises(ValueError, match="other sites"):
        ME.MinkowskiPruningFunction.apply(x.F, mask, key, key, manager)
