"""A `CooTensor` and a `CsrTensor` that a release pickled keep opening. Each folder is named after its release."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

import oddconv


@pytest.mark.parametrize("release", ["c195d61", "a45b488"])
@pytest.mark.skipif(Version(np.__version__) < Version("2"), reason="the arrays were pickled by NumPy 2")
def test_pickled_arrays_keep_their_way_back(release):
    saved = pickle.loads((Path(__file__).parent / release / "tensors.pickle").read_bytes())
    restored = oddconv.sparse.inverse_conv(saved["coo"], saved["weight"], key="step")
    np.testing.assert_allclose(oddconv.sparse.to_dense(restored), saved["restored"], rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(oddconv.sparse.to_dense(saved["csr"]), saved["matrix"])
