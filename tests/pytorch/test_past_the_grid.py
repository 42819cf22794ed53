"""A site past the far end of the grid is kept wherever spconv keeps it, and refused wherever spconv raises."""

import pytest
import torch

from oddconv.torch import sparse
from tests.pytorch.nets import assert_same, cloud, in_order
from tests.pytorch.test_repeated_sites import real  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:some indices lie past")
FEATURES = torch.ones(2, 1)
INSIDE, OUTSIDE = (torch.tensor([[0, 0, 0], [0, 1, end]], dtype=torch.int32) for end in (3, 4))


class Dense(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = sparse.SparseSequential(*layers, sparse.ToDense())

    def forward(self, features, indices):
        return self.layers(sparse.SparseConvTensor(features, indices, [4, 4], 1))


@pytest.mark.parametrize("layers", [(), (sparse.SubMConv2d(1, 1, 3),)], ids=["alone", "after a layer"])
def test_dense_names_the_row(layers):
    with pytest.raises(ValueError, match=r"row 1 is \(0, 1, 4\), outside the grid"):
        Dense(*layers)(FEATURES, OUTSIDE)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "record",
    [
        lambda net: torch.compile(net, fullgraph=True, backend="aot_eager"),
        lambda net: torch.export.export(net, (FEATURES, INSIDE)).module(),
        lambda net: torch.jit.trace(net, (FEATURES, INSIDE)),
    ],
    ids=["compile", "export", "trace"],
)
def test_dense_in_a_graph(record):
    graph = record(Dense())
    assert graph(FEATURES, INSIDE).sum() == 2
    with pytest.raises(RuntimeError, match=r"past the end|out of bounds"):
        graph(FEATURES, OUTSIDE)


@pytest.mark.parametrize(
    ("name", "window"),
    [
        ("SparseConv3d", (3, 2, 1)),
        ("SparseConv3d", (2, 2)),
        ("SparseConv3d", (3, 1, 2)),
        ("SparseConvTranspose3d", (3, 2, 2)),
        ("SparseConvTranspose3d", (3, 3)),
        ("SparseMaxPool3d", (3, 2, 1)),
    ],
)
def test_strided_layers_keep_what_spconv_keeps(name, window, real):  # noqa: F811
    features, indices = cloud(300, grid=[8, 9, 10])
    arguments = window if "Pool" in name else (4, 3, *window)
    ours, theirs = (getattr(spconv, name)(*arguments) for spconv in (sparse, real))
    ours.load_state_dict(theirs.state_dict())
    x = features.abs(), indices, [5, 6, 7], 2
    assert_same(in_order(ours(sparse.SparseConvTensor(*x))), in_order(theirs(real.SparseConvTensor(*x))))


@pytest.mark.parametrize("layer", [sparse.SparseConv2d(1, 1, 2, 2), sparse.SparseConvTranspose2d(1, 1, 5, 5)])
def test_a_strided_layer_that_loses_every_site_to_the_grid(layer):
    with pytest.raises(ValueError, match="outside the grid"):
        layer(sparse.SparseConvTensor(FEATURES[1:], OUTSIDE[1:], [4, 4], 1))
