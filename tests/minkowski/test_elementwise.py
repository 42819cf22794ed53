"""On large features, a norm or a ReLU by itself gives what PyTorch's module does, and in reused memory."""

import copy

import pytest
import torch

from oddconv.torch import minkowski as ME

ROWS = 2**18 + 37


def tensor(channels=4, dtype=torch.float32):
    torch.manual_seed(0)
    features = (torch.randn(ROWS, channels) * 3 + 1).to(dtype)
    return ME.TensorField(features, torch.zeros(ROWS, 2))


def norm(channels=4, **options):
    layer = ME.MinkowskiBatchNorm(channels, eps=1e-3, **options).eval()
    for value in layer.state_dict().values():
        if value.is_floating_point():
            value.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_results_are_pytorchs(options, dtype, mode):
    x = tensor(9, dtype)
    x.F[-3:, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    given = x.F.clone()
    layer = norm(9, **options).to(dtype)
    with mode():
        torch.testing.assert_close(layer(x).F, layer.bn(given), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(ME.MinkowskiReLU()(x).F, given.relu(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(x.F, given, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_half_features_take_a_float32_norm_under_autocast():
    layer = norm(9)
    x = tensor(9, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x).F, layer.bn(x.F), rtol=0, atol=0)


@pytest.mark.parametrize("make", [norm, ME.MinkowskiReLU])
@torch.no_grad()
def test_memory_is_reused_only_once_its_result_is_dropped(make):
    layer = make()
    x = tensor()
    first = layer(x).F
    second = layer(x).F
    place = second.data_ptr()
    assert place not in (first.data_ptr(), x.F.data_ptr())
    del second
    other = torch.empty_like(first)  # would take the block, had it gone back to the allocator
    assert layer(x).F.data_ptr() == place != other.data_ptr()


@torch.no_grad()
def test_a_relu_in_place_writes_to_its_input():
    x = tensor()
    assert ME.MinkowskiReLU(inplace=True)(x).F is x.F
    assert x.F.min() == 0


@torch.no_grad()
def test_a_norm_follows_its_statistics_and_its_mode():
    layer = norm()
    x = tensor()
    layer(x)
    layer.bn.running_var.data.mul_(4)
    twin = copy.deepcopy(layer.bn)
    torch.testing.assert_close(layer(x).F, twin(x.F))
    torch.testing.assert_close(layer.train()(x).F, twin.train()(x.F))
    torch.testing.assert_close(layer.bn.state_dict(), twin.state_dict())


def test_gradients_flow_in_eval_mode():
    layer = norm()
    x = tensor().requires_grad_()
    leaves = x.F, layer.bn.weight
    expected = torch.autograd.grad(layer.bn(x.F).relu().sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(ME.MinkowskiReLU()(layer(x)).F.sum(), leaves), expected)


@pytest.mark.parametrize("make", [norm, ME.MinkowskiReLU])
@torch.no_grad()
def test_a_hook_on_the_inner_module_runs(make):
    layer = make()
    next(layer.children()).register_forward_hook(lambda module, inputs, out: torch.full_like(out, 7))
    assert (layer(tensor()).F == 7).all()


@torch.no_grad()
def test_a_norm_of_another_width_or_dtype_is_refused():
    with pytest.raises(RuntimeError, match="elements"):
        norm(5)(tensor())
    pruned = norm()
    pruned.bn.running_var = torch.ones(3)
    with pytest.raises(RuntimeError, match="elements"):
        pruned(tensor())
    with pytest.raises(RuntimeError, match=r"dtype|type"):
        norm().double()(tensor())
