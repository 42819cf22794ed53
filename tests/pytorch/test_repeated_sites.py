"""Every row of a site that repeats counts, as in spconv, whose CPU kernels are right on one thread only."""

import copy

import pytest
import torch
from torch import nn

import oddconv.torch
from oddconv.torch import sparse
from tests.pytorch.nets import GRID, Repeating, assert_same, cloud, gradients, in_order, repeated_cloud

LAYERS = {
    "submanifold": lambda spconv: spconv.SubMConv3d(4, 5, 3, indice_key="key"),
    "dilated": lambda spconv: spconv.SubMConv3d(4, 5, (3, 1, 5), dilation=2, indice_key="key"),
    "strided": lambda spconv: spconv.SparseConv3d(4, 5, 3, 2, 1, indice_key="key"),
    "one tap": lambda spconv: spconv.SparseConv3d(4, 5, 1, 2, indice_key="key"),
    "transposed": lambda spconv: spconv.SparseConvTranspose3d(4, 5, 3, 2, 1, indice_key="key"),
    "spreading": lambda spconv: spconv.SparseConvTranspose3d(4, 5, 3, 3, indice_key="key"),
    "pooling": lambda spconv: spconv.SparseMaxPool3d(3, 2, 1, indice_key="key"),
}


@pytest.fixture
def real():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield pytest.importorskip("spconv.pytorch")
    torch.set_num_threads(before)


def scan(spconv):
    features, indices = repeated_cloud()
    return spconv.SparseConvTensor(features.abs(), indices, GRID, 2)


def twins(kind, real):
    ours, theirs = LAYERS[kind](sparse), LAYERS[kind](real)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("kind", LAYERS)
def test_layers(kind, real):
    ours, theirs = twins(kind, real)
    expected = in_order(theirs(scan(real)))
    assert_same(in_order(ours(scan(sparse))), expected)
    assert_same(in_order(oddconv.torch.accelerate(theirs)(scan(real))), expected)
    with torch.no_grad():
        assert_same(in_order(ours(scan(sparse))), expected)


def test_an_inverse_layer(real):
    ours, theirs = (
        spconv.SparseSequential(LAYERS["strided"](spconv), spconv.SparseInverseConv3d(5, 3, 3, "key"))
        for spconv in (sparse, real)
    )
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(scan(sparse)).features, theirs(scan(real)).features)


@pytest.mark.parametrize("kind", LAYERS)
def test_records_hold_every_pair(kind, real):
    ours, theirs = (LAYERS[kind](spconv)(scan(spconv)).indice_dict["key"] for spconv in (sparse, real))
    assert torch.equal(ours.indice_pair_num, theirs.indice_pair_num)
    assert torch.equal(ours.indice_pairs[0], theirs.indice_pairs[0])
    if ours.is_subm:
        assert torch.equal(ours.indice_pairs, theirs.indice_pairs)
    else:
        assert torch.equal((ours.pair_bwd >= 0).sum(1), theirs.indice_pair_num.long())
    present = ours.indice_pairs[1] >= 0
    assert torch.equal(*(record.out_indices[record.indice_pairs[1][present]] for record in (ours, theirs)))


@pytest.mark.parametrize("kind", LAYERS)
def test_functions_on_pairs_give_the_layer_and_its_gradients(kind):
    layer, x = LAYERS[kind](sparse), scan(sparse)
    leaves = [x.features.requires_grad_(), *list(layer.parameters())[:1]]
    y = layer(x)
    record = y.indice_dict["key"]
    pairs = record.indice_pairs, record.indice_pair_num, len(y.indices)
    if kind == "pooling":
        out = sparse.ops.indice_maxpool(x.features, *pairs)
    else:
        out = sparse.ops.indice_conv(x.features, layer.weight, *pairs, subm=layer.subm, bias=layer.bias)
    assert_same(*([z, *torch.autograd.grad(z.square().sum(), leaves)] for z in (out, y.features)))


def test_a_layer_uses_the_pairs_that_a_client_left_under_its_key(real):
    ours, theirs = twins("submanifold", real)
    made = theirs(scan(real)).indice_dict["key"]
    made.indice_pair_num //= 2
    x, y = scan(sparse), scan(real)
    x.indice_dict["key"], y.indice_dict["key"] = sparse.core.IndiceData(**vars(made)), made
    assert_same(ours(x).features, theirs(y).features)


def test_an_average_is_over_rows():
    indices = torch.tensor([[0, 0], [0, 1], [0, 0], [0, 3], [0, 0]], dtype=torch.int32)
    x = sparse.SparseConvTensor(torch.tensor([[1.0], [2], [4], [8], [17]]), indices, [4], 1)
    assert sparse.SparseAvgPool1d(2)(x).features.tolist() == [[6], [8]]


def test_gradients():
    net, (features, indices) = Repeating().double(), repeated_cloud(60)
    assert torch.autograd.gradcheck(lambda x: net(x, indices), [features.double().requires_grad_()], fast_mode=True)


def test_fused_inference():
    net = sparse.SparseSequential(sparse.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU()).eval()
    net[1].running_mean += 0.3
    expected = net(scan(sparse)).features
    with torch.inference_mode():
        assert_same(net(scan(sparse)).features, expected)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_sites_sum_may_be_beyond_float16(grad, autocast):
    dtype = torch.float32 if autocast else torch.float16
    layer = sparse.SparseConv1d(1, 1, 2, 2, bias=False, dtype=dtype)
    nn.init.constant_(layer.weight, 0.25)
    x = sparse.SparseConvTensor(torch.full((3, 1), 32768.0, dtype=dtype), torch.zeros(3, 2, dtype=torch.int32), [4], 1)
    with torch.set_grad_enabled(grad), torch.autocast("cpu", torch.float16, enabled=autocast):
        out = layer(x).features
    assert (out.item(), out.dtype) == (24576, torch.float16)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("how", ["compile", "export", "trace"])
def test_a_graph_counts_the_rows_that_its_example_lacked(how):
    net, example = Repeating(), cloud()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        if how == "compile":
            graph = torch.compile(copy.deepcopy(net), fullgraph=True, backend="aot_eager")
        else:
            graph = torch.export.export(net, example).module() if how == "export" else torch.jit.trace(net, example)
        for inputs in (example, repeated_cloud()):
            assert_same(gradients(graph, *inputs), gradients(net, *inputs))


def test_the_ops_need_no_notes_on_their_table():
    (features, indices), ops = repeated_cloud(), torch.ops.oddconv
    layer = sparse.SubMConv3d(4, 5, 3)
    table = ops.rulebook(indices, None, "submanifold", 2, GRID, [], [3] * 3, [1] * 3, [0] * 3, [1] * 3, [0] * 3)[1]
    arguments = features.requires_grad_(), sparse.layer.by_tap(layer.weight), table.clone(), layer.bias, indices, 13
    expected = layer(sparse.SparseConvTensor(features, indices, GRID, 2)).features
    assert_same(ops.sparse_conv_every_row(*arguments), expected)
