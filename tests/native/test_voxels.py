"""The voxelising nodes in the native library."""

import numpy as np
import pytest

from tests.models.voxel_graphs import assert_answers, clouds, saved, voxel_answers, voxel_model
from tests.native.support import Pair


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(voxel_model(tmp_path_factory.mktemp("voxels") / "model.onnx"))


def test_any_cloud(pair):
    assert pair.nodes == 5
    for points in clouds():
        assert_answers(pair.assert_same_bits({"points": points}), voxel_answers(points))


def test_points_need_a_column_for_each_axis(pair):
    with pytest.raises(Exception, match=r"begin with their 3 coordinates, got the shape \(5, 2\)"):
        pair.run({"points": np.zeros((5, 2), np.float32)})


def test_half_points_on_a_huge_grid_and_voxels_that_cannot_fit(tmp_path):
    grid = f"origin = [0.0, 0.0], voxel_size = [0.0001, 0.0001], grid = [{2**31 - 1}, {2**30}], max_voxels = {2**62}"
    nodes = f"""
        voxels, cells = oddconv.Voxelize<{grid}, max_points = 2>(points)
        huge = oddconv.Voxelize<{grid}, max_points = {2**58}>(others)
    """
    outputs = {"voxels": "float16[?, ?, ?]", "cells": "int32[?, 2]", "huge": "float[?, ?, ?]"}
    pair = Pair(saved(tmp_path / "model.onnx", "float16[n, 2] points, float[m, 2] others", outputs, nodes))
    points = np.float16([[60000, 1], [1, 60000], [60000, 1], [-1, 1]])
    found = pair.assert_same_bits({"points": points, "others": np.zeros((0, 2), np.float32)})
    assert found["cells"].tolist() == (np.float32(points[:2, ::-1]) / np.float32(0.0001)).astype(int).tolist()
    for run in (pair.run, pair.loaded.run):
        with pytest.raises(Exception, match="too large"):
            run({"points": points, "others": np.float32([[0, 0], [1, 1], [2, 2]])})
