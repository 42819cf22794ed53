"""The point nodes in the native library."""

import pytest

from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN
from tests.models import point_graphs
from tests.models.point_graphs import assert_right, every_node, expected, feeds
from tests.models.test_point_nodes import SIZES
from tests.native.support import Pair

pytest.importorskip("ziglang")


@pytest.fixture(scope="module")
def singles(tmp_path_factory):
    return Pair(every_node(tmp_path_factory.mktemp("points") / "model.onnx"))


@pytest.mark.parametrize("dtype", ["float16", "float32", pytest.param("float64", marks=pytest.mark.variants)])
def test_same_bits(dtype, singles, tmp_path):
    pair = singles if dtype == "float32" else Pair(every_node(tmp_path / "model.onnx", dtype))
    assert pair.nodes == 8
    for sizes in [*SIZES, (9000, 300, 2)]:
        given = feeds(*sizes, dtype)
        assert_right(pair.assert_same_bits(given).values(), expected(given))


@pytest.mark.parametrize("operator", [FARTHEST, NEAREST, WITHIN, GATHER], ids=lambda operator: operator.name)
def test_the_definitions_samples(operator, tmp_path):
    path, given, wanted = point_graphs.sample_model(tmp_path / "model.onnx", operator, "float32", range(10))
    pair = Pair(path)
    assert pair.nodes == 10
    point_graphs.assert_like_sample(operator, pair.assert_same_bits(given).values(), wanted)


def test_a_weighted_sum_of_no_rows_is_zero(singles):
    """ONNX Runtime hands over an empty tensor as a null pointer. The first run leaves other numbers in its memory."""
    given = feeds(20, 6, 3)
    assert singles.run(given)["mixed"].any()
    found = singles.assert_same_bits(given | {name: given[name][:, :0] for name in ("rows", "weights")})
    assert found["mixed"].tolist() == [[0] * 19] * 6


@pytest.mark.parametrize(("changes", "message"), point_graphs.BAD_INPUTS)
def test_bad_inputs_stop_a_run(singles, changes, message):
    with pytest.raises(Exception, match=message):
        singles.run(feeds(20, 6, 3) | changes)
