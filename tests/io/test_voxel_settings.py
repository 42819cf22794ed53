import json

import numpy as np
import pytest

from oddconv.io import Cloud, VoxelSettings

POINTS = np.array([[0.2, 0.5, 2.5, 10], [np.nan, 0, 0, 0], [0.4, 0.5, 2.5, 20], [3.5, 1.5, 0.5, 7], [9, 0, 0, 1]])
BOUNDS = (0, 0, 0, 4, 4, 4)


def test_features_indices_and_each_points_voxel():
    features, indices, voxel_of_point = VoxelSettings(1, BOUNDS, None, ["Intensity", "0", "x"], "xyz").apply(POINTS)
    np.testing.assert_allclose(features, [[7, 0, 3.5], [15, 0, 0.3]])
    assert indices.tolist() == [[0, 3, 1, 0], [0, 0, 0, 2]]
    assert voxel_of_point.tolist() == [1, -1, 1, 0, -1]


def test_height_is_above_the_lowest_voxel_in_the_columns_around():
    points = np.random.default_rng(0).uniform(-9, 9, (300, 3))
    features = VoxelSettings(0.5, features=["x", "y", "z", "height:1.5"]).apply(points).features
    column = np.floor(features[:, :2] / 1.5)
    near = (np.abs(column[:, None] - column) <= 1).all(2)
    np.testing.assert_array_equal(features[:, 3], features[:, 2] - np.where(near, features[:, 2], np.inf).min(1))


def test_the_stored_form_keeps_its_meaning():
    stored = {"oddconv.voxels": '{"voxel_size": [1, 2, 3], "max_voxels": 5, "features": ["z"], "index_order": "xyz"}'}
    settings = VoxelSettings.from_metadata(stored, max_voxels=9, features=None)
    assert settings == VoxelSettings([1, 2, 3], None, 9, ["z"], "xyz")
    assert VoxelSettings.from_metadata(settings.as_metadata()) == settings


def test_only_a_cap_on_points_needs_the_second_version():
    first = json.loads(VoxelSettings(1).as_metadata()["oddconv.voxels"])
    assert list(first) == ["voxel_size", "bounds", "max_voxels", "features", "index_order"]
    stored = VoxelSettings(1, BOUNDS, max_points=1).as_metadata()
    assert json.loads(stored["oddconv.voxels"])["version"] == 2
    assert VoxelSettings.from_metadata(stored).apply(POINTS).features[:, 3].tolist() == [7, 10]
    assert VoxelSettings.from_metadata(stored, max_points=2).apply(POINTS).features[:, 3].tolist() == [7, 15]
    with pytest.raises(ValueError, match="version 3"):
        VoxelSettings.from_metadata({"oddconv.voxels": '{"voxel_size": 1, "version": 3}'})


@pytest.mark.parametrize("text", ["[1]", "{", '{"voxel_size": 1, "colour": 2}'])
def test_unknown_stored_settings_are_refused(text):
    with pytest.raises(ValueError, match="JSON object"):
        VoxelSettings.from_metadata({"oddconv.voxels": text})


def test_unnamed_features_are_the_first_fields_unless_the_usual_ones_are_elsewhere():
    columns = {name: np.array([value]) for value, name in enumerate(["id", "x", "y", "z", "intensity"])}
    with pytest.raises(ValueError, match=r"x,y,z,id or x,y,z,intensity.*--features"):
        VoxelSettings(1).apply(Cloud.of(columns), 4)
    del columns["intensity"]
    assert VoxelSettings(1).apply(Cloud.of(columns), 4).features.tolist() == [[1, 2, 3, 0]]


def test_a_feature_with_a_gap_is_refused_only_where_the_model_would_see_it():
    points = np.array([[0, 0, 0, 1], [1, 0, 0, np.nan]])
    with pytest.raises(ValueError, match=r"intensity hold.*--features"):
        VoxelSettings(1).apply(points)
    assert len(VoxelSettings(1).apply(points, 3).features) == 2
    assert len(VoxelSettings(1, (0, 0, 0, 1, 1, 1)).apply(points).features) == 1


@pytest.mark.parametrize(("features", "channels"), [(None, 5), (["x"], 2), (["ring"], 1), (["height:0"], 1)])
def test_features_that_do_not_fit_name_the_flag(features, channels):
    with pytest.raises(ValueError, match="--features"):
        VoxelSettings(1, features=features).apply(POINTS, channels)
