"""Helpers that any test may import as `tests.support`."""

from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared folder beside the checkout")


def assert_close(actual, expected, terms=1, dtype=None, message=""):
    """Compare with a float64 answer, allowing what summing `terms` products and storing the sum can lose.

    Sums run in at least float32, and their error grows with the root of their length.
    """
    assert actual.shape == expected.shape
    stored = np.dtype(dtype or actual.dtype)
    summed = np.promote_types(stored, np.float32)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = (np.finfo(stored).eps + 4 * np.sqrt(terms) * np.finfo(summed).eps) * scale
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance, err_msg=message)


# For a test that takes the `family` of GPU kernels.
slow_in_the_interpreter = pytest.mark.parametrize(
    "family", ["torch", pytest.param("triton", marks=pytest.mark.triton_check)], indirect=True
)


def variant(*values):
    """A case that costs a compilation of its own, of what other cases have covered."""
    return pytest.param(*values, marks=pytest.mark.variants)
