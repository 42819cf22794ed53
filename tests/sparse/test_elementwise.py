"""ReLU, addition and batch normalisation, against dense NumPy, PyTorch and finite differences."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from oddconv import sparse
from tests.sparse.tensors import assert_is_gradient, densified, random_coo
from tests.support import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_relu_keeps_every_site_and_a_nan():
    x = sparse.coo_tensor([[3, 1, 0, 2]], np.array([-1, 0, 2, np.nan], "float32"), (4,))
    assert_array_equal(sparse.relu(x).values, [0, 0, 2, np.nan])
    assert_array_equal(sparse.relu(x).indices, x.indices)
    assert sparse.relu_grad(np.array([np.inf, np.nan, -5, 1], "float32"), x).values.tolist() == [0, 0, -5, 0]
    with pytest.raises(TypeError, match="real values"):
        sparse.relu(x.with_values(x.values * 1j))


def test_add_on_equal_indices_keeps_their_order(rng):
    x = random_coo(rng, (4, 5), (3,))
    out = sparse.add(x, sparse.coo_tensor(x.indices, x.values * 2, x.shape))
    assert_array_equal(out.indices, x.indices)
    assert_allclose(out.values, x.values * 3)


def test_add_on_different_indices_gives_the_sorted_union_with_zero_sums():
    x = sparse.coo_tensor(np.array([[4, 1]], "int32"), [1.0, 2.0], (6,))
    out = sparse.add(x, sparse.coo_tensor([[4, 0]], [-1.0, 5.0], (6,)))
    assert (out.indices.tolist(), out.values.tolist()) == ([[0, 1, 4]], [5, 2, 0])


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("same_sites", [False, True])
def test_sparse_add_and_its_gradients(rng, layout, same_sites):
    x, y = (random_coo(rng, (3, 9, 11), fill=0.6, repeats=3) for _ in range(2))
    y = x.with_values(y.values) if same_sites else y
    expected = densified(x) + densified(y)
    if layout == "csr":
        x, y = sparse.to_csr(x), sparse.to_csr(y)
    out = sparse.add(x, y)
    assert out.layout == layout
    assert_allclose(out.to_dense(), expected, atol=1e-14)
    weights = rng.standard_normal(out.nnz)
    grads = sparse.add_grad(weights, x, y)
    assert_is_gradient(grads.x, lambda t: sparse.add(t, y), x, weights, rng)
    assert_is_gradient(grads.y, lambda t: sparse.add(x, t), y, weights, rng)
    assert not np.shares_memory(grads.x.values, grads.y.values)
    assert sparse.add_grad(weights, x, y, wrt="y").x is None


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (4, 5, 2, 3), (5, 1, 3), (4, 1, 1, 1)])
def test_a_dense_addend_is_read_at_the_stored_sites(rng, shape):
    x, y = random_coo(rng, (4, 5), (2, 3), repeats=2), rng.standard_normal(shape)
    out = sparse.add(x, y)
    assert_array_equal(out.indices, x.indices)
    assert_array_equal(out.values, x.values + np.broadcast_to(y, x.shape)[tuple(x.indices)])
    weights = rng.standard_normal(out.values.shape)
    grads = sparse.add_grad(weights, x, y)
    assert_array_equal(grads.x.values, weights)
    assert_is_gradient(grads.y, lambda a: sparse.add(x, a), y, weights, rng)


def test_a_dense_addend_takes_the_tensors_dtype(rng):
    assert sparse.add(random_coo(rng, (4,), (3,), dtype="float32"), np.ones(3)).dtype == "float32"


def test_bad_addends(rng):
    x = random_coo(rng, (4, 5))
    for error, message, y in [
        (ValueError, "must broadcast", np.ones(4)),
        (ValueError, "must broadcast", np.ones((1, 4, 5))),
        (TypeError, "complex128", 1j),
        (ValueError, "y must have the shape of x", random_coo(rng, (4, 6))),
        (ValueError, "y must have the shape of x", random_coo(rng, (4,), (5,))),
        (TypeError, "y is float32 but x is float64", random_coo(rng, (4, 5), dtype="float32")),
        (ValueError, "add_coo_coo.*add_coo_dense", sparse.to_csr(x)),
    ]:
        with pytest.raises(error, match=message):
            sparse.add(x, y)


def vectors(rng, channels, dtype="float64"):
    scale, bias, mean, root = rng.standard_normal((4, channels)).astype(dtype)
    return {"scale": scale, "bias": bias, "mean": mean, "variance": root**2 + 0.5}


@pytest.mark.parametrize(
    ("is_test", "use_global", "trainable", "relu"), list(itertools.product([False, True], repeat=4))
)
@pytest.mark.parametrize(("rows", "channels"), [(7, 3), (2500, 18)])
def test_batch_norm_matches_pytorch(rng, is_test, use_global, trainable, relu, rows, channels):
    x, given = random_coo(rng, (rows,), (channels,), fill=1), vectors(rng, channels)
    attrs = {"is_test": is_test, "use_global_stats": use_global, "trainable_statistics": trainable}
    attrs.update(momentum=0.8, epsilon=1e-3, fuse_with_relu=relu)
    before = {name: vector.copy() for name, vector in given.items()}
    result, weights = sparse.batch_norm(x, **given, **attrs), rng.standard_normal(x.values.shape)
    grads = sparse.batch_norm_grad(weights, x, **given, **attrs)

    training = not (use_global or (is_test and not trainable))
    leaves = [torch.tensor(a, requires_grad=True) for a in (x.values, given["scale"], given["bias"])]
    mean, variance = torch.tensor(given["mean"]), torch.tensor(given["variance"])
    y = torch.nn.functional.batch_norm(leaves[0], mean, variance, *leaves[1:], training, 1 - 0.8, 1e-3)
    y = y.relu() if relu else y
    y.backward(torch.from_numpy(weights))
    assert_allclose(result.y.values, y.detach(), atol=1e-12)
    for found, leaf in zip((grads.x.values, grads.scale, grads.bias), leaves, strict=True):
        assert_allclose(found, leaf.grad, atol=1e-10)
    used = x.values.var(0) if training else given["variance"]  # biased, unlike PyTorch's running variance
    assert_allclose(result.mean_out, mean)
    assert_allclose(result.variance_out, 0.8 * given["variance"] + 0.2 * used)
    assert_allclose(result.saved_mean, x.values.mean(0) if training else given["mean"])
    assert_allclose(result.saved_variance, (used + 1e-3) ** -0.5)
    assert_array_equal(result.reserve_space, y.detach().numpy() > 0 if relu else [])
    for name, vector in given.items():
        assert_array_equal(vector, before[name])
        assert not any(np.shares_memory(vector, output) for output in result[1:])


@pytest.mark.parametrize(("dtype", "level"), [("float32", 0), ("float32", 3000), ("float16", 300)])
def test_batch_statistics_keep_their_precision(rng, dtype, level):
    values = (rng.standard_normal((200_000, 4)) + level).astype(dtype)
    x, exact = sparse.coo_tensor(np.arange(len(values))[None], values), values.astype("float64")
    result = sparse.batch_norm(x, **vectors(rng, 4, "float32"))
    assert (result.y.dtype, result.mean_out.dtype) == (dtype, "float32")
    assert_allclose(result.saved_mean, exact.mean(0), rtol=2e-7, atol=1e-7)
    assert_close(result.saved_variance, (exact.var(0) + 1e-5) ** -0.5)


def test_batch_norm_of_no_sites_leaves_the_statistics(rng):
    x, given = sparse.coo_tensor([[]], np.empty((0, 3)), (5, 3)), vectors(rng, 3)
    result, grads = sparse.batch_norm(x, **given), sparse.batch_norm_grad(x, x, **given, wrt=["x", "scale"])
    assert result.y.nnz == grads.x.nnz == 0
    assert_array_equal(result.variance_out, given["variance"])
    assert (grads.scale.tolist(), grads.bias) == ([0, 0, 0], None)


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (ValueError, {"data_layout": "NCHW"}),
        (ValueError, {"momentum": 1.5}),
        (ValueError, {"epsilon": float("nan")}),
        (ValueError, {"scale": np.ones(4)}),
        (ValueError, {"variance": -np.ones(3)}),
        (TypeError, {"mean": None}),
        (TypeError, {"bias": np.ones(3) * 1j}),
    ],
)
def test_bad_batch_norm_arguments_are_named(rng, error, change):
    with pytest.raises(error, match=next(iter(change))):
        sparse.batch_norm(random_coo(rng, (9,), (3,)), **vectors(rng, 3) | change)
