"""The dense operators as PyTorch ops."""

import subprocess
import sys

import pytest
import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

import oddconv.torch
from oddconv.torch import deform_aggregate2d, deform_conv2d, depthwise_conv_transpose2d
from tests.pytorch.nets import assert_same
from tests.support import variant


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def deformable(dtype=torch.float64):
    """x, offset, weight, bias, mask."""
    return leaves((2, 4, 5, 6), (2, 36, 5, 6), (6, 2, 3, 3), (6,), (2, 18, 5, 6), dtype=dtype)


def deform(x, offset, weight, bias, mask, function=deform_conv2d):
    return function(x, offset, weight, bias, 1, 1, 1, mask)


CALLS = {
    "deform": (deform, deformable),
    "aggregate": (
        lambda *tensors: deform_aggregate2d(*tensors, 3, padding=1),
        lambda dtype: leaves((2, 4, 3, 4), (2, 36, 3, 4), (2, 18, 3, 4), dtype=dtype),
    ),
    "transposed": (
        lambda *tensors: depthwise_conv_transpose2d(*tensors, stride=2, padding=1),
        lambda dtype: leaves((2, 3, 4, 5), (3, 2, 4, 4), (6,), dtype=dtype),
    ),
}
every_op = pytest.mark.parametrize(("function", "make"), CALLS.values(), ids=CALLS)


def with_gradients(function, tensors):
    out = function(*tensors)
    return [out, *torch.autograd.grad(out, tensors, torch.linspace(-1, 1, out.numel()).view(out.shape).to(out.dtype))]


def test_values_and_gradients_are_torchvisions():
    expected = with_gradients(lambda *tensors: deform(*tensors, torchvision.ops.deform_conv2d), deformable())
    assert_same(with_gradients(deform, deformable()), expected, 1e-13)


@every_op
def test_gradcheck(function, make):
    assert torch.autograd.gradcheck(function, make(torch.float64), fast_mode=True)


@every_op
@pytest.mark.parametrize("dtype", [variant(torch.float16), torch.bfloat16])
def test_half_precision_is_summed_in_float32(function, make, dtype):
    tensors = make(dtype)
    actual = with_gradients(function, tensors)
    assert {x.dtype for x in actual} == {dtype}
    for mine, exact in zip(actual, with_gradients(function, [x.double() for x in tensors]), strict=True):
        assert_same(mine, exact, torch.finfo(dtype).eps)


@every_op
def test_channels_last_is_kept(function, make):
    tensors = make(torch.float32)
    expected = with_gradients(function, tensors)
    last = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in tensors]
    actual = with_gradients(function, last)
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in actual[:2])
    assert_same(actual, expected)


@every_op
def test_an_expanded_gradient_and_a_write_to_the_result(function, make):
    tensors = make(torch.float32)
    expected = torch.autograd.grad(out := function(*tensors), tensors, torch.full_like(out, 2))
    assert_same(torch.autograd.grad(function(*tensors).mul_(2).sum(), tensors), expected)


def test_autocast_with_float32_input_and_bfloat16_offsets():
    x, offset, weight, bias, mask = deformable(torch.float32)
    offset, mask = offset.bfloat16(), mask.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual = with_gradients(deform, [x, offset, weight, bias, mask])
        assert depthwise_conv_transpose2d(x, torch.ones(4, 1, 2, 2)).dtype == torch.bfloat16
    assert [tensor.dtype for tensor in actual[:3]] == [torch.float32, torch.float32, torch.bfloat16]
    assert torch.equal(actual[0], deform(x, offset.float(), weight, bias, mask.float()))


@every_op
def test_torch_func(function, make):
    x, *rest = (tensor.detach() for tensor in make(torch.float64))
    expected = torch.autograd.grad(function(x.requires_grad_(), *rest).square().sum(), x)[0]
    assert_same(torch.func.grad(lambda x: function(x, *rest).square().sum())(x.detach()), expected)
    stacked = torch.stack([x.detach(), 2 * x.detach()])
    assert_same(torch.vmap(lambda x: function(x, *rest))(stacked)[1], function(stacked[1], *rest))


@every_op
def test_other_derivatives_are_refused_and_never_zero(function, make):
    x, *rest = make(torch.float64)
    (grad,) = torch.autograd.grad(function(x, *rest).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: function(x, *rest), (x,), (x,))


def test_observers_see_the_op():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, tensors = [], deformable()
    with Watcher():
        deform(*tensors).sum().backward()
    assert {"oddconv.deform_conv.default", "oddconv.deform_conv_backward.default"} <= set(seen)
    assert "oddconv::deform_conv" in str(torch.jit.trace(deform, tuple(tensors)).graph)
    assert deform(*(x.to("meta") for x in tensors)).shape == (2, 6, 5, 6)


def test_bad_input():
    x, offset, weight, bias, mask = deformable()
    with pytest.raises(ValueError, match=r"mask must have shape \(2, 18, 5, 6\)"):
        deform(x, offset, weight, bias, mask[:, :, :4])
    with pytest.raises(TypeError, match=r"weight is torch\.float32"):
        deform(x, offset, weight.float(), bias, mask)
    with pytest.raises(TypeError, match="offset must be a tensor"):
        deform(x, offset.detach().numpy(), weight, bias, mask)


@pytest.mark.parametrize("count", [1, 3])
def test_pytorchs_thread_count_is_followed_and_left_alone(count, monkeypatch):
    from oddconv.kernels.cpu.runtime import threads

    used, run, before = [], threads._run, torch.get_num_threads()
    monkeypatch.setattr(threads, "PATIENCE", 0)
    monkeypatch.setattr(threads, "_run", lambda *args: (used.append(args[-1]), run(*args)))
    torch.set_num_threads(count)
    try:
        out = depthwise_conv_transpose2d(torch.ones(4, 16, 64, 64), torch.ones(16, 1, 2, 2), stride=2)
        assert (used, torch.get_num_threads()) == ([count], count)
    finally:
        torch.set_num_threads(before)
    assert (out == 1).all()


def test_in_dataloader_workers():
    def upsample(values):
        return oddconv.torch.depthwise_conv_transpose2d(values[0] * image, torch.ones(16, 1, 2, 2), stride=2).mean()

    image = torch.ones(4, 16, 64, 64)
    assert upsample([1]) == 1
    loader = torch.utils.data.DataLoader(range(4), collate_fn=upsample, num_workers=2, timeout=120)
    assert list(loader) == [0, 1, 2, 3]


def test_without_torch():
    code = """
import sys
sys.modules["torch"] = None
import oddconv, oddconv.compat
print(oddconv.depthwise_conv_transpose2d([[[[2.0]]]], [[[[3.0]]]]).item())
import oddconv.torch
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "6.0\n"
    assert "pip install 'oddconv[torch]'" in done.stderr
