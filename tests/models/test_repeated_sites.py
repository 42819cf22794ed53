"""Version 4's rulebooks count every row of a site, and those of stored files only the first."""

import numpy as np
import pytest

import oddconv
from tests.models.graphs import assert_gives
from tests.models.test_gridless import saved

COORDS = np.int32([[0, 1], [0, 2], [0, 1], [0, 0]])
FEATURES = [[1], [100], [10], [1000]]
SUBMANIFOLD = 'kind = "submanifold", kernel_shape = [3]'
STRIDED = 'kind = "strided", kernel_shape = [2], strides = [2]'


def text(window, layer, lenient=2, dtype="float"):
    taps = 3 if window == SUBMANIFOLD else 2
    return f"""(int32[n, 2] coords, {dtype}[n, 1] features) => ({dtype}[?, 1] y) {{
        extent = Constant<value = int64[2] {{1, 4}}>()
        quarters = Constant<value = float[{taps}, 1, 1] {{{", ".join(["0.25"] * taps)}}}>()
        w = CastLike(quarters, features)
        table, sites, grid = oddconv.Rulebook<{window}, lenient = {lenient}>(coords, extent)
        {layer} }}"""


CONVOLUTION = "y = oddconv.SparseConv(features, w, table)"
IN_A_BRANCH = """size = Size(coords)
    wanted = Cast<to = 9>(size)
    y = If(wanted) <
        then_branch = a () => (float[?, 1] out) { out = oddconv.SparseConv(features, w, table) },
        else_branch = b () => (float[?, 1] same) { same = Identity(features) }>"""


def pooling(mode):
    return f'y = oddconv.SparsePool<mode = "{mode}">(features, table)'


@pytest.mark.parametrize(
    ("window", "layer", "every_row", "first_row"),
    [
        (STRIDED, CONVOLUTION, [252.75, 25], [250.25, 25]),
        (STRIDED, IN_A_BRANCH, [252.75, 25], [250.25, 25]),
        (SUBMANIFOLD, CONVOLUTION, [275.25, 27.75, 27.5, 250.25], [275.25, 25.25, 277.5, 250.25]),
        (STRIDED, pooling("average"), [337, 100], [500.5, 100]),
        (SUBMANIFOLD, pooling("sum"), [1101, 111, 110, 1001], [1101, 101, 1110, 1001]),
        (SUBMANIFOLD, pooling("max"), [1000, 100, 100, 1000], [1000, 100, 1000, 1000]),
    ],
    ids=range(6),
)
def test_each_version_keeps_its_meaning(window, layer, every_row, first_row, tmp_path):
    inputs = {"coords": COORDS, "features": np.float32(FEATURES)}
    assert_gives(saved(tmp_path, text(window, layer), 4), inputs, np.float32(every_row)[:, None])
    assert_gives(saved(tmp_path, text(window, layer, lenient=1), 3), inputs, np.float32(first_row)[:, None])


def test_a_sites_sum_may_be_beyond_float16(tmp_path):
    inputs = {"coords": np.zeros((3, 2), np.int32), "features": np.full((3, 1), 32768, np.float16)}
    assert_gives(saved(tmp_path, text(STRIDED, CONVOLUTION, dtype="float16"), 4), inputs, np.float16([[24576]]))


@pytest.mark.parametrize("layer", [CONVOLUTION, pooling("average"), pooling("max")], ids=range(3))
def test_no_sites(layer, tmp_path):
    inputs = {"coords": COORDS[:0], "features": np.zeros((0, 1), np.float32)}
    assert_gives(saved(tmp_path, text(SUBMANIFOLD, layer), 4), inputs, inputs["features"])


def test_version_3_has_no_such_rulebook(tmp_path):
    with pytest.raises(ValueError, match="unsupported ops: Rulebook"):
        oddconv.load(saved(tmp_path, text(STRIDED, CONVOLUTION), 3))
