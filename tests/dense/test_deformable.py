"""Deformable convolution through NumPy: awkward input, torchvision's answers, and finite differences."""

import numpy as np
import pytest
import torch
import torchvision

import oddconv
from tests.dense.deformable_cases import IMAGE, SAMPLES
from tests.support import assert_close, variant


def operands(seed, batch=2, channels=4, outputs=6, groups=1, offset_groups=1, kernel=(3, 3), size=(7, 9), **window):
    rng = np.random.default_rng(seed)
    stride, padding, dilation = (window.get(name, n) for name, n in (("stride", 1), ("padding", 0), ("dilation", 1)))
    out = [(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(size, kernel, strict=True)]
    points = offset_groups * np.prod(kernel)
    shapes = {
        "x": (batch, channels, *size),
        "offset": (batch, points * len(size), *out),
        "weight": (outputs, channels // groups, *kernel),
        "mask": (batch, points, *out),
        "bias": (outputs,),
    }
    return {name: rng.standard_normal(shape) for name, shape in shapes.items()}, window


def sample(image, position, dtype):
    offset, weight, grad = np.zeros((1, 2, 3, 3), dtype), np.ones((1, 1, 1, 1), dtype), np.ones((1, 1, 3, 3), dtype)
    offset[0, :, 0, 0] = position
    slope = oddconv.deform_conv2d_grad(grad, image.astype(dtype), offset, weight, wrt="offset").offset[0, :, 0, 0]
    return oddconv.deform_conv2d(image.astype(dtype), offset, weight)[0, 0, 0, 0], tuple(slope)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("position", "value", "slope"), SAMPLES)
def test_samples_at_the_border(position, value, slope, dtype):
    assert sample(np.array(IMAGE), position, dtype) == (value, slope)


def test_a_missing_corner_reads_no_pixel():
    image = np.array(IMAGE, float)
    image[0, 0, 0, 0] = np.nan
    assert sample(image, (-5, -5), "float32")[0] == 0
    assert sample(image, (2.5, 2.5), "float32")[0] == 1000


@pytest.mark.parametrize("dtype", ["float32", variant("float64")])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"channels": 3, "outputs": 5, "stride": 2},
        {"channels": 14, "groups": 2, "offset_groups": 7, "dilation": 2, "padding": 2},
        {"kernel": (1, 1), "batch": 33},
        {"kernel": (2, 5), "batch": 67, "size": (3, 6)},
        {"channels": 20, "outputs": 20, "groups": 20, "offset_groups": 20},
        {"channels": 70, "outputs": 130, "size": (21, 17), "padding": 1},
    ],
    ids=str,
)
def test_values_and_gradients_are_torchvisions(options, dtype):
    arrays, window = operands(1, **options)
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    x, offset, weight, mask, bias = leaves = [torch.tensor(a).double().requires_grad_() for a in arrays.values()]
    expected = torchvision.ops.deform_conv2d(x, offset, weight, bias, mask=mask, **window)
    grad = np.random.default_rng(2).standard_normal(expected.shape).astype(dtype)
    assert_close(oddconv.deform_conv2d(**arrays, **window), expected.detach().numpy(), 1000)
    answers = torch.autograd.grad(expected, leaves, torch.tensor(grad).double())
    for ours, theirs in zip(oddconv.deform_conv2d_grad(grad, **arrays, **window), answers, strict=True):
        assert_close(ours, theirs.numpy(), 1000)


@pytest.mark.parametrize("rank", [variant(1), 2, variant(3)])
def test_gradients_match_finite_differences(rank):
    arrays, window = operands(rank, groups=2, offset_groups=2, kernel=(2,) * rank, size=(5,) * rank, padding=1)
    forward, backward = (getattr(oddconv, f"deform_conv{rank}d{suffix}") for suffix in ("", "_grad"))
    rng = np.random.default_rng(0)
    grad = rng.standard_normal(forward(**arrays, **window).shape)
    for name, value in backward(grad, **arrays, **window)._asdict().items():
        step = 1e-7 * rng.standard_normal(value.shape)
        ahead, behind = (forward(**arrays | {name: arrays[name] + sign * step}, **window) for sign in (1, -1))
        assert ((ahead - behind) * grad).sum() / 2 == pytest.approx((value * step).sum(), rel=1e-6)


