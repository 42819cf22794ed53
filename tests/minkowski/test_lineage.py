"""A layer lands on the sites of its own cloud, whatever else the manager holds."""

import copy
import pickle

import pytest
import torch

from oddconv.torch import minkowski as ME
from tests.minkowski.nets import Detector, UNet, cloud, line, values
from tests.pytorch.nets import assert_same

DOWN, UP = ME.MinkowskiSumPooling(2, 2, dimension=1), ME.MinkowskiPoolingTranspose(2, 2, dimension=1)
GROW = ME.MinkowskiPoolingTranspose(2, 2, expand_coordinates=True, dimension=1)


def beside(x, sites, stride=1):
    return line(sites, tensor_stride=stride, coordinate_manager=x.coordinate_manager)


def keeping(x, *positions):
    return ME.MinkowskiPruning()(x, torch.isin(x.C[:, 1], torch.tensor(positions)))


def rebuilt(x, rows=slice(None)):
    return ME.SparseTensor(x.F[rows], x.C[rows], x.tensor_stride, coordinate_manager=x.coordinate_manager)


def test_a_stride_after_pruning_at_two_levels():
    x = line({0: 1, 3: 2, 6: 4, 7: 8})
    keeping(DOWN(x), 0)
    kept = keeping(x, 3, 6, 7)
    assert values(DOWN(kept)) == {2: 2, 6: 12}
    assert DOWN(DOWN(kept)).coordinate_map_key == ME.MinkowskiMaxPooling(4, 4, dimension=1)(kept).coordinate_map_key
    assert values(UP(DOWN(kept))) == {0: 0, 3: 2, 6: 12, 7: 12}  # the sites before pruning, as in the original


@pytest.mark.parametrize(("coarse", "shares"), [({8: 0, 2: 0}, False), ({0: 0}, False), ({2: 0, 0: 0}, True)])
def test_a_clients_coarser_tensor_serves_only_if_it_has_the_floored_sites(coarse, shares):
    x = line({1: 1, 2: 2})
    other = beside(x, coarse, 2)
    out = DOWN(x)
    assert (values(out), out.coordinate_map_key == other.coordinate_map_key) == ({0: 1, 2: 2}, shares)
    assert values(UP(out)) == {1: 1, 2: 2}


def test_a_label_that_a_client_chose():
    x = line({1: 1, 2: 2})
    manager, other = x.coordinate_manager, beside(x, {9: 1})
    keys = [manager.stride(each.coordinate_map_key, 2, "mine") for each in (x, other, x)]
    assert [manager.get_coordinates(key)[:, 1].tolist() for key in keys] == [[0, 2], [8], [0, 2]]
    assert keys[0] == keys[2] == ME.CoordinateMapKey([2], "mine")


def test_a_stride_after_a_generative_layer():
    x = line({0: 1}, tensor_stride=2)
    assert values(DOWN(ME.MinkowskiPoolingTranspose(3, 2, dimension=1)(x))) == {-2: 1, 0: 2}
    for y in (first := line({0: 1}, tensor_stride=2), beside(first, {6: 1}, 2)):
        assert DOWN(GROW(y)).coordinate_map_key == y.coordinate_map_key


def test_unpooling_each_of_several_clouds():
    first = line({0: 1, 1: 2})
    for x in (first, beside(first, {9: 3, 1: 4}), beside(first, {1: 5}), beside(first, {0: 1, 1: 2})):
        coarse = DOWN(x)
        assert UP(DOWN(coarse)).coordinate_map_key == coarse.coordinate_map_key
        assert UP(keeping(coarse, 0)).coordinate_map_key == x.coordinate_map_key
        assert ME.MinkowskiPoolingTranspose(3, 1, dimension=1)(x).coordinate_map_key == x.coordinate_map_key
    assert values(UP(beside(first, {8: 1}, 2))) == {8: 1, 9: 1}


def test_sites_generated_from_one_part_are_not_anothers():
    x = line({0: 1, 4: 2}, tensor_stride=2)
    assert values(GROW(keeping(x, 0))) == {0: 1, 1: 1}
    assert values(UP(keeping(x, 4))) == {4: 2, 5: 2}
    assert values(UP(x)) == {0: 1, 1: 1, 4: 2, 5: 2}


def test_unpooling_a_union_of_clouds():
    a = line({1: 1})
    b = beside(a, {5: 2, 0: 4})
    c = beside(a, {8: 8})
    assert values(UP(DOWN(a) + DOWN(c))) == {1: 1, 8: 8}
    assert values(UP(DOWN(a) + DOWN(b) + DOWN(c))) == {0: 5, 1: 5, 5: 2, 8: 8}
    both = a + b
    assert UP(DOWN(both) + DOWN(a)).coordinate_map_key == both.coordinate_map_key


def test_a_tensor_that_is_rebuilt_from_its_coordinates_stays_in_its_cloud():
    x = line({5: 1, 0: 2, 9: 4})
    coarse = DOWN(x)
    for each in (
        rebuilt(coarse),
        rebuilt(coarse, [2]),
        coarse + rebuilt(coarse),
        DOWN(rebuilt(x) + x),
        DOWN(x, coarse.C),
    ):
        assert UP(each).coordinate_map_key == x.coordinate_map_key
    assert UP(DOWN(rebuilt(coarse, [0, 2]))).coordinate_map_key == coarse.coordinate_map_key


def test_the_voxels_of_two_fields():
    manager = ME.CoordinateManager(1)
    for shift in (0, 10):
        points = torch.tensor([[0, 0.5 + shift], [0, 3.5 + shift]])
        field = ME.TensorField(torch.tensor([[1.0], [2]]), points, coordinate_manager=manager)
        fine, coarse = field.sparse(), field.sparse(2)
        assert DOWN(fine).coordinate_map_key == coarse.coordinate_map_key
        assert UP(coarse).slice(field).F.tolist() == [[1], [2]]


@pytest.mark.parametrize("make", [UNet, Detector])
def test_a_network_gives_the_same_in_a_shared_manager(make):
    net, clouds = make().eval(), [cloud(count, seed=count) for count in (60, 150, 1, 60)]
    expected = [net(*each) for each in clouds]
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert_same([net(*each) for each in clouds], expected)
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


def test_copies_keep_their_clouds_apart():
    coarse = DOWN(beside(line({0: 1}), {7: 2}))
    assert values(UP(copy.deepcopy(coarse))) == values(UP(pickle.loads(pickle.dumps(coarse)))) == {7: 2}


def test_a_pickle_without_lineages():
    coarse = DOWN(line({3: 1, 0: 2}))
    store = coarse.coordinate_manager._store
    del store._lineages, store._given
    loaded = pickle.loads(pickle.dumps(coarse))
    assert values(UP(loaded)) == {3: 1, 0: 2}
    assert DOWN(UP(loaded)).coordinate_map_key == loaded.coordinate_map_key


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_does_not_guess_the_cloud():
    def net(features, coordinates):
        return UP(rebuilt(DOWN(ME.SparseTensor(features, coordinates)))).F

    x = line({0: 1, 3: 2})
    with pytest.raises(ValueError, match="name its output sites"):
        torch.jit.trace(net, (x.F, x.C))
