"""Sparse layers with which Paddle does not compute what their settings say are refused."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oddconv import call, sparse

X = sparse.from_dense(np.arange(1.0, 28).reshape(1, 3, 3, 3, 1), 4)


def convolve(x, taps, **attrs):
    return call("sparse_conv3d", {"x": x, "kernel": np.ones((*taps, 1, 1))}, {"subm": True, **attrs})["out"]


@pytest.mark.parametrize("op", ["sparse_conv3d", "sparse_conv3d_grad"])
@pytest.mark.parametrize(("taps", "dilations"), [((3, 3, 3), 2), ((3, 3, 3), [1, 1, 2]), ((3, 2, 3), 1)])
def test_a_dilated_or_even_submanifold_layer(op, taps, dilations):
    inputs = {"x": X, "kernel": np.ones((*taps, 1, 1)), "out_grad": X if op.endswith("grad") else None}
    with pytest.raises(ValueError, match=r"loses sites.*oddconv\.sparse\.conv"):
        call(op, inputs, {"subm": True, "dilations": dilations})


def test_dilation_along_one_tap_is_harmless():
    assert_array_equal(convolve(X, (1, 3, 3), dilations=[2, 1, 1]).values, convolve(X, (1, 3, 3)).values)


def test_paddings_for_each_end_must_agree_with_paddles_reading():
    assert convolve(X, (1, 1, 1), subm=False, paddings=[1] * 6).shape == (1, 5, 5, 5, 1)
    with pytest.raises(ValueError, match=r"Paddle would pad both ends by \[0, 0, 1\]"):
        convolve(X, (1, 1, 1), subm=False, paddings=[0, 0, 1, 1, 2, 2])
    with pytest.raises(ValueError, match="Paddle would pad both ends"):
        call("sparse_maxpool", {"x": X}, {"kernel_sizes": 2, "paddings": [0, 1, 0, 1, 0, 1]})


def test_a_key_serves_one_kernel_on_one_set_of_sites():
    first = sparse.relu(convolve(X, (1, 3, 3), key="a"))
    for same in (first, pickle.loads(pickle.dumps(first))):
        assert_array_equal(convolve(same, (1, 3, 3), key="a").values, convolve(first, (1, 3, 3)).values)
    assert_array_equal(convolve(X, (3, 1, 3), key="a").values, convolve(X, (3, 1, 3)).values)  # another branch
    moved = convolve(first, (2, 2, 2), subm=False, key="b")
    for x, taps, key in ((first, (3, 1, 3), "a"), (moved, (1, 3, 3), "a"), (moved, (1, 3, 3), "b")):
        with pytest.raises(ValueError, match=f"key='{key}' is also that of an earlier layer"):
            convolve(x, taps, key=key)