@pytest.mark.parametrize("rank", [1, 3])
def test_zero_offsets_give_a_dense_convolution(rank):
    arrays, window = operands(0, groups=2, kernel=(3,) * rank, size=(6,) * rank, padding=1, stride=2)
    arrays |= {"offset": 0 * arrays["offset"], "mask": None}
    dense = getattr(torch, f"conv{rank}d")(*(torch.tensor(arrays[n]) for n in ("x", "weight", "bias")), 2, 1, 1, 2)
    assert_close(getattr(oddconv, f"deform_conv{rank}d")(**arrays, **window), dense.numpy(), 100)


def test_aggregation_is_grid_sampling():
    """DCNv3 counts its points down each column, and its offsets as (x, y)."""
    rng, scale = np.random.default_rng(0), 1.5
    x, offset, mask = (rng.standard_normal((1, channels, 5, 6)) for channels in (3, 18, 9))
    expected, (rows, columns) = np.zeros_like(x), np.indices((5, 6))
    for point, (dx, dy) in enumerate(np.ndindex(3, 3)):
        along_x, along_y = ((d - 1 + offset[0, 2 * point + axis]) * scale for axis, d in enumerate((dx, dy)))
        grid = np.stack([(2 * (columns + along_x) + 1) / 6 - 1, (2 * (rows + along_y) + 1) / 5 - 1], -1)
        samples = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid[None]), align_corners=False)
        expected += samples.numpy() * mask[:, point]
    assert_close(oddconv.deform_aggregate2d(x, offset, mask, 3, padding=1, offset_scale=scale), expected, 1000)


def test_infinity_stays_in_its_own_group():
    arrays, _ = operands(0, channels=8, outputs=8, groups=4)
    expected = oddconv.deform_conv2d(**arrays)
    arrays["x"][:, :2] = np.inf
    assert_close(oddconv.deform_conv2d(**arrays)[:, 2:], expected[:, 2:], 100)
    expected[:, :2] = np.inf
    assert np.isfinite(oddconv.deform_conv2d_grad(expected, **arrays, wrt="x").x[:, 2:]).all()


def test_an_empty_batch():
    arrays, _ = operands(0, batch=0)
    out = oddconv.deform_conv2d(**arrays)
    grads = oddconv.deform_conv2d_grad(out, **arrays)
    assert out.shape == (0, 6, 5, 7)
    np.testing.assert_array_equal(grads.weight, 0 * arrays["weight"])


def test_only_the_gradients_asked_for():
    arrays, _ = operands(0)
    grad = oddconv.deform_conv2d(**arrays)
    everything, some = (oddconv.deform_conv2d_grad(grad, **arrays, wrt=wrt) for wrt in (None, ["mask", "weight"]))
    assert (some.x, some.offset, some.bias) == (None, None, None)
    np.testing.assert_array_equal(some.mask, everything.mask)
    np.testing.assert_array_equal(some.weight, everything.weight)


def test_channels_last_is_kept():
    arrays, _ = operands(0)
    expected = oddconv.deform_conv2d(**arrays)
    out = oddconv.deform_conv2d(**arrays | {"x": arrays["x"].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)})
    assert out.transpose(0, 2, 3, 1).flags.c_contiguous
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mask", (2, 9, 2, 2)), ("mask", (2, 9, 7, 7)), ("mask", (2, 4, 5, 5)), ("offset", (2, 18, 3, 3)), ("bias", (1,))],
)
def test_a_wrong_shape_is_named_with_the_right_one(name, shape):
    arrays, _ = operands(0, size=(7, 7))
    with pytest.raises(ValueError, match=name) as error:
        oddconv.deform_conv2d(**arrays | {name: np.zeros(shape)})
    assert str(arrays[name].shape) in str(error.value)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"stride": 0}, ValueError),
        ({"stride": 1.0}, TypeError),
        ({"padding": (1, 1, 1)}, ValueError),
        ({"dilation": [9, 9]}, ValueError),
        ({"x": np.zeros((2, 4, 7, 9), int)}, TypeError),
        ({"weight": np.zeros((6, 4, 3, 3), np.float32)}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_arguments_are_named(change, error):
    arrays, _ = operands(0)
    oddconv.deform_conv2d(**arrays)
    with pytest.raises(error, match=next(iter(change))):
        oddconv.deform_conv2d(**arrays | change)
