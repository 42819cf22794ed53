"""Convolution and pooling against dense PyTorch at the active sites, and against finite differences."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import oddconv
from oddconv import sparse
from oddconv.kernels.cpu.runtime import buffers
from tests.sparse.tensors import assert_is_gradient, densified, random_coo
from tests.support import assert_close, variant


def draw(seed, rank):
    """A tensor, a weight, a bias and a window."""
    rng = np.random.default_rng([seed, rank])
    groups, inputs, outputs = rng.integers(1, 4, 3)
    window = {name: tuple(rng.integers(low, high, rank).tolist()) for name, low, high in WINDOW}
    x = random_coo(rng, (2, *rng.integers(5, 8, rank)), (groups * inputs,), 0.4 / rank, index_dtype=f"i{4 << seed % 2}")
    weight = rng.standard_normal((*rng.integers(1, 4, rank), inputs, groups * outputs))
    return rng, x, weight, rng.standard_normal(groups * outputs), window


WINDOW = [("stride", 1, 4), ("padding", 0, 2), ("dilation", 1, 3)]


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def at(dense, x):
    """The rows of a dense (N, C, *size) tensor at the sites of `x`."""
    return dense.movedim(1, -1)[tuple(torch.tensor(x.indices).long())]


def dense_conv(dense, weight, bias, transposed=False, **window):
    """PyTorch's convolution of (N, *size, C) by our weight layout, as (N, M, *size)."""
    rank, groups = dense.ndim - 2, dense.shape[-1] // weight.shape[-2]
    if transposed:
        filters = weight.unflatten(-1, (groups, -1)).permute(-2, -3, -1, *range(rank)).flatten(0, 1)
    else:
        filters = weight.permute(-1, -2, *range(rank))
    function = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    return function(dense.movedim(-1, 1), filters, bias, groups=groups, **window)


def occupancy(x):
    return torch.from_numpy(densified(x.with_values(np.ones((x.nnz, 1)))))


def reached(x, kernel, **window):
    """The sorted sites at which a tap meets one of `x`."""
    ones = torch.ones((*kernel, 1, 1), dtype=torch.float64)
    return dense_conv(occupancy(x), ones, None, **window)[:, 0].nonzero().T


def assert_matches_dense(rng, out, gradient, x, weight, bias, dense_layer):
    leaves = leaf(densified(x)), leaf(weight), leaf(bias)
    dense = dense_layer(*leaves)
    assert out.shape == dense.movedim(1, -1).shape
    assert out.indices.dtype == x.indices.dtype
    assert_allclose(out.values, at(dense, out).detach(), atol=1e-12)
    weights = rng.standard_normal(out.values.shape)
    at(dense, out).backward(torch.from_numpy(weights))
    grads = gradient(out.with_values(weights))
    assert_array_equal(grads.x.indices, x.indices)
    assert_allclose(grads.x.values, at(leaves[0].grad.movedim(-1, 1), x), atol=1e-12)
    assert_allclose(grads.weight, leaves[1].grad, atol=1e-12)
    assert_allclose(grads.bias, leaves[2].grad, atol=1e-12)


CASES = pytest.mark.parametrize(("seed", "rank"), list(itertools.product(range(6), [1, 2, 3])))


@CASES
def test_strided(seed, rank):
    rng, *inputs, window = draw(seed, rank)
    out = sparse.conv(*inputs, **window)
    assert_array_equal(out.indices, reached(inputs[0], inputs[1].shape[:-2], **window))
    assert_matches_dense(
        rng, out, lambda g: sparse.conv_grad(g, *inputs, **window), *inputs, lambda *a: dense_conv(*a, **window)
    )


