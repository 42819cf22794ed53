"""Views and their gradients, against NumPy's bytes and PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import oddconv

DTYPES = ["bool", "int8", "uint16", "float16", "int32", ">f4", "float64", "complex128", "datetime64[s]", "S3", "object"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("strided", [True, False])
def test_views_share_memory_unless_the_option_is_off(dtype, strided):
    x = np.arange(12).astype(dtype).reshape(3, 4)
    with oddconv.options(use_stride_kernel=strided):
        pairs = [
            (oddconv.view_shape(x, (2, -1)), x.reshape(2, 6)),
            (oddconv.view_shape_grad(x, x.ravel(), (3, 4)), x.ravel()),
            (oddconv.as_strided(x, (2, 3), (1, 4), 1), x.T[1:3]),
        ]
        if dtype != "object":
            raw = np.frombuffer(x.tobytes(), "uint8").reshape(3, -1)
            pairs.append((oddconv.view_dtype(x, "uint8"), raw))
            pairs.append((oddconv.view_dtype_grad(x.view("uint8"), x, "uint8"), x))
    for view, expected in pairs:
        assert_array_equal(view, expected, strict=True)
        assert np.shares_memory(view, x) == strided


def test_writes_go_through_unless_the_input_is_read_only():
    x = np.zeros(4, "float32")
    oddconv.view_shape(x, (2, 2))[0, 0] = 1
    oddconv.view_dtype(x, "uint32")[1] = 0x40000000
    oddconv.as_strided(x, 1, 1, 3)[0] = 4
    assert x.tolist() == [1, 2, 0, 4]
    x.flags.writeable = False
    assert not oddconv.as_strided(x, 2, 2).flags.writeable


def test_strides_that_need_a_copy_are_refused_but_a_gradient_is_copied():
    x = np.arange(6, dtype="float32").reshape(3, 2).T
    for view in (lambda: oddconv.view_shape(x, 6), lambda: oddconv.view_dtype(x, "uint8")):
        with pytest.raises(ValueError, match="without a copy"):
            view()
    with pytest.raises(ValueError, match="without a copy"):
        oddconv.as_strided(np.arange(6)[::2], 2, 1)
    assert oddconv.view_shape_grad(x, np.empty(6), (2, 3)).tolist() == [0, 2, 4, 1, 3, 5]
    assert oddconv.view_dtype_grad(x, np.empty((2, 12), "uint8"), "float32").tobytes() == x.tobytes()
    assert np.shares_memory(oddconv.view_shape(x, (2, 1, 3)), x)
    assert np.shares_memory(oddconv.view_dtype(x, "int32"), x)


def test_a_wider_dtype_needs_whole_items():
    with pytest.raises(ValueError, match="multiple of 8 bytes"):
        oddconv.view_dtype(np.zeros((2, 3), "float32"), "float64")
    assert oddconv.view_dtype(np.zeros((2, 4), "float32"), "float64").shape == (2, 2)


def test_scalars_and_empty_arrays():
    assert oddconv.view_shape(np.ones(1), ()).shape == ()
    assert oddconv.view_shape(np.empty((0, 4)), (2, -1)).shape == (2, 0)
    assert oddconv.view_dtype(np.array(1, "float32"), "uint32") == 0x3F800000
    assert oddconv.view_dtype(np.empty((0, 4), "float32"), "float64").shape == (0, 2)
    assert oddconv.as_strided(np.empty(0), (0, 3), (5, 1)).shape == (0, 3)
    assert oddconv.as_strided_grad(np.array(2.0), np.array(7.0), (), ()) == 2


@pytest.mark.parametrize("shape", [(4,), (-1, -1), (0, 6), (-2, -3), (4, -1), (0, -1)])
def test_bad_shapes(shape):
    with pytest.raises(ValueError, match="must hold the 6 elements"):
        oddconv.view_shape(np.zeros(6), shape)


@pytest.mark.parametrize("dtype", [None, "object", "float7", "S"])
def test_bad_dtypes(dtype):
    with pytest.raises(TypeError, match="dtype must be"):
        oddconv.view_dtype(np.zeros(6), dtype)


@pytest.mark.parametrize("window", [((4, 4), (4, 1), 0), (2, 1, 5), (2, -1, 0), (2, 2**70, 0), (1, 1, 6)])
def test_a_window_past_the_storage_is_refused(window):
    with pytest.raises(ValueError, match="past the storage"):
        oddconv.as_strided(np.zeros(6), *window)


def test_bad_gradients():
    x = np.zeros(4, "float32")
    with pytest.raises(ValueError, match=r"grad must have shape \(2, 2\)"):
        oddconv.view_shape_grad(x, x, (2, 2))
    with pytest.raises(TypeError, match="grad must have the view's dtype"):
        oddconv.view_dtype_grad(x, x, "int32")


def test_overlapping_windows_sum_their_gradients():
    assert oddconv.as_strided_grad(np.ones((3, 2)), np.zeros(4), (3, 2), (1, 1)).tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("seed", range(12))
def test_as_strided_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((3, 4, 5)).transpose(rng.permutation(3))
    window = rng.integers(1, 5, 3).tolist(), rng.integers(0, 6, 3).tolist(), int(rng.integers(10))
    leaf, grad = torch.from_numpy(x).requires_grad_(), rng.standard_normal(window[0])
    expected = leaf.as_strided(*window)
    assert_array_equal(oddconv.as_strided(x, *window), expected.detach())
    expected.backward(torch.from_numpy(grad))
    assert_allclose(oddconv.as_strided_grad(grad, x, *window), leaf.grad, atol=1e-14)
