"""A write to a tensor's indices between layers is followed or refused, and never goes unnoticed.

With no GPU, the device's assertion raises at once. On one it would end the process's use of the card, so there the
tests read its condition instead.
"""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from oddconv.kernels.gpu import assertions
from oddconv.torch import minkowski as ME
from oddconv.torch import sparse
from oddconv.torch.foreign import sparse as foreign
from oddconv.torch.sparse.functional import sparse_add
from tests.pytorch.nets import assert_same, cloud

GRID = [3, 4, 5]
REFUSAL = "a write that PyTorch does not count"


@pytest.fixture
def checks(on_device, monkeypatch):
    """The assertions that the device has been given. Which kernels run makes no difference to them."""
    monkeypatch.setenv("ODDCONV_TRITON", "0")
    made, require = [], assertions.require

    def recording(condition, message):
        assert len(message) < 255
        made.append(condition)
        require(condition.cpu(), message)

    monkeypatch.setattr(assertions, "require", recording)
    on_device()
    return made


@pytest.fixture(params=[torch.enable_grad, torch.no_grad, torch.inference_mode], ids=lambda mode: mode.__name__)
def mode(request):
    with request.param():
        yield


def scan(device):
    """All in the first of two samples, so that moving a site to the second makes no duplicate."""
    return sparse.SparseConvTensor(*(x.to(device) for x in cloud(25, grid=GRID, batch=1)), GRID, 2)


def submanifold(device):
    return sparse.SubMConv3d(4, 4, 3, device=device)


def strided(device):
    return sparse.SparseConv3d(4, 4, 3, 2, 1, indice_key="down", device=device)


def as_tensor(out):
    return out if torch.is_tensor(out) else torch.cat([out.features, out.indices], 1)


def afresh(x):
    return sparse.SparseConvTensor(
        x.features, x.indices.clone(), x.spatial_shape, x.batch_size, indice_dict=x.indice_dict
    )


def mmcv_layer(device):
    """Its weight is [*kernel, in, out]."""
    layer = submanifold(device)
    layer.weight = nn.Parameter(layer.weight.movedim(0, -1).contiguous())
    return lambda x: foreign.mmcv_sparse_forward(layer, x)


def spconv_layer(device):
    layer = submanifold(device)
    return lambda x: foreign.spconv_forward(layer, x)


READERS = {
    "submanifold": submanifold,
    "strided": strided,
    "spreading": lambda device: sparse.SparseConvTranspose3d(4, 4, 3, 3, device=device),
    "inverse": lambda device: sparse.SparseInverseConv3d(4, 4, 3, "down", device=device),
    "sequence": lambda device: sparse.SparseSequential(sparse.SparseSequential(submanifold(device), nn.ReLU())),
    "pool": lambda device: sparse.SparseMaxPool3d(2),
    "global pool": lambda device: sparse.SparseGlobalAvgPool(),
    "dense": lambda device: sparse.ToDense(),
    "sum": lambda device: sparse_add,
    "spconv": spconv_layer,
    "spconv pool": lambda device: lambda x: foreign.pool_forward("max")(sparse.SparseMaxPool3d(2), x),
    "mmcv": mmcv_layer,
}


