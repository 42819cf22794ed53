"""The functions that clients call on plain features, against PyTorch's dense ones."""

import pytest
import torch

from oddconv.torch import minkowski as ME
from tests.minkowski.nets import cloud

# Unsorted, with a pair that repeats and a row that has none.
ROWS, COLS, SIZE = torch.tensor([3, 0, 3, 1, 3, 0]), torch.tensor([4, 2, 0, 2, 4, 1]), torch.Size([4, 5])
VALS = torch.tensor([0.5, -1, 2, 3, 0.25, 4], dtype=torch.float64)


def matrix(vals):
    return torch.zeros(SIZE, dtype=vals.dtype).index_put((ROWS, COLS), vals, accumulate=True)


def assert_same_with_gradient(function, expected, rows=SIZE[1]):
    torch.manual_seed(0)
    mat = torch.randn(rows, 3, dtype=torch.float64, requires_grad=True)
    ours, theirs = function(mat), expected(mat)
    torch.testing.assert_close(ours, theirs)
    gradient = torch.randn_like(theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, mat, gradient), torch.autograd.grad(theirs, mat, gradient))


@pytest.mark.parametrize("product", [ME.spmm, ME.MinkowskiSPMMFunction.apply, ME.MinkowskiSPMMFunction().apply])
@pytest.mark.parametrize("vals", [VALS, VALS[:, None]])
def test_the_product(product, vals):
    assert_same_with_gradient(lambda mat: product(ROWS.int(), COLS, vals, SIZE, mat), matrix(VALS).matmul)


def test_indices_may_be_whole_floats():
    assert_same_with_gradient(lambda mat: ME.spmm(ROWS.float(), COLS.double(), VALS, SIZE, mat), matrix(VALS).matmul)


def test_the_average():
    shares = torch.nn.functional.normalize(matrix(torch.ones_like(VALS)), p=1)
    assert_same_with_gradient(lambda mat: ME.MinkowskiSPMMAverageFunction.apply(ROWS, COLS, SIZE, mat), shares.matmul)


def test_the_maximum_of_negative_values():
    def expected(mat):
        return torch.stack([mat[[1, 2]].amax(0), mat[2], torch.zeros_like(mat[0]), mat[[0, 4]].amax(0)])

    pool = ME.MinkowskiDirectMaxPoolingFunction.apply
    assert_same_with_gradient(lambda mat: pool(COLS, ROWS, mat - 9, SIZE[0]), lambda mat: expected(mat - 9))


def test_no_pairs():
    none, mat = ROWS[:0], torch.ones(5, 3)
    for out in (
        ME.spmm(none, none, torch.ones(0), SIZE, mat),
        ME.MinkowskiSPMMAverageFunction.apply(none, none, SIZE, mat),
        ME.MinkowskiDirectMaxPoolingFunction.apply(none, none, mat, 4),
    ):
        assert torch.equal(out, torch.zeros(4, 3))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rows must be from 0 to 3", lambda mat: ME.spmm(ROWS + 1, COLS, VALS, SIZE, mat)),
        ("cols must be from 0 to 4", lambda mat: ME.spmm(ROWS, COLS - 1, VALS, SIZE, mat)),
        ("cols must have one entry", lambda mat: ME.spmm(ROWS, COLS[1:], VALS, SIZE, mat)),
        ("rows must be int32 or int64", lambda mat: ME.spmm(ROWS.half(), COLS, VALS, SIZE, mat)),
        ("rows must be whole numbers", lambda mat: ME.spmm(ROWS / 2, COLS, VALS, SIZE, mat)),
        ("cols must be from 0 to 4", lambda mat: ME.spmm(ROWS, COLS * torch.nan, VALS, SIZE, mat)),
        ("vals must have one value", lambda mat: ME.spmm(ROWS, COLS, VALS[:1], SIZE, mat)),
        ("cannot multiply", lambda mat: ME.MinkowskiSPMMAverageFunction.apply(ROWS, COLS, SIZE, mat[1:])),
        ("out_map must be from 0 to 2", lambda mat: ME.MinkowskiDirectMaxPoolingFunction.apply(COLS, ROWS, mat, 3)),
        ("in_feat must have shape", lambda mat: ME.MinkowskiDirectMaxPoolingFunction.apply(COLS, ROWS, mat[0], 4)),
    ],
)
def test_bad_maps(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(5, 3))


def test_interpolation_lists_the_matrix_that_it_applies():
    features, coordinates = cloud(dtype=torch.float64)
    x = ME.SparseTensor(features, coordinates)
    queries = (coordinates[:40] + torch.tensor([0, 0.25, -0.5, 0.75])).double()

    def interpolate(mat):
        return ME.MinkowskiInterpolationFunction.apply(mat, queries, x.coordinate_map_key, x.coordinate_manager)

    out, sites, points, weights = interpolate(x.F)
    assert torch.equal(out, x.features_at_coordinates(queries))
    listed = torch.zeros(len(queries), len(x), dtype=torch.float64).index_put((points, sites), weights)
    assert_same_with_gradient(lambda mat: interpolate(mat)[0], listed.matmul, rows=len(x))


def test_the_map_of_a_field_is_in_the_order_of_its_points():
    field = ME.TensorField(torch.tensor([[1.0], [2], [6], [-7]]), torch.tensor([[0, 0.2], [0, -0.5], [0, 0.9], [0, 3]]))
    x, manager = field.sparse(), field.coordinate_manager
    sites, points = manager.field_to_sparse_map(field.coordinate_key, x.coordinate_key)
    assert (sites.tolist(), points.tolist()) == ([0, 1, 0, 2], [0, 1, 2, 3])
    assert torch.equal(ME.MinkowskiSPMMAverageFunction.apply(sites, points, (3, 4), field.F), x.F)

    kept = ME.MinkowskiPruning()(x, torch.tensor([False, True, True]))
    sites, points = manager.field_to_sparse_map(field.coordinate_key, kept.coordinate_key)
    assert (sites.tolist(), points.tolist()) == ([0, 1], [1, 3])


def test_the_size_of_a_field():
    field = ME.TensorField(torch.ones(3, 1), torch.tensor([[0, 0.2], [0, 0.5], [1, 0.9]]))
    manager = field.coordinate_manager
    assert (manager.size(field.coordinate_key), manager.size(manager.origin_field())) == (3, 2)


def test_a_generator_gives_what_kernel_map_takes():
    x = ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0], [0, 0, 1]]))
    window = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    region, offsets, taps = window.get_kernel(x.tensor_stride, False)
    key = x.coordinate_map_key
    pairs = x.coordinate_manager.kernel_map(key, key, region_type=region, region_offset=offsets)
    assert taps == 5
    assert {tap: each.tolist() for tap, each in pairs.items()} == {0: [[0, 1], [0, 1]], 3: [[1], [0]], 4: [[0], [1]]}
