"""Tensors and checks that the sparse tests share."""

import math

import numpy as np

from oddconv import sparse


def random_coo(rng, grid, row_shape=(), fill=0.3, dtype="float64", index_dtype="int64", repeats=0):
    """Shuffled sites, `repeats` of them stored again."""
    cells = rng.permutation(math.prod(grid))[: max(1, round(fill * math.prod(grid)))]
    cells = np.append(cells, rng.choice(cells, repeats))
    values = rng.standard_normal((len(cells), *row_shape)).astype(dtype)
    return sparse.coo_tensor(np.array(np.unravel_index(cells, grid), index_dtype), values, (*grid, *row_shape))


def points(*sites, values=(1, 10, 100), grid=(1, 4, 4, 4), index_dtype="int64"):
    """A tensor of one channel, from sites (batch, z, y, x)."""
    features = np.array(values[: len(sites)], "float32").reshape(-1, 1)
    return sparse.coo_tensor(np.array(sites, index_dtype).reshape(-1, len(grid)).T, features, (*grid, 1))


def densified(x):
    """The dense array, by a loop that shares nothing with the package."""
    dense = np.zeros(x.shape, x.dtype)
    for site, row in zip(x.indices.T, x.values, strict=True):
        dense[tuple(site)] += row
    return dense


def values_of(x):
    return getattr(x, "values", x)


def assert_is_gradient(claimed, function, argument, weights, rng):
    """Compare the gradient of sum(function(argument) * weights) with central differences in random directions."""
    start = values_of(argument)
    assert values_of(claimed).shape == start.shape

    def loss(moved):
        return np.sum(values_of(function(moved if start is argument else argument.with_values(moved))) * weights)

    for direction in rng.standard_normal((2, *start.shape)):
        slope = (loss(start + 1e-7 * direction) - loss(start - 1e-7 * direction)) / 2e-7
        np.testing.assert_allclose(np.sum(values_of(claimed) * direction), slope, rtol=1e-6, atol=1e-6)
