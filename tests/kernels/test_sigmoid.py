"""The compiled sigmoid, against NumPy's exponential in extended precision."""

import numpy as np
import pytest

from oddconv.kernels.cpu.simd.sigmoid import sigmoid


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 87), ("float64", 708)])
def test_it_is_within_a_few_ulp(dtype, reach):
    x = np.concatenate([np.linspace(-reach, reach, 20_001), np.random.default_rng(0).normal(0, 3, 20_000)], dtype=dtype)
    exact = 1 / (1 + np.exp(-x.astype(np.longdouble)))
    assert (abs(sigmoid(x) - exact) <= 4 * np.spacing(exact.astype(dtype))).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_extremes(dtype):
    largest = np.finfo(dtype).max
    x = np.array([-np.inf, -largest, -800, -0.0, 0, 800, largest, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(sigmoid(x), [0, 0, 0, 0.5, 0.5, 1, 1, 1, np.nan])
    assert x[0] == -np.inf
