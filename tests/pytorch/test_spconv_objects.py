"""The attributes, records and rarer options of spconv's objects. Those that the real one runs on a CPU are compared."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from oddconv.torch import sparse
from oddconv.torch.sparse.options import Activation
from tests.pytorch.nets import GRID, assert_same, cloud, in_order

LAYERS = {
    "submanifold": lambda spconv: spconv.SubMConv3d(4, 5, (3, 1, 5), dilation=(2, 1, 1), bias=False, indice_key="key"),
    "strided": lambda spconv: spconv.SparseConv3d(4, 5, (3, 2, 3), 2, 1, bias=False, indice_key="key"),
    "transposed": lambda spconv: spconv.SparseConvTranspose3d(4, 5, 3, 2, bias=False, indice_key="key"),
    "pool": lambda spconv: spconv.SparseMaxPool3d(3, 2, indice_key="key"),
}


@pytest.fixture
def real():
    """On one thread, since spconv's CPU build races on more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield pytest.importorskip("spconv.pytorch")
    torch.set_num_threads(threads)


def tensor(spconv=sparse, **options):
    return spconv.SparseConvTensor(*cloud(**options), GRID, 2)


@pytest.mark.parametrize("shape", [(150, 4), (150, 2, 3)])
def test_assigning_private_features_replaces_them(shape):
    x, new = tensor(), torch.ones(shape)
    x._features = new
    assert x.features is x._features is new


def test_the_tensors_signature_can_be_read():
    assert list(inspect.signature(sparse.SparseConvTensor).parameters)[:2] == ["features", "indices"]


def test_a_layer_reads_assigned_features():
    layer, x = sparse.SubMConv3d(4, 4, 3), tensor()
    y = layer(x)
    y._features = x.features
    assert_same(layer(y).features, layer(x).features, 0)
    y._features = x.features.view(-1, 2, 2)
    with pytest.raises(ValueError, match="features"):
        layer(y)


@pytest.mark.parametrize(
    "name", ["benchmark", "benchmark_record", "thrust_allocator", "_timer", "force_algo", "int8_scale"]
)
def test_bookkeeping_can_be_copied_between_tensors(name):
    source, target = tensor(), tensor()
    setattr(target, name, getattr(source, name))
    assert getattr(target, name) is getattr(source, name)


@pytest.mark.parametrize("name", ["grid", "voxel_num", "benchmark_record", "thrust_allocator", "force_algo"])
def test_bookkeeping_travels_forward_only(name):
    x, mark = tensor(), {"mark": 1}
    setattr(x, name, mark)
    y = sparse.SparseConv3d(4, 4, 3)(x.shadow_copy()).select_by_index(torch.arange(3))
    assert getattr(y, name) is mark
    assert getattr(pickle.loads(pickle.dumps(y)), name) == mark
    setattr(y, name, None)
    assert getattr(x, name) is mark


@pytest.mark.parametrize(("name", "value"), [("benchmark", True), ("int8_scale", torch.ones(4))])
def test_what_would_be_ignored_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        setattr(tensor(), name, value)


def site_pairs(record):
    """For each tap, its input rows in order, and the sites of their outputs."""
    rows, outputs = record.indice_pairs.long()
    return rows, torch.where(outputs[..., None] >= 0, record.out_indices[outputs], -1)


@pytest.mark.parametrize("kind", LAYERS)
def test_records_hold_spconvs_values(kind, real):
    ours, theirs = (LAYERS[kind](spconv)(tensor(spconv)).indice_dict["key"] for spconv in (sparse, real))
    for name in ("spatial_shape", "out_spatial_shape", "is_subm", "ksize", "stride", "dilation", "padding"):
        assert getattr(ours, name) == getattr(theirs, name)
    torch.testing.assert_close(ours.indice_pair_num, theirs.indice_pair_num)
    torch.testing.assert_close(site_pairs(ours), site_pairs(theirs))
    assert ours.indice_pairs.dtype == theirs.indice_pairs.dtype


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed"])
def test_the_tables_of_a_record_give_the_layer(kind):
    layer, x = LAYERS[kind](sparse), tensor()
    y = layer(x)
    record = copy.deepcopy(y.indice_dict["key"])
    products = torch.einsum("nc,mkc->knm", functional.pad(x.features, (0, 0, 0, 1)), layer.weight.flatten(1, 3))
    taps = torch.arange(len(products))[:, None]
    assert_same(products[taps, record.pair_fwd].sum(0), y.features)
    sums = torch.zeros(len(y.features) + 1, 5).index_put((record.pair_bwd,), products[:, :-1], accumulate=True)
    assert_same(sums[:-1], y.features)


