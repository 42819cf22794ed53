"""Box overlap and rotated NMS in the native library."""

import numpy as np
import pytest

from tests.models.graphs import save
from tests.models.rectangles import awkward, crowd, greedy
from tests.models.test_box_nodes import MMDEPLOY, both_nodes, tied_scores
from tests.native.support import Pair, build_into, session_of
from tests.paddle.test_exports import check, unpacked

pytest.importorskip("ziglang")


@pytest.fixture(scope="module", params=["float16", "float32", "float64"])
def built(request, tmp_path_factory):
    return request.param, Pair(both_nodes(tmp_path_factory.mktemp("boxes") / "model.onnx", request.param))


@pytest.mark.parametrize("make", [crowd, awkward])
@pytest.mark.parametrize(("n", "m", "lists"), [(0, 0, 0), (0, 3, 2), (3, 0, 0), (1, 1, 1), (7, 9, 90), (1500, 40, 3)])
def test_same_bits(built, make, n, m, lists):
    dtype, pair = built
    assert pair.nodes == 4
    shapes = {"a": (n,), "b": (m,), "c": (n,), "lists": (lists, n)}
    pair.assert_same_bits({name: make(*shape, seed=i, dtype=dtype) for i, (name, shape) in enumerate(shapes.items())})


def test_any_bits_are_boxes(built):
    dtype, pair = built
    rng = np.random.default_rng(0)
    a, b, c = np.frombuffer(rng.bytes(3 * 200 * 5 * np.dtype(dtype).itemsize), dtype).reshape(3, 200, 5)
    with np.errstate(over="ignore", invalid="ignore"):
        pair.assert_same_bits({"a": a, "b": b, "c": c, "lists": np.stack([a, b])})


def test_pairs_of_unequal_length_are_refused(built):
    dtype, pair = built
    feeds = {"a": crowd(3), "b": crowd(3), "c": crowd(1), "lists": crowd(1, 1)}
    with pytest.raises(Exception, match=r"b must have shape \[3, 5\], got \[1, 5\]"):
        pair.run({name: x.astype(dtype) for name, x in feeds.items()})


def test_mmdeploys_node(tmp_path):
    pair = Pair(save(tmp_path, MMDEPLOY, 11))
    assert pair.nodes == 1
    for count in (0, 60):
        given, scores = crowd(1, count), tied_scores(1, 2, count)
        expected = [[0, c, row] for c in range(2) for row in greedy(given[0], scores[0, c], 0.2, floor=0.25)]
        assert pair.assert_same_bits({"boxes": given, "scores": scores})["y"].tolist() == expected


def test_paddles_quadrilaterals(tmp_path):
    folder = unpacked("rotated_pir", tmp_path)
    build_into(folder / "built", folder / "model.json")
    session = session_of(folder / "built")
    check(lambda inputs: session.run(None, inputs), folder)
