"""COO and CSR: construction, conversion and exchange, against loops, SciPy and PyTorch."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

from oddconv import sparse
from oddconv.base.grouping import group_keys
from tests.sparse.tensors import assert_is_gradient, densified, points, random_coo

SHAPES = [((9,), ()), ((5, 6), ()), ((7,), (2, 3)), ((2, 3, 4, 5), (3,)), ((2, 2, 3, 2, 2, 3), (1, 2))]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("grid", "row_shape"), SHAPES)
@pytest.mark.parametrize("repeats", [0, 5, 900])
def test_coalesce_and_to_dense_match_pytorch(rng, grid, row_shape, repeats):
    x = random_coo(rng, grid, row_shape, fill=0.6, repeats=repeats)
    expected = torch.sparse_coo_tensor(x.indices.copy(), x.values, x.shape, check_invariants=True).coalesce()
    merged = sparse.coalesce(x)
    assert_array_equal(merged.indices, expected.indices())
    assert_allclose(merged.values, expected.values(), atol=1e-12)
    assert_allclose(x.to_dense(), expected.to_dense(), atol=1e-12)


@pytest.mark.parametrize(("grid", "row_shape"), SHAPES)
def test_from_dense_matches_pytorch(rng, grid, row_shape):
    dense = densified(sparse.relu(random_coo(rng, grid, row_shape, fill=0.7)))
    expected, x = torch.from_numpy(dense).to_sparse(len(grid)), sparse.from_dense(dense, len(grid))
    assert_array_equal(x.indices, expected.indices())
    assert_array_equal(x.values, expected.values())
    weights = rng.standard_normal(x.values.shape)
    assert_array_equal(sparse.from_dense_grad(weights, dense, len(grid)), densified(x.with_values(weights)))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex64"])
def test_every_numeric_dtype_survives(dtype):
    x = sparse.coo_tensor([[2, 0, 2]], np.array([1, 1, 1], dtype), (3,))
    dense = x.to_dense()
    assert dense.dtype == sparse.from_dense(dense).dtype == sparse.add(x, x).dtype == dtype
    assert_array_equal(dense, np.array([1, 0, 2]).astype(dtype))


def test_float16_duplicates_are_summed_in_float32():
    x = sparse.coo_tensor(np.zeros((1, 4096), int), np.ones((4096, 2), "float16"), (1, 2))
    assert x.to_dense().tolist() == [[4096, 4096]]


def test_keys_too_wide_to_pack_still_sort_stably():
    groups = group_keys(np.array([2**62, 5, 2**62, 0]))
    assert groups.order.tolist() == [3, 1, 0, 2]
    assert groups.of_row.tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize("name", ["values", "to_dense", "coalesce", "to_csr"])
def test_gradients_match_finite_differences(rng, name):
    x, function = random_coo(rng, (2, 4, 5), repeats=6), getattr(sparse, name)
    out = function(x)
    weights = rng.standard_normal(getattr(out, "values", out).shape)
    assert_is_gradient(getattr(sparse, f"{name}_grad")(weights, x), function, x, weights, rng)


def test_a_sparse_gradient_is_matched_by_site():
    grad = sparse.coo_tensor([[4, 3, 0, 0]], [40.0, 30.0, 1.0, 2.0], (6,))
    assert sparse.coo_tensor_grad(grad, [[5, 0, 4]], np.ones(3), (6,)).values.tolist() == [0, 3, 40]


def test_construction_keeps_order_and_index_dtype_and_shares_values():
    values = np.ones((2, 3))
    x = sparse.coo_tensor(np.array([[2, 0], [1, 1]], "int32"), values)
    assert (x.shape, x.nnz, x.sparse_dim, x.indices.dtype) == ((3, 2, 3), 2, 2, "int32")
    assert sparse.indices(x).tolist() == [[2, 0], [1, 1]]
    assert sparse.values(x) is values
    assert sparse.coo_tensor(np.array([[1]], "uint8"), [1.0]).indices.dtype == "int64"
    assert sparse.coo_tensor([[], []], np.empty((0, 3)), (2, 2, 3)).to_dense().shape == (2, 2, 3)


@pytest.mark.parametrize("order", ["C", "F"])
def test_later_writes_to_the_callers_indices_change_nothing(order):
    indices = np.array([[0, 1], [2, 3]], order=order)
    x = sparse.coo_tensor(indices, [1.0, 2.0], (4, 4))
    indices += 100
    for tensor in (x, sparse.coalesce(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert tensor.indices.tolist() == [[0, 1], [2, 3]]
        with pytest.raises(ValueError, match="read-only"):
            tensor.indices[0, 0] = 3


def test_later_writes_to_the_callers_csr_arrays_change_nothing():
    crows, cols = np.array([0, 1, 2]), np.array([1, 0])
    x = sparse.csr_tensor(crows, cols, [1.0, 2.0], (2, 2))
    crows[:], cols[:] = 9, 9
    assert x.to_dense().tolist() == [[0, 1], [2, 0]]
    assert x.crows.tolist() == [0, 1, 2]
    for tensor in (x, copy.deepcopy(x)):
        assert not tensor.crows.flags.writeable
        assert not tensor.cols.flags.writeable


@pytest.mark.parametrize("site", [(0, 0, 0, -1), (0, 0, 0, 4), (1, 0, 0, 0)])
def test_a_site_outside_the_grid_is_named(site):
    with pytest.raises(ValueError, match=r"indices: row 1 is \(.*outside"):
        points((0, 1, 1, 1), site)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "values must have one row for each of the 3 sites", (np.zeros((4, 3), int), np.ones((2, 1)))),
        (ValueError, "transpose the indices", (np.zeros((3, 4), int), np.ones((3, 1)))),
        (ValueError, "indices must have shape", ([0, 1], [1.0, 2.0])),
        (TypeError, "indices must be integers", ([[0.5]], [1.0])),
        (TypeError, "values must be an array of numbers", ([[0]], ["a"])),
        (ValueError, "shape must be 1 sizes", ([[0]], [[1.0, 2.0]], (3, 3))),
        (ValueError, "shape must be sizes from 0", ([[0]], [1.0], (-1,))),
        (ValueError, "row 0 is", ([[-3]], [1.0])),
    ],
)
def test_bad_coo_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        sparse.coo_tensor(*arguments)


def test_a_dense_array_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="GiB"):
        points((0, 0, 0, 0), grid=(1, 10**5, 10**5, 10**5)).to_dense()


def test_a_grid_too_large_for_keys_is_refused():
    with pytest.raises(ValueError, match="64-bit keys"):
        sparse.coalesce(points((0, 0, 0, 0), grid=(1, 2**22, 2**22, 2**22)))


def test_arrays_and_tensors_are_not_mistaken_for_each_other():
    x = points((0, 0, 0, 0))
    with pytest.raises(TypeError, match="to_dense"):
        np.asarray(x)
    for function in (sparse.relu, sparse.coalesce, sparse.to_dense, sparse.values, sparse.indices):
        with pytest.raises(ValueError, match="x=dense"):
            function(np.ones(3))
    with pytest.raises(ValueError, match="one row for each of 1 sites"):
        x.with_values(np.ones((2, 1)))


def test_csr_matches_scipy(rng):
    dense = densified(random_coo(rng, (6, 7)))
    expected = scipy.sparse.csr_array(dense)
    built = sparse.csr_tensor(expected.indptr, expected.indices, expected.data, dense.shape)
    for x in (built, sparse.from_dense(dense, layout="csr"), sparse.to_csr(sparse.from_dense(dense))):
        assert_array_equal(x.crows, expected.indptr)
        assert_array_equal(x.cols, expected.indices)
        assert_array_equal(x.values, expected.data)
        assert_array_equal(densified(sparse.to_coo(x)), dense)
    assert built.cols.dtype == built.crows.dtype == expected.indices.dtype


def test_batched_csr_lists_its_matrices_end_to_end(rng):
    dense = densified(random_coo(rng, (4, 3, 5)))
    dense[1] = 0
    parts = [scipy.sparse.csr_array(matrix) for matrix in dense]
    arrays = [np.concatenate([getattr(part, name) for part in parts]) for name in ("indptr", "indices", "data")]
    assert_array_equal(sparse.csr_tensor(*arrays, dense.shape).to_dense(), dense)
    x = sparse.from_dense(dense, layout="csr")
    for found, expected in zip((x.crows, x.cols, x.values), arrays, strict=True):
        assert_array_equal(found, expected)


def test_batched_csr_may_be_stacked_as_in_pytorch():
    arrays = [[0, 1, 2], [0, 2, 2]], [[1, 0], [0, 1]], [[1.0, 2.0], [3.0, 4.0]], (2, 2, 2)
    assert sparse.csr_tensor(*arrays).to_dense().tolist() == [[[0, 1], [2, 0]], [[3, 4], [0, 0]]]
    assert sparse.csr_tensor_grad(np.arange(4.0), *arrays).values.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 2), (2, 2)])
def test_empty_csr(shape):
    x = sparse.from_dense(np.zeros(shape), layout="csr")
    assert sparse.csr_tensor(x.crows, x.cols, x.values, shape).to_dense().shape == shape


@pytest.mark.parametrize(
    ("message", "crows", "cols", "shape"),
    [
        ("crows must have shape", [0, 2], [0, 1], (2, 2)),
        ("crows must start at 0", [1, 1, 2], [0, 1], (2, 2)),
        ("never decrease", [0, 3, 2], [0, 1], (2, 2)),
        ("cols must have shape", [0, 1, 10**12], [0, 1], (2, 2)),
        (r"row 1 is \(1, 2\), outside", [0, 1, 2], [0, 2], (2, 2)),
        ("values must have shape", [0, 1, 1], [0], (2, 2)),
        ("shape must be", [0, 1, 2], [0, 1], (2,)),
    ],
)
def test_bad_csr_arguments(message, crows, cols, shape):
    with pytest.raises(ValueError, match=message):
        sparse.csr_tensor(crows, cols, [1.0, 2.0], shape)


def test_bad_conversions():
    with pytest.raises(ValueError, match="CSR holds a matrix"):
        sparse.to_csr(points((0, 0, 0, 0)))
    with pytest.raises(ValueError, match="sparse_dim must be from 1 to the 2 axes"):
        sparse.from_dense(np.ones((2, 2)), 3)
    with pytest.raises(ValueError, match="layout must be"):
        sparse.from_dense(np.ones((2, 2)), layout="csc")
    with pytest.raises(TypeError, match="from_dense"):
        sparse.to_coo(np.ones((2, 2)))


@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix", "coo_array", "csc_matrix", "lil_array"])
def test_scipy_round_trip(rng, kind):
    dense = densified(random_coo(rng, (6, 7)))
    matrix = getattr(scipy.sparse, kind)(dense)
    x = sparse.from_scipy(matrix)
    back = sparse.to_scipy(x)
    assert x.layout == back.format == ("csr" if kind.startswith("csr") else "coo")
    assert not np.shares_memory(back.data, x.values)
    assert_array_equal(x.to_dense(), dense)
    assert_array_equal(back.toarray(), dense)


def test_scipy_gets_dense_axes_and_batches_as_coo(rng):
    for x in (random_coo(rng, (3, 4), (2, 3), repeats=2), sparse.to_csr(random_coo(rng, (2, 3, 4)))):
        assert_allclose(sparse.to_scipy(x).toarray(), x.to_dense())
        assert_allclose(sparse.from_scipy(sparse.to_scipy(x)).to_dense(), x.to_dense())