@pytest.mark.parametrize("field", ["pair_fwd", "indice_pair_num"])
def test_count_the_pairs_of_a_layer(field):
    x = tensor(channels=1).replace_feature(torch.ones(150, 1))
    record = sparse.SparseConv3d(1, 3, 3, 2, 1, indice_key="down")(x).indice_dict["down"]
    found = (record.pair_fwd >= 0).sum() if field == "pair_fwd" else record.indice_pair_num.sum()
    assert found == functional.conv3d(x.dense(), torch.ones(1, 1, 3, 3, 3), stride=2, padding=1).sum()


def test_a_record_cannot_change_a_layer():
    layer = LAYERS["submanifold"](sparse)
    y = layer(tensor())
    y = y.replace_feature(y.features[:, :4])
    before, record = layer(y).features, y.indice_dict["key"]
    record.pair_fwd.fill_(-1)
    assert_same(layer(y).features, before, 0)
    with pytest.raises(AttributeError):
        record.indice_pairs = None


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed"])
def test_a_layer_built_from_pairs(kind):
    layer, x = LAYERS[kind](sparse), tensor()
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding
    sites, pairs, counts = sparse.ops.get_indice_pairs(x.indices, 2, GRID, None, *window, layer.subm, layer.transposed)
    convolve = sparse.functional.indice_subm_conv if layer.subm else sparse.functional.indice_conv
    outputs = convolve(x.features, layer.weight, pairs, counts, len(sites), layer.algo, x._timer), layer(x).features
    assert torch.equal(sites, layer(x).indices)
    assert_same(*([out, *torch.autograd.grad(out.square().sum(), layer.weight)] for out in outputs))


def test_functions_on_spconvs_own_pairs(real):
    x = tensor(real)
    x = x.replace_feature(x.features.abs())
    record = LAYERS["strided"](real)(x).indice_dict["key"]
    pairs = record.indice_pairs, record.indice_pair_num // 2  # pruned
    rows, weight = len(record.out_indices), torch.randn(4, 3, 2, 3, 4)

    def results(spconv):
        down = spconv.functional.indice_conv(x.features, weight, *pairs, rows, spconv.ConvAlgo.Native)
        up = spconv.functional.indice_inverse_conv(down, weight, *pairs, 150, spconv.ConvAlgo.Native)
        return [down, up, spconv.functional.indice_maxpool(x.features, *pairs, rows)]

    assert_same(results(sparse), results(real))


def test_bad_pairs_are_refused():
    features, weight, counts = torch.ones(2, 1), torch.ones(1, 1, 1), torch.tensor([2])
    for pairs, message in (([[[0, 2]], [[0, 1]]], "past"), ([[0, 1]], "shape")):
        with pytest.raises(ValueError, match=message):
            sparse.ops.indice_conv(features, weight, torch.tensor(pairs), counts, 2)


def test_an_inverse_layer_follows_a_clients_own_record(real):
    theirs = LAYERS["strided"](real)(tensor(real))
    ours = sparse.SparseConvTensor(theirs.features, theirs.indices, theirs.spatial_shape, 2)
    ours.indice_dict["key"] = sparse.core.IndiceData(**vars(theirs.indice_dict["key"]))
    up, twin = (spconv.SparseInverseConv3d(5, 3, (3, 2, 3), "key", bias=False) for spconv in (sparse, real))
    up.load_state_dict(twin.state_dict())
    assert_same(up(ours).dense(), twin(theirs).dense())


@pytest.mark.parametrize(
    ("act_type", "expected"),
    [
        (Activation.None_, nn.Identity()),
        (Activation.ReLU, nn.ReLU()),
        (Activation.Sigmoid, nn.Sigmoid()),
        (Activation.LeakyReLU, nn.LeakyReLU(0.3)),
    ],
)
@pytest.mark.parametrize("kernel", [1, 3])
@torch.no_grad()
def test_act_type_follows_add_input(act_type, expected, kernel):
    layer = sparse.conv.SparseConvolution(3, 4, 4, kernel, subm=True, act_type=act_type, act_alpha=0.3)
    plain, x = sparse.SubMConv3d(4, 4, kernel), tensor()
    plain.load_state_dict(layer.state_dict())
    assert_same(sparse.SparseSequential(layer)(x).features, expected(plain(x).features))
    assert_same(layer(x, add_input=x).features, expected(plain(x).features + x.features))