@pytest.mark.parametrize("name", READERS)
def test_every_reader_refuses_an_uncounted_write_until_the_indices_are_assigned(name, mode, checks, device):
    reader, x = READERS[name](device), strided(device)(scan(device))
    before = as_tensor(reader(x))
    x.indices.data[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        reader(x)
    x.indices = x.indices.clone()
    after = as_tensor(reader(x))
    assert not torch.equal(after, before)
    assert_same(after, as_tensor(reader(afresh(x))))


@pytest.mark.parametrize("how", ["in place", "assigned data"])
@pytest.mark.parametrize("name", READERS)
def test_every_reader_follows_a_write_that_the_host_can_see(name, how, mode, checks, device):
    reader, x = READERS[name](device), strided(device)(scan(device))
    before = as_tensor(reader(x))
    if how == "in place":
        x.indices[0, 0] = 1
    else:
        with torch.inference_mode(False):
            moved = x.indices.clone()
        moved[0, 0] = 1
        x.indices.data = moved
    after = as_tensor(reader(x))
    assert not torch.equal(after, before)
    assert_same(after, as_tensor(reader(afresh(x))))


WAYS_IN = {
    "data": lambda x: x.indices.data,
    "dlpack": lambda x: torch.from_dlpack(x.indices),
    "storage": lambda x: x.indices.new_empty(0).set_(x.indices.untyped_storage()).view(-1, 4),
    "other features": lambda x: x.replace_feature(x.features + 1).indices.data,
    "shallow copy": lambda x: copy.copy(x).indices.data,
    "record": lambda x: x.indice_dict["down"].out_indices.data,
    "next record": lambda x: strided(x.features.device)(x).indice_dict["down"].indices.data,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_alias_may_be_written_to_layers_later(way, mode, checks, device):
    layer, x = submanifold(device), strided(device)(scan(device))
    alias = WAYS_IN[way](x)
    x = layer(layer(x))
    alias[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer(x)


def test_the_clients_own_tensor_is_watched_though_no_result_is_read(mode, checks, device):
    layer, first = submanifold(device), scan(device)
    alias = first.indices.data if first.indices.is_cuda else first.indices.numpy()
    x = layer(first)
    alias[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer(x)
    assert_same(layer(first).features, layer(afresh(first)).features)


def test_a_tensor_that_is_rebuilt_round_the_same_keys(mode, checks, device):
    layer = sparse.SubMConv3d(4, 4, 3, indice_key="same", device=device)
    x = layer(scan(device))
    x.indices.data[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer(sparse.SparseConvTensor(x.features, x.indices, GRID, 2, indice_dict=x.indice_dict))


@pytest.mark.parametrize("where", ["module", "hook", "sequence's hook", "subclass"])
def test_a_write_in_the_middle_of_a_sequence(where, mode, checks, device):
    x = scan(device)

    def write(*arguments):
        x.indices.data[0, 0] = 1

    class Writing(nn.Module):
        def forward(self, features):
            write()
            return features

    class WritingSequence(sparse.SparseSequential):
        def forward(self, input):
            write()
            return super().forward(input)

    middle = {"module": Writing(), "hook": nn.ReLU(), "subclass": WritingSequence()}.get(
        where, sparse.SparseSequential()
    )
    if "hook" in where:
        middle.register_forward_hook(write)
    with pytest.raises(RuntimeError, match=REFUSAL):
        sparse.SparseSequential(submanifold(device), middle, submanifold(device))(x)


def test_a_sequences_result_is_checked_like_any_other(mode, checks, device):
    net = sparse.SparseSequential(submanifold(device), submanifold(device), sparse.SparseSequential())
    x = net(scan(device))
    x.indices.data[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        net(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_any_write(duplicate, checks, device):
    layer = submanifold(device)
    with torch.inference_mode():
        x = duplicate(layer(scan(device)))
        x.indices.data[0, 0] = 1
        assert_same(layer(x).features, layer(afresh(x)).features)


def test_only_indices_that_a_client_may_have_written_to_are_checked(mode, checks, device):
    def unit(layer):
        return sparse.SparseSequential(layer(device), nn.BatchNorm1d(4, device=device), nn.ReLU())

    net = sparse.SparseSequential(*map(unit, (submanifold, submanifold, strided, submanifold))).eval()
    x = net(scan(device))
    assert len(checks) == (2 if torch.is_grad_enabled() else 0)
    checks.clear()
    x = x + submanifold(device)(x.replace_feature(x.features.relu()))
    sparse.SparseInverseConv3d(4, 4, 3, "down", device=device)(x).dense()
    assert not checks


def test_another_librarys_tensor_is_always_checked(checks, device):
    class Theirs(SimpleNamespace):
        def __init__(self, features, indices, spatial_shape, batch_size, grid=None):
            vars(self).update(features=features, indices=indices, spatial_shape=spatial_shape, batch_size=batch_size)
            self.grid, self.indice_dict = grid, {}

    first = scan(device)
    x = foreign.spconv_forward(strided(device), Theirs(first.features, first.indices, GRID, 2))
    x.indices.data[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        spconv_layer(device)(x)


def test_indices_that_leave_through_compiled_code(checks, device):
    x = strided(device)(scan(device))
    torch.compile(lambda x: (x.features + 1, x.indices), backend="eager", fullgraph=True)(x)[1].data[0, 0] = 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        submanifold(device)(x)


def test_an_inner_sequence_that_is_compiled_is_still_called(checks, device):
    graphs, inner = [], sparse.SparseSequential(nn.ReLU())
    inner.compile(backend=lambda graph, inputs: (graphs.append(graph), graph)[1])
    with torch.no_grad():
        sparse.SparseSequential(submanifold(device), inner)(scan(device))
    assert graphs


def test_the_cpu_follows_every_write():
    layer = submanifold("cpu")
    x = layer(scan("cpu"))
    before = layer(x).features
    x.indices.numpy()[0, 0] = 1
    assert not torch.equal(layer(x).features, before)
    assert_same(layer(x).features, layer(afresh(x)).features)


def test_minkowski_sites_are_the_managers_own(checks, device):
    """As in the original, where a layer never reads a tensor's coordinates."""
    features, coordinates = (x.to(device) for x in cloud(25, grid=GRID))
    layer = ME.MinkowskiConvolution(4, 4, 3, 2, dimension=3).to(device)
    expected = layer(ME.SparseTensor(features, coordinates.clone()))
    x = ME.SparseTensor(features, coordinates)
    coordinates.data.zero_()
    x.C.data.zero_()
    assert_same([layer(x).F, layer(x).C], [expected.F, expected.C])


def test_a_field_is_splatted_where_its_points_now_are(checks, device):
    field = ME.TensorField(torch.tensor([[4.0]], device=device), torch.tensor([[0, 0.25]], device=device))
    field.C.data[0, 1] = 7.25
    out = field.splat()
    assert (out.C[:, 1].tolist(), out.F[:, 0].tolist()) == ([7, 8], [3, 1])