@CASES
def test_submanifold_centres_on_tap_size_over_two(seed, rank):
    rng, *inputs, window = draw(seed, rank)
    out = sparse.conv(*inputs, subm=True, **window)
    assert_array_equal(out.indices, inputs[0].indices)
    axes = zip(inputs[1].shape[:-2][::-1], window["dilation"][::-1], strict=True)
    pads = [0, 0, *(side * d for k, d in axes for side in (k // 2, (k - 1) // 2))]

    def dense_layer(dense, weight, bias):
        return dense_conv(F.pad(dense, pads), weight, bias, dilation=window["dilation"])

    assert_matches_dense(rng, out, lambda g: sparse.conv_grad(g, *inputs, subm=True, **window), *inputs, dense_layer)


@CASES
def test_transposed(seed, rank):
    rng, *inputs, window = draw(seed, rank)
    window["output_padding"] = tuple(int(rng.integers(step)) for step in window["stride"])
    out = sparse.conv_transpose(*inputs, **window)
    assert_array_equal(out.indices, reached(inputs[0], inputs[1].shape[:-2], transposed=True, **window))

    def gradient(grad):
        return sparse.conv_transpose_grad(grad, *inputs, **window)

    assert_matches_dense(rng, out, gradient, *inputs, lambda *a: dense_conv(*a, transposed=True, **window))


@CASES
@pytest.mark.parametrize("more_sites", [False, True])
def test_inverse_returns_to_its_partners_input(seed, rank, more_sites):
    rng, fine, weight, bias, window = draw(seed, rank)
    x = sparse.relu(sparse.avg_pool(fine, weight.shape[:-2], key="down", **window))
    if more_sites:
        x = sparse.add(random_coo(rng, x.shape[:-1], x.shape[-1:], index_dtype=x.indices.dtype), x)
    out = sparse.inverse_conv(x, weight, bias, key="down")
    assert_array_equal(out.indices, fine.indices)
    axes = zip(fine.shape[1:-1], weight.shape[:-2], *window.values(), strict=True)
    window["output_padding"] = tuple((n + 2 * p - (k - 1) * d - 1) % s for n, k, s, p, d in axes)

    def gradient(grad):
        return sparse.inverse_conv_grad(grad, x, weight, bias, key="down")

    assert_matches_dense(rng, out, gradient, x, weight, bias, lambda *a: dense_conv(*a, transposed=True, **window))


def test_four_axes_are_a_sum_of_three_axis_convolutions():
    rng, x, weight, bias, window = draw(1, 4)
    window["padding"] = (0, *window["padding"][1:])
    (stride, _, dilation), rest = zip(*((name[0], name[1:]) for name in window.values()), strict=True)
    rest = dict(zip(window, rest, strict=True))

    def dense_layer(dense, weight, bias):
        def plane(start):
            return sum(dense_conv(dense[:, start + k * dilation], taps, None, **rest) for k, taps in enumerate(weight))

        starts = range(0, dense.shape[1] - (len(weight) - 1) * dilation, stride)
        return torch.stack([plane(start) for start in starts], 2) + bias.view(-1, 1, 1, 1, 1)

    out, inputs = sparse.conv(x, weight, bias, **window), (x, weight, bias)
    assert out.nnz
    assert_matches_dense(rng, out, lambda g: sparse.conv_grad(g, *inputs, **window), *inputs, dense_layer)


@CASES
def test_pooling_sees_stored_sites_only(seed, rank):
    _, x, weight, _, window = draw(seed, rank)
    kernel, channels = weight.shape[:-2], x.shape[-1]
    dense, occupied = torch.from_numpy(densified(x)), occupancy(x)
    largest, mean = sparse.max_pool(x, kernel, **window), sparse.avg_pool(x, kernel, **window)
    assert_array_equal(largest.indices, reached(x, kernel, **window))
    ones = torch.ones((*kernel, 1, channels), dtype=torch.float64)
    expected = dense_conv(dense, ones, None, **window) / dense_conv(occupied, ones, None, **window)
    assert_allclose(mean.values, at(expected, mean), atol=1e-14)
    pads = np.repeat(window["padding"][::-1], 2).tolist()
    padded = F.pad(dense.where(occupied > 0, -torch.inf).movedim(-1, 1), pads, value=-torch.inf)
    expected = getattr(F, f"max_pool{rank}d")(padded, kernel, window["stride"], 0, window["dilation"])
    assert_array_equal(largest.values, at(expected, largest))


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "conv", "conv_transpose"])
def test_gradients_match_finite_differences(name, rank):
    rng, x, weight, _, window = draw(7, rank)
    second = weight.shape[:-2] if name.endswith("pool") else weight

    def layer(tensor):
        return getattr(sparse, name)(tensor, second, **window)

    weights = rng.standard_normal(layer(x).values.shape)
    grad = getattr(sparse, f"{name}_grad")(weights, x, second, **window)
    assert_is_gradient(getattr(grad, "x", grad), layer, x, weights, rng)


@pytest.mark.parametrize("dtype", [variant("float16"), "float32"])
@pytest.mark.parametrize(("channels", "groups"), [(5, 1), (18, 1), (16, 4)])
def test_narrow_dtypes_and_awkward_widths(dtype, channels, groups):
    rng = np.random.default_rng(0)
    x = random_coo(rng, (1, 6, 6, 6), (channels,), dtype=dtype)
    weight, bias = (
        rng.standard_normal((channels, channels // groups, 3, 3, 3)).astype(dtype).T,
        np.ones(channels, dtype),
    )
    out = sparse.conv3d(x, weight, bias, subm=True)
    wide = (torch.from_numpy(array.astype("float64")) for array in (densified(x), weight, bias))
    assert_close(out.values, at(dense_conv(*wide, padding=1), out).numpy(), terms=27 * channels)
    grads = sparse.conv3d_grad(out, x, weight, bias, subm=True)
    assert {out.dtype, *(grad.dtype for grad in grads)} == {np.dtype(dtype)}


def test_rulebook_lists_the_pairs_that_the_convolution_multiplies():
    _, x, weight, _, window = draw(2, 3)
    weight = np.random.default_rng(0).standard_normal((*weight.shape[:3], x.shape[-1], 2))
    out, (pairs, counter) = sparse.conv3d(x, weight, **window), sparse.rulebook(x, weight.shape[:3], **window)
    expected, taps = np.zeros(out.values.shape), weight.reshape(-1, *weight.shape[3:])
    for tap, source, target in pairs.T:
        expected[target] += x.values[source] @ taps[tap]
    assert_allclose(out.values, expected, atol=1e-12)
    assert pairs.T.tolist() == sorted(pairs.T.tolist())
    assert_array_equal(counter, np.bincount(pairs[0], minlength=len(taps)))


@pytest.mark.parametrize(("kernel", "groups", "extra"), [((3, 3, 3), 1, 0), ((4, 2, 3), 2, 1), ((20,), 3, 5)])
def test_a_transposed_layer_whose_kernel_is_its_stride(kernel, groups, extra):
    rng, window = np.random.default_rng(0), {"stride": kernel, "output_padding": extra}
    x = random_coo(rng, (2, *[4] * len(kernel)), (2 * groups,), index_dtype="int32")
    weight, bias = rng.standard_normal((*kernel, 2, 3 * groups)), rng.standard_normal(3 * groups)
    out = sparse.conv_transpose(x, weight, bias, **window)
    assert_array_equal(out.indices, reached(x, kernel, transposed=True, **window))

    def gradient(grad):
        return sparse.conv_transpose_grad(grad, x, weight, bias, **window)

    assert_matches_dense(rng, out, gradient, x, weight, bias, partial(dense_conv, transposed=True, **window))


def test_such_a_layer_holds_no_table_of_taps_by_outputs():
    x = random_coo(np.random.default_rng(0), (1, 10, 10, 10), (16,), 0.5, "float32")
    weight = np.ones((8, 8, 8, 16, 16), "float32")
    sparse.conv_transpose(sparse.coalesce(x), weight, stride=8)
    buffers.release()
    tracemalloc.start()
    try:
        with oddconv.options(threads=2):
            out = sparse.conv_transpose(x, weight, stride=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * out.values.nbytes  # the table alone would be 32 times the output