def test_add_input_as_in_spconv(real):
    ours, theirs = (spconv.SubMConv3d(4, 4, 3) for spconv in (sparse, real))
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(tensor(), tensor()).features, theirs(tensor(real), tensor(real)).features)


@pytest.mark.parametrize(("name", "arguments"), [("SparseConv3d", (4, 4, 3, 2)), ("SparseMaxPool3d", (2,))])
def test_record_voxel_count_keeps_the_largest(name, arguments, real):
    ours, theirs = (getattr(spconv, name)(*arguments, record_voxel_count=True) for spconv in (sparse, real))
    counts = [len(ours(tensor(count=count)).indices) for count in (20, 150, 40)]
    theirs(tensor(real))
    assert ours.get_max_num_voxels().tolist() == theirs.get_max_num_voxels().tolist() == [max(counts)]
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    plain = getattr(sparse, name)(*arguments)
    assert plain.get_max_num_voxels() is None
    ours.load_state_dict(plain.state_dict())


def test_empty_mean_pads_with_each_voxels_mean():
    generator = sparse.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 4, 5, 6], 4, 9, 3)
    points = torch.tensor([[0, 0, 0, 1], [2, 2, 2, 8], [0.5, 0.5, 0, 4]])
    voxels, _, counts = generator(points, empty_mean=True)
    assert voxels[..., 3].tolist() == [[1, 4, 2.5], [8, 8, 8]]
    assert (counts.tolist(), generator.grid_stride) == ([2, 1], [20, 4, 1])


@pytest.mark.parametrize("invalid", [0, -7])
def test_features_are_gathered_back_to_points(invalid, real):
    points = torch.rand(60, 3, generator=torch.Generator().manual_seed(0)) * 5

    def gathered(spconv):
        from_points = spconv.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 12, 2)
        voxels, _, _, ids = from_points.generate_voxel_with_id(points)
        return spconv.utils.gather_features_by_pc_voxel_id(voxels, ids, invalid)

    pytest.importorskip("spconv.pytorch.utils")
    assert torch.equal(gathered(sparse), gathered(real))


def test_sparse_relu_takes_both_kinds_of_tensor():
    x = tensor()
    assert torch.equal(sparse.SparseReLU()(x).features, x.features.relu())
    assert torch.equal(sparse.SparseReLU()(x.features), x.features.relu())


def test_remove_duplicate_keeps_first_rows():
    x = tensor()
    doubled = sparse.SparseConvTensor(torch.cat([x.features, -x.features]), x.indices.repeat(2, 1), GRID, 2)
    kept = sparse.spatial.RemoveDuplicate()(doubled)
    assert_same([kept.features, kept.indices], in_order(x), 0)


def test_small_helpers(capsys):
    x = tensor()
    assert torch.equal(sparse.core.scatter_nd(x.indices, x.features, [2, *GRID, 4]), x.dense(channels_first=False))
    assert sparse.core.expand_nd(3, 2) == [2, 2, 2]
    assert sparse.ConcatTable().add(sparse.Identity()).input_spatial_size(GRID) == GRID
    assert sparse.modules.PrintCurrentTime()(sparse.modules.PrintTensorMeta()(x), "after") is x
    assert capsys.readouterr().out.startswith(f"{x.features.min()!r} {x.features.max()!r}")


@torch.no_grad()
def test_fusion_skips_no_override(monkeypatch):
    class Doubling(sparse.SubMConv3d):
        def _conv_forward(self, training, input, weight, *args, **kwargs):
            return super()._conv_forward(training, input, 2 * weight, *args, **kwargs)

    plain, doubling, x = sparse.SubMConv3d(4, 4, 3, bias=False), Doubling(4, 4, 3, bias=False), tensor()
    doubling.load_state_dict(plain.state_dict())
    assert_same(sparse.SparseSequential(doubling)(x).features, 2 * plain(x).features)
    monkeypatch.setattr(sparse.conv.SparseConvolution, "forward", lambda self, input: input)
    assert sparse.SparseSequential(plain)(x) is x
