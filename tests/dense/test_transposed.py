"""Depthwise transposed convolution through NumPy."""

import numpy as np
import pytest
import torch

from oddconv import depthwise_conv_transpose2d, depthwise_conv_transpose2d_grad
from tests.support import assert_close

ROW, KERNEL = np.tile(np.float32([1, 10, 100]), (1, 2, 1, 1)), np.tile(np.float32([1, 2, 3]), (2, 1, 1, 1))


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"stride": (1, 2)}, [1, 2, 13, 20, 130, 200, 300]),
        ({"stride": (1, 2), "padding": (0, 1, 0, 0), "output_padding": (0, 1)}, [2, 13, 20, 130, 200, 300, 0]),
        ({"stride": (1, 4)}, [1, 2, 3, 0, 10, 20, 30, 0, 100, 200, 300]),
        ({"dilation": (1, 2), "output_padding": (0, 1)}, [1, 10, 102, 20, 203, 30, 300, 0]),
    ],
)
def test_known_rows(window, expected):
    out = depthwise_conv_transpose2d(ROW, KERNEL, np.float32([0, 0.5]), **window)
    assert out[0, :, 0].tolist() == [expected, [value + 0.5 for value in expected]]


@pytest.mark.parametrize(
    "change", [{"output_padding": (0, 2)}, {"padding": (0, 4)}, {"bias": np.float32([1])}, {"weight": KERNEL[:1]}]
)
def test_bad_arguments_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        depthwise_conv_transpose2d(**{"x": ROW, "weight": KERNEL, "stride": (1, 2)} | change)


def test_an_output_larger_than_memory_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GiB"):
        depthwise_conv_transpose2d(np.ones((1, 2, 9, 9), np.float32), KERNEL, stride=2**20)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("x", "weight", "window"),
    [
        ((0, 3, 4, 5), (3, 1, 4, 4), {"stride": 2, "padding": 1}),
        ((2, 3, 4, 5), (3, 2, 3, 2), {"stride": (2, 3), "output_padding": 1, "dilation": 2}),
        ((1, 5, 6, 3), (5, 1, 32, 1), {"stride": (16, 1)}),
        ((2, 70, 23, 37), (70, 1, 4, 4), {"stride": 2, "padding": 1}),
        ((1, 48, 19, 21), (48, 1, 8, 8), {"stride": 4, "padding": 2}),
    ],
)
def test_values_and_gradients_are_pytorchs(x, weight, window, order):
    torch.manual_seed(0)
    tensors = [torch.randn(x).contiguous(memory_format=order), torch.randn(weight), torch.randn(weight[0] * weight[1])]
    leaves, arrays = [t.double().requires_grad_() for t in tensors], [t.numpy() for t in tensors]
    expected = torch.conv_transpose2d(*leaves, groups=x[1], **window)
    grad = torch.randn(expected.shape)
    assert_close(depthwise_conv_transpose2d(*arrays, **window), expected.detach().numpy(), 16)
    answers = torch.autograd.grad(expected, leaves, grad.double())
    for ours, theirs in zip(depthwise_conv_transpose2d_grad(grad.numpy(), *arrays, **window), answers, strict=True):
        assert_close(ours, theirs.numpy(), 2000)
