"""A convolution waits for its batch norm, shortcut and ReLU, and nothing that happens meanwhile changes its result."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import oddconv
from oddconv.torch import minkowski as ME
from oddconv.torch.minkowski.modules.resnet_block import BasicBlock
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


@torch.no_grad()
def test_no_norm_sum_or_relu_runs_by_itself():
    net, inputs = UNet().eval(), cloud()
    with torch.profiler.profile() as profile:
        net(*inputs)
    alone = {"aten::batch_norm", "aten::relu", "aten::relu_", "aten::add_"}
    assert alone.isdisjoint(event.key for event in profile.key_averages())
    assert [problem.relu for problem in convolutions(net, *inputs)] == [True, True, False, True, True, False]


@torch.no_grad()
def test_a_clients_own_block_is_one_kernel():
    (conv, norm, _), x = layers(), ME.SparseTensor(*cloud())

    def block():
        out = norm(conv(x))
        out += x
        return ME.MinkowskiFunctional.relu(out).F

    assert [(problem.relu, problem.eps) for problem in convolutions(block)] == [(True, norm.bn.eps)]


@torch.no_grad()
def test_a_layer_with_nothing_behind_it_runs_at_once():
    assert len(convolutions(ME.MinkowskiConvolution(4, 4, 3, dimension=3).eval(), ME.SparseTensor(*cloud()))) == 1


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
        x, held, waiting = results(net)
        EDITS[edit](net, x, held)
    assert_same([each.F for each in waiting], expected)
    assert not any(each.F.requires_grad for each in waiting)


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
