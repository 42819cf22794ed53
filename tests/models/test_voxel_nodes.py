"""`Voxelize`, `DynamicVoxelize` and `DynamicScatter`, as loaded and as converted."""

import re

import numpy as np
import onnxruntime
import pytest

import oddconv
from oddconv.models.conversion import convert
from tests.models.voxel_graphs import assert_answers, clouds, saved, voxel_answers, voxel_model


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float", np.float32), ("float16", np.float16), pytest.param("double", np.float64, marks=pytest.mark.variants)],
)
def test_any_cloud(name, dtype, tmp_path):
    path = voxel_model(tmp_path / "model.onnx", name)
    model = oddconv.load(path)
    session = onnxruntime.InferenceSession(convert(path))
    names = [output.name for output in session.get_outputs()]
    for points in clouds(dtype):
        expected = voxel_answers(points)
        assert_answers(model.run({"points": np.asfortranarray(points)}), expected)
        assert_answers(dict(zip(names, session.run(None, {"points": points}), strict=True)), expected)


def test_points_need_a_column_for_each_axis(tmp_path):
    with pytest.raises(ValueError, match=r"begin with their 3 coordinates, got the shape \(5, 2\)"):
        oddconv.load(voxel_model(tmp_path / "model.onnx")).run({"points": np.zeros((5, 2), np.float32)})


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"origin": "[0, 0]"}, "origin must be a list of floats, got (0, 0)"),
        ({"origin": "[0.0]"}, "origin must be 2 finite numbers"),
        ({"voxel_size": "[1.0, 0.0]"}, "voxel_size must be 2 positive sizes"),
        ({"grid": "[4, 0]"}, "grid must be 1 to 4 sizes"),
        ({"grid": f"[4, {2**31}]"}, "grid must be 1 to 4 sizes"),
        ({"max_points": "0"}, "max_points must be at least 1, got 0"),
        ({"max_voxels": "-1"}, "max_voxels must be at least 1, got -1"),
    ],
)
def test_wrong_attributes_are_refused(changed, message, tmp_path):
    right = {"origin": "[0.0, 0.0]", "voxel_size": "[1.0, 1.0]", "grid": "[4, 4]", "max_voxels": "9", "max_points": "2"}
    attributes = ", ".join(f"{name} = {value}" for name, value in (right | changed).items())
    node = f"y = oddconv.Voxelize<{attributes}>(points)"
    with pytest.raises(ValueError, match=re.escape(message)):
        oddconv.load(saved(tmp_path / "model.onnx", "float[n, 4] points", {"y": "float[?, ?, ?]"}, node))
