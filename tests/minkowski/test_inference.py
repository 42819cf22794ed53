"""Without gradients a residual block fuses its layers, and gives what the separate layers do."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import oddconv
from oddconv.torch import minkowski as ME
from oddconv.torch.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from tests.minkowski.nets import Detector, UNet, cloud, unit, with_statistics
from tests.pytorch.nets import assert_same

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def layers():
    torch.manual_seed(0)
    return with_statistics(unit(ME.MinkowskiConvolution(4, 4, 3, bias=True, dimension=3))).eval()


def convolutions(function, *args):
    return [choice.problem for choice in oddconv.explain(function, *args) if "conv" in choice.key.op]


@MODES
@pytest.mark.parametrize("make", [UNet, Detector])
def test_inference_gives_what_the_separate_layers_do(make, mode):
    net, inputs = make().eval(), cloud()
    expected = net(*inputs)
    with mode():
        assert_same(net(*inputs), expected)


def strided_block():
    shortcut = unit(ME.MinkowskiConvolution(4, 8, 1, 2, dimension=3), relu=False)
    return BasicBlock(4, 8, stride=2, downsample=shortcut, dimension=3)


@pytest.mark.parametrize(
    ("make", "relus"),
    [(strided_block, [True, False, True]), (lambda: Bottleneck(4, 1, dimension=3), [True, True, True])],
)
def test_no_norm_sum_or_relu_of_a_block_runs_by_itself(make, relus):
    block = with_statistics(make()).eval()
    x = ME.SparseTensor(*cloud())
    expected = block(x).F
    with torch.no_grad():
        with torch.profiler.profile() as profile:
            block(x)
        assert [problem.relu for problem in convolutions(block, x)] == relus
        assert_same([block(x).F, block(x).F], [expected, expected])
    alone = {"aten::batch_norm", "aten::relu", "aten::relu_", "aten::add_"}
    assert alone.isdisjoint(event.key for event in profile.key_averages())


def test_a_shortcut_that_the_kernel_cannot_add_is_added_after_it():
    narrow = ME.MinkowskiLinear(4, 1)
    block = with_statistics(BasicBlock(4, 4, downsample=narrow, dimension=3)).eval()
    x = ME.SparseTensor(*cloud())
    expected = block(x).F
    with torch.no_grad():
        assert_same(block(x).F, expected)


@torch.no_grad()
def test_a_shortcut_on_other_sites_is_refused():
    with pytest.raises(ValueError, match="same coordinate map key"):
        BasicBlock(4, 4, stride=2, dimension=3).eval()(ME.SparseTensor(*cloud()))


@torch.no_grad()
def test_a_convolution_runs_when_it_is_called():
    assert len(convolutions(layers()[0], ME.SparseTensor(*cloud()))) == 1


@torch.no_grad()
def test_a_layer_that_has_run_is_pickled_without_its_binding():
    conv = layers()[0]
    x = ME.SparseTensor(*cloud())
    expected = conv(x).F
    twin = pickle.loads(pickle.dumps(conv))
    assert twin._binding is None
    assert_same(twin(x).F, expected, 0)


def test_features_that_the_second_release_pickled_in_a_wrapper():
    class Wrapper:
        def __reduce__(self):
            return Wrapper, (features,)

    x = ME.SparseTensor(*cloud())
    features = x.F
    x._features = Wrapper()
    with mock.patch("oddconv.torch.minkowski.features.Features", Wrapper):
        Wrapper.__module__ = "oddconv.torch.minkowski.features"
        Wrapper.__qualname__ = "Features"
        stored = pickle.dumps(x)
    assert_same(pickle.loads(stored).F, features, 0)


def double_all(net):
    for value in net.state_dict().values():
        value.data.mul_(2)


def add_in_place(x):
    x += x


EDITS = {
    "parameters": lambda net, x, held: double_all(net),
    "dtype": lambda net, x, held: net.double(),
    "features": lambda net, x, held: x.F.zero_(),
    "held features": lambda net, x, held: held is None or held.numpy().fill(0),
    "relu": lambda net, x, held: ME.MinkowskiReLU(inplace=True)(x),
    "functional": lambda net, x, held: ME.MinkowskiFunctional.elu(x, inplace=True),
    "sum": lambda net, x, held: add_in_place(x),
}


@MODES
@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_writes_after_the_call_change_nothing(edit, holds, mode):
    def results(net):
        x = ME.SparseTensor(*cloud())
        held = x.F if holds else None
        convolved, summed = net[0](x), net[1](net[0](x))
        summed += x
        return x, held, [convolved, net[1](convolved), summed]

    net = layers()
    expected = [each.F for each in results(copy.deepcopy(net))[2]]
    with mode():
        x, held, outputs = results(net)
        EDITS[edit](net, x, held)
    assert_same([each.F for each in outputs], expected)
    assert not any(each.F.requires_grad for each in outputs)


@pytest.mark.parametrize("inplace", [False, True])
def test_only_a_relu_in_place_changes_its_input(inplace):
    def results():
        normalised = norm(convolved := conv(x))
        return [each.F for each in (ME.MinkowskiReLU(inplace)(normalised), normalised, convolved, norm(norm(conv(x))))]

    (conv, norm, _), x = layers(), ME.SparseTensor(*cloud())
    expected = results()
    with torch.no_grad():
        assert_same(results(), expected)


def test_autocast_is_that_of_the_call():
    conv, x = layers()[0], ME.SparseTensor(*cloud())
    with torch.no_grad():
        before = conv(x)
        with torch.autocast("cpu", torch.bfloat16):
            inside = conv(x)
            assert before.dtype == torch.float32
    assert inside.dtype == torch.bfloat16


def test_a_norm_that_learns_gets_its_gradient():
    (conv, norm, relu), x = layers(), ME.SparseTensor(*cloud())
    with torch.no_grad():
        frozen = conv(x)
    relu(norm(frozen)).F.sum().backward()
    assert norm.bn.weight.grad.any()
    assert conv.kernel.grad is None


@pytest.mark.parametrize("name", ["conv1", "norm1", "norm2.bn", "relu", "relu.module"])
def test_hooks_see_their_own_modules_results(name):
    block, x, seen = with_statistics(BasicBlock(4, 4, dimension=3)).eval(), ME.SparseTensor(*cloud()), []
    block.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(getattr(out, "F", out).clone()))
    expected = [block(x).F, *seen]
    seen.clear()
    with torch.no_grad():
        assert_same([block(x).F, *seen], expected)


@pytest.mark.parametrize(
    "kind",
    [
        torch.nn.ReLU,
        torch.nn.BatchNorm1d,
        torch.nn.BatchNorm1d.__base__,
        ME.MinkowskiReLU,
        ME.MinkowskiBatchNorm,
        ME.MinkowskiConvolution,
        ME.MinkowskiConvolution.__base__,
    ],
)
def test_a_forward_that_is_patched_on_a_class_runs(kind, monkeypatch):
    net, inputs, forward = UNet().eval(), cloud(), kind.forward
    with torch.no_grad():
        before = net(*inputs)
    monkeypatch.setattr(kind, "forward", lambda self, x: forward(self, x) * torch.tensor(0.5))
    expected = net(*inputs)
    assert not torch.allclose(expected, before)
    with torch.no_grad():
        assert_same(net(*inputs), expected)


@torch.no_grad()
def test_a_wrong_dtype_is_refused_by_the_call_itself():
    with pytest.raises(TypeError, match="float64"):
        layers()[0](ME.SparseTensor(*cloud(dtype=torch.float64)))


@torch.no_grad()
def test_operations_are_counted_where_they_are_called():
    conv, x = layers()[0], ME.SparseTensor(*cloud())
    pairs = x.coordinate_manager.kernel_map(x.coordinate_map_key, x.coordinate_map_key).values()
    with FlopCounterMode(display=False) as counter:
        conv(x)
    assert counter.get_total_flops() == 2 * 4 * 4 * sum(each.shape[1] for each in pairs)


def test_training_after_inference_mode_on_the_same_sites():
    conv, x = ME.MinkowskiConvolution(4, 4, 3, 2, dimension=3), ME.SparseTensor(*cloud())
    net = torch.nn.Sequential(conv, ME.MinkowskiInstanceNorm(4), ME.MinkowskiMaxPooling(2, 2, dimension=3))
    with torch.inference_mode():
        expected = net(x).F
    assert_same((out := net(x)).F, expected)
    out.F.sum().backward()
    assert conv.kernel.grad.any()
