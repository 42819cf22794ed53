"""spconv's own answers. Its CPU kernels are right on one thread only."""

import numpy as np
import pytest
import torch

from oddconv.torch import sparse
from tests.pytorch.nets import UNet, assert_same, cloud, in_order

spconv = pytest.importorskip("spconv.pytorch")


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SubMConv", (3,)),
        ("SubMConv", (3, 2, 0, 2)),
        ("SubMConv", (1,)),
        ("SparseConv", (1,)),
        ("SparseConv", (3, 2, 1)),
        ("SparseConv", (2, 2)),
        ("SparseConv", (3, 1, 2, 2)),
        ("SparseConvTranspose", (3, 2, 1)),
    ],
)
def test_convolutions(name, arguments, rank):
    grid = [7, 8, 6, 5][:rank]
    inputs = cloud(90, 5, grid)
    theirs, ours = (getattr(library, f"{name}{rank}d")(5, 18, *arguments) for library in (spconv, sparse))
    ours.load_state_dict(theirs.state_dict())
    expected = theirs(spconv.SparseConvTensor(*inputs, grid, 2))
    actual = ours(sparse.SparseConvTensor(*inputs, grid, 2))
    assert actual.spatial_shape == list(expected.spatial_shape)
    assert_same(in_order(actual), in_order(expected))
    assert_same(actual.dense(), expected.dense())


def test_a_network_in_training_and_in_inference():
    theirs, ours, inputs = UNet(spconv), UNet(), cloud()
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(*inputs), theirs(*inputs))
    with torch.no_grad():
        assert_same(ours.eval()(*inputs), theirs.eval()(*inputs))


def test_max_pooling_of_positive_features():
    features, indices = cloud()
    actual, expected = (
        library.SparseMaxPool3d(3, 2, 1)(library.SparseConvTensor(features.abs(), indices, [9, 12, 11], 2))
        for library in (sparse, spconv)
    )
    assert_same(in_order(actual), in_order(expected), 0)


def test_adding_across_sites():
    actual, expected = (
        library.functional.sparse_add(*(library.SparseConvTensor(*cloud(seed=n), [9, 12, 11], 2) for n in (1, 2)))
        for library in (sparse, spconv)
    )
    assert_same(in_order(actual), in_order(expected))


@pytest.mark.parametrize("most", [30, 1000])
def test_voxels(most):
    from spconv.pytorch.utils import PointToVoxel

    points = torch.tensor(np.random.default_rng(0).uniform(-1, 5, (2000, 4)), dtype=torch.float32)
    settings = [0.3, 0.7, 2], [0, 0, 0, 4.2, 4.2, 4], 4, most, 3
    actual, expected = (
        kind(*settings).generate_voxel_with_id(points) for kind in (sparse.utils.PointToVoxel, PointToVoxel)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
