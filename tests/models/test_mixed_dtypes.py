"""Nodes whose operands differ in dtype."""

import numpy as np
import pytest

import oddconv
from tests.models.graphs import save

ADD = """(int32[?, 2] a, float16[?, 1] x, int64[?, 2] b, float[?, 1] y) => (int32[?, 2] sites, float16[?, 1] z) {
    sites, z = oddconv.SparseAdd(a, x, b, y)
}"""


def test_a_sparse_sum_narrows_only_its_result(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.models.graphs.DOMAINS", ("oddconv",))
    model = oddconv.load(save(tmp_path, ADD))
    inputs = {
        "a": np.int32([[0, 1]]),
        "x": np.float16([[-60_000]]),
        "b": np.int64([[0, 1]]),
        "y": np.float32([[70_000]]),
    }
    np.testing.assert_array_equal(model.run(inputs)["z"], np.float16([[10_000]]), strict=True)
    with pytest.raises(ValueError, match="does not fit the first tensor's int32"):
        model.run({**inputs, "b": np.int64([[0, 2**32 + 1]])})
