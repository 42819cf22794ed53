"""Tensors, fields and their manager."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from oddconv.torch import minkowski as ME
from tests.minkowski.nets import cloud, line, values

Mode = ME.SparseTensorQuantizationMode


def column(*numbers):
    return torch.tensor(numbers, dtype=torch.float32)[:, None]


def points(*positions):
    return torch.tensor([(0, position) for position in positions])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (Mode.RANDOM_SUBSAMPLE, [-1, 2, 9]),
        (Mode.UNWEIGHTED_AVERAGE, [-2, 5, 9]),
        (Mode.UNWEIGHTED_SUM, [-4, 10, 9]),
        (Mode.MAX_POOL, [-1, 8, 9]),
    ],
)
def test_duplicates(mode, expected):
    features, coordinates = column(-1, 2, -3, 8, 9), points(5, 2, 5, 2, 7)
    x = ME.SparseTensor(features, coordinates, quantization_mode=mode)
    assert (x.unique_index.tolist(), x.inverse_mapping.tolist()) == ([0, 1, 4], [0, 1, 0, 1, 2])
    for tensor in (x, ME.TensorField(features, coordinates + torch.tensor([0, 0.5]), quantization_mode=mode).sparse()):
        assert list(values(tensor).items()) == list(zip([5, 2, 7], expected, strict=True))


def test_a_tensor_keeps_none_of_the_clients_memory():
    features, coordinates = column(-1, 2), points(0, 1).int()
    x = ME.SparseTensor(features, coordinates)
    coordinates[1, 1], x.C[1, 1] = 8, 9
    ME.MinkowskiReLU(inplace=True)(x)
    assert features.tolist() == [[-1], [2]]
    assert values(ME.MinkowskiSumPooling(3, dimension=1)(x)) == {0: 2, 1: 2}


def test_a_field_and_its_slices():
    field = ME.TensorField(column(1, 2, 6, -7), points(0.2, -0.5, 0.9, 1.5))
    x = field.sparse()
    assert values(x) == {0: 3.5, -1: 2, 1: -7}
    assert x.cat_slice(field).F.tolist() == [[3.5, 1], [2, 2], [3.5, 6], [-7, -7]]
    assert ME.MinkowskiSumPooling(2, 2, dimension=1)(x).slice(field).F[:, 0].tolist() == [-3.5, 2, -3.5, -3.5]
    assert values(coarse := field.sparse(2)) == {0: 0, -2: 2}
    assert values(field.sparse(coordinate_map_key=coarse.coordinate_map_key, quantization_mode=Mode.MAX_POOL))[0] == 6
    assert field.sparse().coordinate_map_key != x.coordinate_map_key
    doubled = ME.MinkowskiReLU()(field + field)
    assert (type(doubled), doubled.F[:, 0].tolist()) == (ME.TensorField, [2, 4, 12, 0])


def test_a_slice_of_the_rows_that_a_tensor_was_built_from():
    x = ME.SparseTensor(column(1, 2, 3), points(5, 2, 5))
    sliced = (x * x).slice(x)
    assert (sliced.F[:, 0].tolist(), sliced.C[:, 1].tolist()) == ([1, 4, 1], [5, 2, 5])


def test_interpolation_and_splatting():
    x, queries = line({0: 10, 2: 20}, tensor_stride=2), points(0.5, 3, -1, 7)
    assert x.features_at_coordinates(queries)[:, 0].tolist() == [12.5, 10, 5, 0]
    _, (sites, rows), weights = ME.MinkowskiInterpolation(True, True)(x, queries)
    assert (sites.tolist(), rows.tolist(), weights.tolist()) == ([0, 1, 1, 0], [0, 0, 1, 2], [0.75, 0.25, 0.5, 0.5])
    field = ME.TensorField(column(8, 4), points(-0.25, 0.5))
    assert values(field.splat()) == {-1: 2, 0: 8, 1: 2}
    assert field.splat().interpolate(field).F[:, 0].tolist() == [6.5, 5]


def test_arithmetic_on_different_sites():
    a = line({0: 6, 1: 8})
    b = line({1: 2, 2: 4}, tensor_stride=1, coordinate_manager=a.coordinate_manager)
    results = [a + b, a - b, a * b, a / b, ME.MinkowskiUnion()(a, b, b)]
    assert [list(values(x).values()) for x in results] == [[6, 10, 4], [6, 6, -4], [6, 16, 0], [6, 4, 0], [6, 12, 8]]


def test_a_union_has_the_finer_stride_whichever_comes_first():
    fine = line({1: 1, 2: 2})
    coarse = line({0: 4}, tensor_stride=2, coordinate_manager=fine.coordinate_manager)
    assert values(ME.MinkowskiSumPooling(3, dimension=1)(coarse + fine)) == {0: 5, 1: 7, 2: 3}


def test_arithmetic_on_the_same_sites():
    x = line({0: 1, 1: 3})
    square, held = x * x, x.F
    results = [ME.cat(x, square), ME.cat([x, x]), ME.sum(x, square), ME.mean(x, square), ME.var(x, square)]
    assert [each.F[1].tolist() for each in results] == [[3, 9], [3, 3], [12], [6], [9]]
    x += square
    x -= torch.ones(1)
    x *= square
    assert held.tolist() == [[1], [99]]
    assert ME.MinkowskiStackCat(ME.MinkowskiReLU(), ME.MinkowskiReLU6())(x).F[1].tolist() == [99, 6]
    assert ME.MinkowskiFunctional.hardtanh(x, max_val=7).F[1].item() == 7
    assert ME.MinkowskiFunctional.l1_loss(x, held + 2).item() == 2


def samples():
    """Sample 1 is missing, and sample 3 has one site."""
    return ME.SparseTensor(column(1, -2, 3, -4, 7), torch.tensor([[2, 0], [0, 5], [2, 1], [0, -1], [3, 9]]))


def test_decomposing_by_sample():
    x = samples()
    assert [rows.tolist() for rows in x.decomposition_permutations] == [[1, 3], [], [0, 2], [4]]
    assert [each.tolist() for each in x.decomposed_coordinates] == [[[5], [-1]], [], [[0], [1]], [[9]]]
    pruned = ME.MinkowskiPruning()(x, x.F[:, 0] < 2)
    assert [each.tolist() for each in pruned.decomposed_features] == [[[-2], [-4]], [], [[1]], []]


def test_global_pooling_and_broadcasting():
    x = samples()
    kinds = ME.MinkowskiGlobalSumPooling, ME.MinkowskiGlobalAvgPooling, ME.MinkowskiGlobalMaxPooling
    pooled = ME.cat([kind()(x) for kind in kinds])
    assert (pooled.C.tolist(), pooled.tensor_stride) == ([[0, 0], [2, 0], [3, 0]], [0])
    assert pooled.F.tolist() == [[-6, -3, -2], [4, 2, 3], [7, 7, 7]]
    assert ME.MinkowskiBroadcastConcatenation()(x, pooled).F[0].tolist() == [1, 4, 2, 3]
    own = ME.SparseTensor(column(5, 6, 7), pooled.C.flip(0), 0, coordinate_manager=x.coordinate_manager)
    assert ME.MinkowskiBroadcastAddition()(x, own).F[:, 0].tolist() == [7, 5, 9, 3, 12]
    assert ME.MinkowskiInstanceNorm(1)(x).F[:, 0].tolist() == [-1, 1, 1, -1, 0]


def test_the_first_of_equal_maxima_gets_the_gradient():
    x = line({0: 2, 1: 2}, requires_grad=True)
    ME.MinkowskiGlobalMaxPooling()(x).F.sum().backward()
    assert x.F.grad.tolist() == [[1], [0]]


def test_a_shared_manager_serves_batches_of_different_sizes():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        first, second, third = samples(), line({0: 1}), samples()
        assert first.coordinate_manager is second.coordinate_manager is ME.global_coordinate_manager()
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()
    pooled = [ME.MinkowskiGlobalPooling()(x) for x in (first, second, third)]
    assert [len(x) for x in pooled] == [3, 1, 3]
    assert first.coordinate_map_key != third.coordinate_map_key
    assert pooled[0].coordinate_map_key == pooled[2].coordinate_map_key


def test_dense_tensors():
    x = line({2: 1, 6: 2}, tensor_stride=2)
    assert [each.tolist() for each in x.dense()] == [[[[0, 1, 0, 2]]], [[2]], [2]]
    assert x.dense(min_coordinate=torch.IntTensor([2]), contract_stride=False)[0].tolist() == [[[1, 0, 0, 0, 2]]]
    assert x.dense(torch.Size([2, 9, 5]), torch.IntTensor([-2]))[0].tolist() == [[[0, 0, 1, 0, 2]], [[0] * 5]]
    assert x.sparse()[0].to_dense().tolist() == [[[1], [0], [2]]]
    assert x.sparse(torch.IntTensor([0]), torch.IntTensor([8]))[0].shape == (1, 5, 1)
    image = torch.randn(2, 3, 4, 5) * (torch.rand(2, 1, 4, 5) < 0.5)
    for sparse in (ME.to_sparse(image), ME.to_sparse(image.movedim(1, -1), "BXXC"), ME.to_sparse_all(image)):
        assert torch.equal(ME.MinkowskiToDenseTensor(image.shape)(sparse), image)
    assert torch.equal(ME.to_sparse(image).C, image[:, 0].nonzero().int())


def test_the_managers_maps():
    x = line({3: 1, -1: 1, 2: 1})
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(key, 2)
    assert manager.get_coordinates(2).tolist() == [[0, -2], [0, 2]]
    assert [rows.tolist() for rows in manager.stride_map(key, coarse)] == [[0, 1, 2], [1, 0, 1]]
    pairs = manager.kernel_map(key, coarse, stride=2, kernel_size=3)
    assert {tap: each.tolist() for tap, each in pairs.items()} == {1: [[2], [1]], 2: [[1, 0], [0, 1]]}
    maps = manager.union_map([key, coarse], union := ME.CoordinateMapKey(2))
    assert ([each[1].tolist() for each in maps], manager.size(union)) == ([[3, 1, 2], [0, 2]], 4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    down, up = ME.MinkowskiSumPooling(2, 2, dimension=3), ME.MinkowskiPoolingTranspose(2, 2, dimension=3)
    x = down(ME.SparseTensor(*cloud()))
    ME.MinkowskiGlobalPooling()(x)
    for layer in (up, ME.MinkowskiGlobalPooling()):
        assert torch.equal(duplicate(layer)(duplicate(x)).F, layer(x).F)


def test_rulebooks_are_freed_with_the_last_tensor():
    down, up = ME.MinkowskiSumPooling(2, 2, dimension=3), ME.MinkowskiPoolingTranspose(2, 2, dimension=3)
    gc.disable()
    try:
        for _ in range(2):  # compiling a kernel leaves cycles that hold its first operands
            x = ME.MinkowskiInstanceNorm(4)(up(down(ME.SparseTensor(*cloud()))))
        sites = weakref.ref(x._places()[0])
        del x
        assert sites() is None
    finally:
        gc.enable()
