"""The point nodes, loaded and converted, against the definitions' references and SciPy."""

import numpy as np
import onnx
import pytest

import oddconv
from oddconv.models import comparison, conversion
from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN
from tests.models import point_graphs
from tests.models.graphs import floats
from tests.models.point_graphs import assert_right, every_node, expected, feeds
from tests.models.test_box_nodes import runners, save_ours

SIZES = [(0, 0, 0), (0, 0, 2), (0, 3, 1), (5, 0, 2), (1, 1, 1), (17, 40, 9), (300, 150, 3), (2100, 100, 2)]


@pytest.fixture(scope="module")
def singles(tmp_path_factory):
    return runners(every_node(tmp_path_factory.mktemp("points") / "model.onnx"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_one_file_takes_any_sizes(dtype, singles, tmp_path):
    """The largest takes the lowering several blocks in a sample, the last of them short."""
    runs = singles if dtype == "float32" else runners(every_node(tmp_path / "model.onnx", dtype))
    for sizes in SIZES:
        for seed in range(3):
            given = feeds(*sizes, dtype, seed)
            wanted = expected(given)
            for run in runs:
                assert_right(run(given), wanted)


@pytest.mark.parametrize("operator", [FARTHEST, NEAREST, WITHIN, GATHER], ids=lambda operator: operator.name)
def test_the_definitions_samples(operator, tmp_path):
    path, given, wanted = point_graphs.sample_model(tmp_path / "model.onnx", operator, "float32", range(10))
    for run in runners(path):
        point_graphs.assert_like_sample(operator, run(given), wanted)


def test_distances_that_overflow_or_vanish(singles):
    given = feeds(60, 30, 2)
    for scale in (1e19, 1e-23):
        scaled = {name: x * np.float32(scale) for name, x in floats(points=(60, 3), queries=(30, 3)).items()}
        for run in singles:
            assert_right(run(given | scaled), expected(given | scaled))


@pytest.mark.parametrize(("shape", "channels"), [((4, 0), 2), ((4, 3), 0), ((0, 0), 0)])
def test_gathering_nothing(singles, shape, channels):
    given = feeds(5, 4, 1) | floats(features=(5, channels), weights=shape) | {"rows": np.zeros(shape, np.int64)}
    for run in singles:
        assert_right(run(given), expected(given))


def test_against_scipy(singles):
    given = feeds(900, 200, 1) | floats(points=(900, 3), queries=(200, 3))
    given["points"] *= 6
    tree = pytest.importorskip("scipy.spatial").KDTree(given["points"])
    distances, rows = tree.query(given["queries"], 3)
    balls = tree.query_ball_point(given["queries"], 2.0, return_sorted=True)
    for run in singles:
        _, _, near, squares, _, ball, *_ = run(given)
        np.testing.assert_array_equal(near, rows)
        np.testing.assert_allclose(squares, distances**2, rtol=1e-6)
        assert [row[row >= 0].tolist() for row in ball] == [each[:18] for each in balls]


def test_a_float64_radius_keeps_its_digits(tmp_path):
    text = "(double[n, 3] x, double[m, 3] q) => (int64[m, 2] y) { y = oddconv.PointsWithin<k = 2>(x, q, radius) }"
    given = {"x": np.array([[0.1 + 1e-12, 0, 0], [0.1 - 1e-12, 0, 0]]), "q": np.zeros((1, 3))}
    for run in runners(save_ours(tmp_path / "model.onnx", text, radius=0.1)):
        assert run(given)[0].tolist() == [[1, -1]]


@pytest.mark.parametrize(("changes", "message"), point_graphs.BAD_INPUTS)
def test_bad_inputs_stop_a_run(singles, changes, message):
    for run in singles:
        with pytest.raises(Exception, match=message):
            run(feeds(20, 6, 3) | changes)


@pytest.mark.parametrize(
    ("inputs", "node", "version", "message"),
    [
        ("float[n, 3] x", "FarthestPoints(x, pair)", 3, "unsupported ops"),
        ("float[n, 4] x", "FarthestPoints(x, pair)", 4, r"points must have shape \[n, 3\]"),
        ("int32[n, 3] x", "FarthestPoints(x, pair)", 4, "points must be float16"),
        ("float[n, 3] x", "FarthestPoints(x, pair)", 4, "one for each of the 1 samples"),
        ("float[n, 3] x", "FarthestPoints(x, one)", 4, "picks must be int32 or int64"),
        ("float[n, 3] x, int32[s] c", "FarthestPoints(x, below, c)", 4, "picks must be at least 0"),
        ("float[n, 3] x, int32[s, 1] c", "FarthestPoints(x, pair, c)", 4, r"counts must have shape \[samples\]"),
        ("float[n, 3] x", "NearestPoints(x, x)", 4, "the attribute k is required"),
        ("float[n, 3] x", "NearestPoints<k = 0>(x, x)", 4, "k must be at least 1"),
        ("float[n, 3] x", "NearestPoints<k = 1>(x, x, pair)", 4, "or both be left out"),
        ("float[n, 3] x, int32[3] c", "NearestPoints<k = 1>(x, x, pair, c)", 4, r"query_counts must have shape \[2\]"),
        ("float[n, 3] x, float[s] c", "NearestPoints<k = 1>(x, x, c, c)", 4, "counts must be int32 or int64"),
        ("float[n, 3] x, double[n, 3] q", "NearestPoints<k = 1>(x, q)", 4, "one dtype"),
        ("float[n, 3] x, float[3] q", "PointsWithin<k = 1>(x, q, one)", 4, r"queries must have shape \[m, 3\]"),
        ("float[n, 3] x, float r", "PointsWithin<k = 1>(x, x, r)", 4, "radius must be a constant"),
        ("float[n, 3] x", "PointsWithin<k = 1>(x, x, nan)", 4, "at least 0"),
        ("float[n, 3] x", "PointsWithin<k = 1>(x, x, one, , , nan)", 4, "at least 0"),
        ("float[n, 3] x", "GatherRows(x, pair)", 4, r"rows must have shape \[m, k\]"),
        ("float[n, 3] x", "GatherRows(x, x)", 4, "rows must be int32 or int64"),
        ("float[n, 3] x, int32[n, 2] r", "GatherRows(x, r, x)", 4, r"weights must have shape \[n, 2\]"),
        ("float[n, 3] x, int32[n, 2] r, double[n, 2] w", "GatherRows(x, r, w)", 4, "one dtype"),
    ],
)
def test_a_wrong_node_is_refused(inputs, node, version, message, tmp_path):
    text = f"({inputs}) => (int64[] y) {{ y = oddconv.{node} }}"
    path = save_ours(tmp_path / "model.onnx", text, version, pair=[2, 2], below=[-1], one=1.0, nan=np.nan)
    with pytest.raises((ValueError, TypeError), match=message):
        oddconv.load(path)


@pytest.mark.parametrize("mover", ["Mul(x, weights)", "oddconv.GatherRows(x, own, weights)"])
@pytest.mark.parametrize(
    "node",
    [
        "y = oddconv.FarthestPoints(moved, two)",
        "y = oddconv.NearestPoints<k = 3>(moved, origin)",
        "y = oddconv.PointsWithin<k = 3>(moved, origin, one)",
    ],
)
def test_converts_check_lets_rounding_change_the_rows(mover, node, tmp_path):
    """Two points lie just on the unit sphere, so the least shift changes the rows. A larger shift is a fault."""
    shape = "2" if "Farthest" in node else "1, 3"
    text = f"(float[3, 3] x) => (int64[{shape}] y) {{ weights = Abs(scale) \n moved = {mover} \n {node} }}"
    constants = {"own": [[0], [1], [2]], "two": [2], "one": 1.0, "origin": np.zeros((1, 3), np.float32)}
    path = save_ours(tmp_path / "model.onnx", text, scale=np.ones((3, 1), np.float32), **constants)
    inputs = {"x": np.float32([[0, 0, 0], [1, 0, 0], [0, 1, 0]])}
    model = onnx.load_from_string(conversion.convert(path, inputs=inputs))
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "scale")
    shrunk = np.eye(3, dtype=np.float32)[1 if "Farthest" in node else 2, :, None]
    scale.CopyFrom(onnx.numpy_helper.from_array(1 - shrunk / 10_000, "scale"))
    assert comparison.verify(path, model.SerializeToString(), inputs).settled_ties
    scale.CopyFrom(onnx.numpy_helper.from_array(1 - shrunk / 10, "scale"))
    with pytest.raises(ValueError, match="off by"):
        comparison.verify(path, model.SerializeToString(), inputs)
