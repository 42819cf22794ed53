"""Quantising, collating and initialising."""

import numpy as np
import pytest
import torch

from oddconv.torch.minkowski import utils

POINTS = np.array([[0.7], [-0.1], [0.6], [1.2], [1.4]])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_quantising(convert):
    points = convert(POINTS)
    results = utils.sparse_quantize(points, points, quantization_size=0.5, return_index=True, return_inverse=True)
    assert [x.tolist() for x in results] == [[[1], [-1], [2]], [[0.7], [-0.1], [1.2]], [0, 1, 3], [0, 1, 0, 2, 2]]
    assert [type(x) for x in results] == [torch.Tensor, type(points), torch.Tensor, torch.Tensor]
    assert utils.sparse_quantize(points, return_maps_only=True).tolist() == [0, 1, 3]
    assert utils.sparse_quantize(points[:0]).shape == (0, 1)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_only_a_voxel_whose_labels_disagree_is_ignored(convert):
    voxels, labels = utils.sparse_quantize(convert([[0], [0], [1], [2], [2]]), labels=convert([1, 1, 2, 3, 4]))
    assert (voxels.tolist(), labels.tolist(), type(voxels)) == ([[0], [1], [2]], [1, 2, -100], type(convert([])))


@pytest.mark.parametrize("columns", [3, 9])
def test_quantising_against_numpy(columns):
    points, sizes = np.random.default_rng(0).normal(size=(2000, columns)).astype(">f8")[::-1], np.arange(1, columns + 1)
    voxels, first, inverse = utils.sparse_quantize(points, None, None, -1, True, True, quantization_size=sizes.tolist())
    floored = np.floor(points / sizes)
    np.testing.assert_array_equal(first, np.sort(np.unique(floored, axis=0, return_index=True)[1]))
    np.testing.assert_array_equal(voxels[inverse], floored)


def test_collating(caplog):
    data = [(POINTS[:2], np.ones((2, 3), np.float32), np.array([7, 8])), (POINTS[3:4], torch.ones(1, 3), np.array([9]))]
    coordinates, features, labels = utils.batch_sparse_collate(data)
    assert (coordinates.tolist(), coordinates.dtype) == ([[0, 0], [0, -1], [1, 1]], torch.int32)
    assert (features.shape, labels.tolist()) == ((3, 3), [7, 8, 9])
    assert utils.batched_coordinates([POINTS[:0], POINTS[:1] * 5], torch.float32).tolist() == [[1, 3.5]]
    assert utils.sparse_collate([POINTS], [POINTS], ["a name"])[2] == ["a name"]
    assert len(utils.SparseCollation(limit_numpoints=2)(data)[0]) == 2
    assert "only 1 of 2 samples" in caplog.text


def test_hashes():
    assert utils.fnv_hash_vec(np.array([list(b"foobar")])).tolist() == [0x340D8765A4DDA9C2]  # FNV-1's test vector
    assert utils.ravel_hash_vec(np.array([[-1.0, 5], [1, 7], [0, 5]])).tolist() == [0, 8, 3]


@pytest.mark.parametrize(
    ("shape", "mode", "fan"),
    [((27, 20, 50), "fan_in", 540), ((27, 20, 50), "fan_out", 1350), ((90, 300), "fan_out", 90)],
)
def test_kaiming(shape, mode, fan):
    torch.manual_seed(0)
    weight = utils.kaiming_normal_(torch.nn.Parameter(torch.empty(shape)), mode=mode, nonlinearity="relu")
    assert weight.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.02)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_the_maps_of_whole_points_and_a_column_of_labels(convert):
    points, labels = convert([[4, 1], [0, 0], [4, 1], [0, 0], [2, 2]]), convert([[7], [1], [7], [2], [3]])
    results = utils.quantization.quantize_label(points, labels, -1)
    assert [x.tolist() for x in results] == [[0, 1, 4], [0, 1, 0, 1, 2], [7, -1, 3]]
    assert [x.tolist() for x in utils.quantization.quantize(points)] == [x.tolist() for x in results[:2]]
    assert {type(x) for x in results} == {type(points)}
    assert utils.sparse_quantize(points, labels=labels)[1].tolist() == [7, -100, 3]
    with pytest.raises(ValueError, match="one number for each of 5 points"):
        utils.sparse_quantize(points, labels=points)
