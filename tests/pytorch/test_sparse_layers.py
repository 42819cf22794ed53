"""Sparse layers against dense PyTorch, and what spconv's clients do with them."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

import oddconv
from oddconv.torch import sparse
from oddconv.torch.sparse import SparseConvTensor
from tests.pytorch.nets import GRID, UNet, assert_same, cloud, gradients


def tensor(*sites, grid=(4, 4, 4), values=(1.0, 10.0, 100.0), dtype=torch.int32):
    features = torch.tensor(values[: len(sites)]).view(-1, 1)
    return SparseConvTensor(features, torch.tensor(sites, dtype=dtype).view(-1, 4), grid, 1)


def ones(layer=sparse.SubMConv3d, kernel=3, **options):
    made = layer(1, 1, kernel, bias=False, **options)
    nn.init.ones_(made.weight)
    return made


def column(x):
    return x.features[:, 0].tolist()


@pytest.mark.parametrize(
    ("layer", "window"),
    [
        (sparse.SubMConv3d, {"padding": 1}),
        (sparse.SubMConv3d, {"padding": 2, "dilation": 2, "groups": 4}),
        (sparse.SparseConv3d, {"stride": 2, "padding": (0, 1, 1), "groups": 2}),
        (sparse.SparseConvTranspose3d, {"stride": 2, "padding": 1, "output_padding": 1}),
        (sparse.SparseConvTranspose3d, {"stride": 3, "output_padding": (0, 2, 1)}),
    ],
)
def test_values_and_gradients_are_those_of_a_dense_layer(layer, window):
    features, indices = cloud(500, 8, dtype=torch.float64)
    layer = layer(8, 12, 3, **window).double()
    x, leaves = SparseConvTensor(features.requires_grad_(), indices, GRID, 2), [features, layer.weight, layer.bias]
    out, weight = layer(x), layer.weight.movedim(-1, 1)
    if layer.transposed:
        dense = torch.conv_transpose3d(x.dense(), weight.transpose(0, 1), layer.bias, **window)
    else:
        dense = torch.conv3d(x.dense(), weight, layer.bias, **window)
    expected, grad = dense.movedim(1, -1)[tuple(out.indices.long().T)], torch.randn_like(out.features)
    assert_same(out.features, expected, 1e-13)
    assert_same(torch.autograd.grad(out.features, leaves, grad), torch.autograd.grad(expected, leaves, grad), 1e-13)


@pytest.mark.parametrize("repeat", [1, 2], ids=["distinct", "duplicates"])
def test_gradcheck_of_a_network(repeat):
    net, (_, indices) = UNet().double(), cloud(200)
    features = cloud(200 * repeat, dtype=torch.float64)[0].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: net(x, indices.repeat(repeat, 1)), [features], fast_mode=True)


@pytest.mark.parametrize("pool", [sparse.SparseMaxPool3d(3, 2), sparse.SparseAvgPool3d(2)])
def test_gradcheck_of_pooling(pool):
    features, indices = cloud(dtype=torch.float64)
    function = lambda x: pool(SparseConvTensor(x, indices, GRID, 2)).features  # noqa: E731
    assert torch.autograd.gradcheck(function, [features.requires_grad_()], fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_rows_keep_their_order(dtype):
    assert column(ones()(tensor((0, 3, 3, 0), (0, 1, 1, 2), (0, 1, 1, 1), dtype=dtype))) == [1, 110, 110]


def test_duplicates_are_kept():
    assert column(ones()(tensor((0, 1, 1, 1), (0, 1, 1, 1), (0, 1, 1, 2)))) == [101, 110, 111]


def test_sites_past_the_far_end_warn_and_never_wrap():
    with pytest.warns(UserWarning, match="past"):
        assert column(ones()(tensor((0, 0, 0, 4), (0, 0, 1, 0), (0, 0, 0, 3)))) == [101, 10, 101]


@pytest.mark.parametrize("site", [(0, 0, 0, -1), (1, 0, 0, 0)])
def test_bad_sites_are_named(site):
    for use in (ones(), SparseConvTensor.dense):
        with pytest.raises(ValueError, match="row 1"):
            use(tensor((0, 0, 0, 0), site))


def test_keys_have_64_bits():
    assert column(ones()(tensor((0, 0, 5, 5), (0, 1024, 5, 6), grid=[2048] * 3))) == [1, 10]


def test_a_grid_larger_than_memory_is_refused_with_its_size():
    with pytest.raises(ValueError, match="GiB"):
        tensor((0, 0, 0, 0), grid=[2**17] * 3).dense()


def test_an_empty_result_goes_on_through_layers_and_backward():
    net = sparse.SparseSequential(ones(sparse.SparseConv3d, 2, stride=2), nn.BatchNorm1d(1), ones(), sparse.ToDense())
    out = net(tensor((0, 4, 4, 4), grid=[5] * 3))
    out.sum().backward()
    assert out.shape == (1, 1, 2, 2, 2)
    assert not out.any()
    assert not net[0].weight.grad.any()


def test_a_maximum_can_be_negative():
    assert column(sparse.SparseMaxPool3d(2)(tensor((0, 0, 0, 0), (0, 0, 0, 1), values=(-1.0, -2.0)))) == [-1]


def test_a_key_is_never_reused_for_another_kernel_or_other_sites():
    x = ones(indice_key="a")(tensor((0, 0, 0, 0), (0, 0, 0, 2)))
    assert column(ones(kernel=5, indice_key="a")(x)) == [11, 11]
    x.indices[:, 3] //= 2
    assert column(ones(indice_key="a")(x)) == [11, 11]


def test_layers_on_the_same_sites_share_a_rulebook():
    ops = [choice.key.op for choice in oddconv.explain(sparse.SparseSequential(ones(), ones()), tensor((0, 0, 0, 0)))]
    assert ops == ["rulebook_coo", "conv3d_coo", "conv3d_coo"]


def test_rows_are_counted_at_the_next_layer():
    x = tensor((0, 0, 0, 0)).replace_feature(torch.ones(2, 1))
    with pytest.raises(ValueError, match="2 rows but indices has 1"):
        ones()(x)
    x.indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]], dtype=torch.int32)
    assert column(ones()(x)) == [2, 2]


def test_a_pointwise_weight_is_read_as_spconv_reads_it():
    layer = sparse.SubMConv3d(2, 3, 1, bias=False)
    layer.load_state_dict({"weight": torch.arange(6.0).view(3, 1, 1, 1, 2)})
    assert layer(tensor((0, 0, 0, 0)).replace_feature(torch.tensor([[1.0, 0]]))).features.tolist() == [[0, 1, 2]]


def test_an_inverse_layer_needs_its_partner():
    with pytest.raises(ValueError, match="indice_key 'step'"):
        sparse.SparseInverseConv3d(1, 1, 3, "step")(tensor((0, 0, 0, 0)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fused_inference_equals_the_separate_layers(mode):
    net, inputs = UNet().eval(), cloud()
    expected = net(*inputs)
    with mode():
        assert_same(net(*inputs), expected)
        net.head[1].running_mean += 1
        seen = []
        net.down[1].register_forward_hook(lambda *_: seen.append(1))
        changed = net(*inputs)
    assert seen == [1]
    assert_same(changed, net(*inputs))


@pytest.mark.parametrize("grad", [False, True])
def test_bfloat16_and_autocast_in_eval_mode(grad):
    net, (features, indices) = UNet().eval(), cloud()
    expected = net(features, indices)
    with torch.set_grad_enabled(grad):
        with torch.autocast("cpu", torch.bfloat16):
            outs = [net(features, indices)]
        outs.append(net.bfloat16()(features.bfloat16(), indices))
    assert [out.dtype for out in outs] == [torch.bfloat16] * 2
    assert_same(outs, [expected] * 2, 4 * torch.finfo(torch.bfloat16).eps)


def test_copy_and_pickle():
    net, inputs = UNet(), cloud()
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_same(gradients(twin, *inputs), gradients(net, *inputs), 0)


def test_containers():
    net = sparse.SparseSequential(OrderedDict(first=ones()), second=nn.ReLU())
    net.add(sparse.ConcatTable().add(sparse.Identity()).add(ones()))
    net.add_module("join", sparse.JoinTable())
    assert (len(net), type(net[1]), len(list(net))) == (4, nn.ReLU, 4)
    x = tensor((0, 0, 0, 0), (0, 0, 0, 1))
    assert net(x).features.tolist() == [[11, 22]] * 2
    assert sparse.SparseSequential()(x) is x
    assert column(sparse.AddTableMisaligned()([x, tensor((0, 0, 0, 1), (0, 0, 0, 2))])) == [1, 11, 10]
    assert [pool()(x).item() for pool in (sparse.SparseGlobalMaxPool, sparse.SparseGlobalAvgPool)] == [10, 5.5]


@pytest.mark.parametrize(("source", "place"), [("spconv1", -1), ("mmcv", -1), ("spconv2.1", -2)])
def test_older_checkpoints(source, place):
    net = sparse.SparseSequential(sparse.SubMConv3d(4, 6, (3, 1, 3)), nn.BatchNorm1d(6))
    old = net.state_dict() | {"0.weight": net[0].weight.detach().movedim(0, place)}
    torch.testing.assert_close(sparse.convert_state_dict(net, old, source), net.state_dict())
    with pytest.raises(ValueError, match=r"0\.weight has shape"):
        sparse.convert_state_dict(net, net.state_dict(), source)


def test_a_transposed_layer_whose_kernel_is_its_stride_keeps_spconvs_rules():
    up = ones(sparse.SparseConvTranspose3d, 3, stride=3, indice_key="up")
    back = ones(sparse.SparseInverseConv3d, indice_key="up")
    x = tensor((0, 1, 1, 1), (0, 0, 0, 0), (0, 1, 1, 1))
    with torch.no_grad():
        out = sparse.SparseSequential(up, nn.ReLU())(x)
    assert column(out) == [10.0] * 27 + [101.0] * 27
    assert out.indice_dict["up"].pair_fwd.shape == (27, 54)
    assert column(back(out)) == [2727.0, 270.0, 2727.0]
    assert up(tensor()).features.shape == (0, 1)
    with pytest.raises(ValueError, match=r"row 0 is \(0, -1, 0, 0\)"):
        up(tensor((0, -1, 0, 0)))


def test_a_fused_layer_notices_what_is_assigned_between_calls():
    features, indices = cloud(200, 4)
    layer, norm = sparse.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4)
    unit, x = sparse.SparseSequential(layer, norm, nn.ReLU()).eval(), SparseConvTensor(features, indices, GRID, 2)
    changes = [
        lambda: layer.dilation.__setitem__(0, 2),
        lambda: setattr(layer, "bias", None),
        lambda: setattr(layer.weight, "data", torch.randn(4, 3, 3, 3, 4)),
        lambda: setattr(norm, "eps", 3.0),
        lambda: setattr(x, "features", features.T.contiguous().T),
        lambda: (unit.double(), setattr(x, "features", features.double())),
    ]
    for change in changes:
        with torch.no_grad():
            unit(x), unit(x)
            change()
            fused = unit(x).features
        assert_same(fused, unit(x).features.detach(), 1e-5)


@pytest.mark.parametrize("rows", [0, 1, 700])
@torch.no_grad()
def test_a_layer_of_one_tap_fuses_its_norm_and_keeps_repeated_sites_apart(rows):
    torch.manual_seed(0)
    convolution = sparse.SubMConv3d(5, 12, 1)
    norm = torch.nn.BatchNorm1d(12).eval()
    norm.running_mean.normal_()
    unit = sparse.SparseSequential(convolution, norm, torch.nn.ReLU())
    x = sparse.SparseConvTensor(torch.randn(rows, 5), torch.zeros(rows, 4, dtype=torch.int32), [2, 2, 2], 1)
    expected = norm(x.features @ convolution.weight.reshape(5, 12) + convolution.bias).relu()
    assert [choice.problem.relu for choice in oddconv.explain(unit, x)] == [True]
    for _ in range(2):
        torch.testing.assert_close(unit(x).features, expected)
