"""Rulebooks and sparse layers in a built library: the bits of a loaded model, and its refusals."""

import warnings

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.native.support import Pair, build_into

REFUSAL = (Fail, InvalidArgument, RuntimeException)
GRID = (9, 12, 14)
HALVING = "kernel_shape = [3, 3, 2], strides = [2, 2, 2], pads = [1, 1, 0, 1, 1, 0]"
CROSS = [0, 0, 0, 0, 0, 1, 0, 0, -1, 0, 2, 0, -3, 0, 0]

pytestmark = pytest.mark.filterwarnings("ignore:some indices lie past the end")


def saved(folder, inputs, outputs, body, weights=(), dtype=np.float32):
    """`weights` gives the shape of each constant."""
    header = '<ir_version: 9, opset_import: ["" : 19, "oddconv" : 4]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, shape in dict(weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape).astype(dtype), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def floats(names, dtype="float"):
    return ", ".join(f"{dtype}[?, ?] {name}" for name in names.split())


def sites(arrangement, count, grid=GRID, batch=2):
    rng = np.random.default_rng(count)
    drawn = rng.integers(0, (batch, *grid), (count, 1 + len(grid)), np.int32)
    if arrangement == "repeated":
        return rng.permutation(np.concatenate([drawn, drawn[::3], drawn[::6]]))
    distinct = np.unique(drawn, axis=0)
    return distinct if arrangement == "sorted" else rng.permutation(distinct)


def with_features(coords, dtype=np.float32):
    return {"coords": coords, "x": np.random.default_rng(1).standard_normal((len(coords), 4)).astype(dtype)}


def on_grid(coords, extent=(2, *GRID)):
    weight = np.random.default_rng(2).standard_normal((18, 4, 4), np.float32)
    return with_features(coords) | {"extent": np.int64(extent), "given": weight}


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """Every kind of rulebook and of layer, for each value of `lenient`."""

    def network(lenient):
        rulebook = f"oddconv.Rulebook<lenient = {lenient}, kind ="
        body = f"""
            same, c0, e0 = {rulebook} "submanifold", kernel_shape = [3, 3, 2], dilations = [1, 2, 1]>(coords, extent)
            down, coarse, half = {rulebook} "strided", {HALVING}>(coords, extent)
            up, fine, twice = {rulebook} "transposed", {HALVING}, output_padding = [1, 0, 0]>(coords, extent)
            back, c1, e1 = {rulebook} "inverse", {HALVING}>(coarse, half, coords, extent)
            plain = oddconv.SparseConv<relu = 1>(x, w, same, bias, x)
            grouped = oddconv.SparseConv<group = 2>(plain, w2, down)
            channelwise = oddconv.SparseConv<group = 4>(x, w4, up, bias)
            restored = oddconv.SparseConv(grouped, given, back)
            largest = oddconv.SparsePool<mode = "max">(x, down)
            mean = oddconv.SparsePool<mode = "average">(x, same)
            total = oddconv.SparsePool<mode = "sum">(x, up)"""
        inputs = "int32[n, 4] coords, float[n, 4] x, int64[4] extent, float[18, 4, 4] given"
        outputs = floats("plain grouped channelwise restored largest mean total")
        outputs += ", int32[?, 4] coarse, int32[?, 4] fine, int64[4] half, int64[4] twice"
        weights = {"w": (18, 4, 4), "w2": (18, 2, 4), "w4": (18, 1, 4), "bias": (4,)}
        return Pair(saved(tmp_path_factory.mktemp("network"), inputs, outputs, body, weights))

    return [network(lenient) for lenient in range(3)]


def test_every_node_is_in_the_library(networks):
    assert networks[2].nodes == 11


@pytest.mark.parametrize("lenient", range(3))
@pytest.mark.parametrize("count", [0, 1, 40, 2500])
@pytest.mark.parametrize("arrangement", ["sorted", "unsorted"])
def test_distinct_sites(networks, lenient, count, arrangement):
    for batch in (2, 5, -1):
        found = networks[lenient].assert_same_bits(on_grid(sites(arrangement, count), (batch, *GRID)))
        assert found["half"].tolist() == [batch, 5, 6, 7]


@pytest.mark.parametrize("lenient", [1, 2])
@pytest.mark.parametrize("count", [1, 40, 2500])
def test_repeated_sites(networks, lenient, count):
    feeds = on_grid(sites("repeated", count))
    feeds["x"][-1, 0] = np.nan
    networks[lenient].assert_same_bits(feeds)


@pytest.mark.parametrize("lenient", [1, 2])
def test_sites_past_the_end(networks, lenient):
    coords = sites("repeated", 300, grid=(12, 13, 20))
    with pytest.warns(UserWarning, match="past the end"):
        networks[lenient].assert_same_bits(on_grid(coords))
    coords[0, 3] = 2**31 - 1  # which needs 64-bit keys
    networks[lenient].assert_same_bits(on_grid(coords))


def test_a_grid_that_needs_64_bit_keys(networks):
    coords = sites("unsorted", 2500) + np.int32([0, 70_000, 0, 99_000])
    networks[0].assert_same_bits(on_grid(coords, (2, 100_000, 100_000, 100_000)))


def assert_both_refuse(pair, feeds, message):
    with pytest.raises(REFUSAL, match=message):
        pair.run(feeds)
    with pytest.raises(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pair.loaded.run(feeds)


@pytest.mark.parametrize(
    ("lenient", "rows", "extent", "message"),
    [
        (2, [[0, 1, -1, 1]], (2, *GRID), r"reach from \(0, 1, -1, 1\) to .* outside the grid \(9, 12, 14\)"),
        (2, [[-(2**31), 1, 1, 1]], (-1, *GRID), "outside the grid"),
        (2, [[2, 1, 1, 1]], (2, *GRID), "with batch size 2"),
        (2, [[0, 1, 1, 1]], (0, *GRID), "with batch size 0"),
        (0, [[0, 9, 1, 1]], (2, *GRID), "outside the grid"),
        (0, [[0, 1, 1, 1]] * 2, (2, *GRID), "duplicate"),
        (2, [[0, 50, 1, 1]], (2, *GRID), "outside the grid"),
        (1, [[0, *[2**31 - 1] * 3]], (2, *GRID), "too large for 64-bit keys"),
        (0, [[0, 0, 0, 0]], (2, 2**21, 2**21, 2**21), "too large for 64-bit keys"),
        (0, [[0, 0, 0, 0]], (2**62, *GRID), "too large for 64-bit keys"),
        (0, [[0, 0, 0, 0]], (2, 2**63 - 1, 2, 2), "too large|does not fit"),
        (0, [[0, 0, 0, 0]], (2, 2**30 + 9, 2, 2), "does not fit int32"),
        (0, [[0, 0, 0, 0]], (2, 9, 0, 9), "positive grid sizes"),
        (0, [[0, 0, 0, 0]], (-2, *GRID), "positive grid sizes"),
        (0, [[0, 0, 0, 0]], (2, 9, 9, 1), "leaves no output"),
    ],
    ids=range(15),
)
def test_bad_sites_and_grids(networks, lenient, rows, extent, message):
    assert_both_refuse(networks[lenient], on_grid(np.int32(rows), extent), message)


def test_features_of_other_sites(networks):
    feeds = on_grid(sites("sorted", 40))
    assert_both_refuse(networks[2], feeds | {"x": feeds["x"][:7]}, r"features must have shape \[\d+, 4\], got \[7, 4\]")


@pytest.fixture(scope="module")
def gridless(tmp_path_factory):
    body = f"""
        same = oddconv.Neighbours<rank = 3, offsets = {CROSS}>(coords)
        floored = oddconv.Cells<cell = [2, 3, 2]>(coords)
        grown = oddconv.Cells<cell = [1, 1, 2], offsets = {CROSS}>(targets)
        onto = oddconv.Neighbours<rank = 3, offsets = {CROSS}>(coords, targets)
        near = oddconv.SparseConv(x, w, same)
        mean = oddconv.SparsePool<mode = "average">(x, onto)"""
    inputs = "int32[n, 4] coords, float[n, 4] x, int64[m, 4] targets"
    outputs = floats("near mean") + ", int32[?, 4] floored, int64[?, 4] grown"
    return Pair(saved(tmp_path_factory.mktemp("gridless"), inputs, outputs, body, {"w": (5, 4, 4)}))


@pytest.mark.parametrize("arrangement", ["sorted", "unsorted", "repeated"])
@pytest.mark.parametrize(("count", "targets"), [(0, 0), (0, 9), (9, 0), (1, 1), (2500, 1500)])
def test_sites_with_no_grid(gridless, arrangement, count, targets):
    for centre, outlier in [(-5, 0), (2**30, 0), (-5, 100_000)]:
        feeds = with_features(sites(arrangement, count) + centre)
        feeds["coords"][:1, 1:] -= outlier
        gridless.assert_same_bits(feeds | {"targets": sites(arrangement, targets).astype(np.int64) + centre})


@pytest.mark.parametrize(
    ("coords", "targets", "message"),
    [
        ([[0, 0, 0, 0], [0, *[2**30] * 3]], [[0, 0, 0, 0]], "too far apart"),
        ([[0, 0, -(2**31), 0]], [[0, 0, -(2**31), 0]], "does not fit int32"),
        ([[0, 0, 0, 0]], [[0, 0, 0, 2**63 - 1], [0, 0, 0, -(2**63)]], "too large"),
    ],
    ids=range(3),
)
def test_sites_out_of_range(gridless, coords, targets, message):
    assert_both_refuse(gridless, with_features(np.int32(coords)) | {"targets": np.int64(targets)}, message)


@pytest.fixture(scope="module", params=[np.float32, np.float16, np.float64], ids=lambda dtype: dtype.__name__)
def residuals(request, tmp_path_factory):
    name = {np.float32: "float", np.float16: "float16", np.float64: "double"}[request.param]
    body = """
        extent = Constant<value = int32[4] {2, 9, 12, 14}>()
        table, c, e = oddconv.Rulebook<kind = "submanifold", kernel_shape = [3, 1, 3], lenient = 2>(coords, extent)
        by_row = oddconv.SparseConv<relu = 1>(x, w, table, bias, rows)
        by_column = oddconv.SparseConv<relu = 1>(x, w, table, bias, column)
        by_constant = oddconv.SparseConv(x, w, table, bias, row)
        mean = oddconv.SparsePool<mode = "average">(x, table)"""
    inputs = f"int32[n, 4] coords, {name}[n, 4] x, {name}[r, 4] rows, {name}[n, 1] column"
    weights = {"w": (9, 4, 4), "bias": (4,), "row": (1, 4)}
    outputs = floats("by_row by_column by_constant mean", name)
    pair = Pair(saved(tmp_path_factory.mktemp("residuals"), inputs, outputs, body, weights, request.param))

    def feeds(coords, rows):
        given = with_features(coords, request.param)
        residual = np.random.default_rng(3).standard_normal((rows, 4)).astype(request.param)
        return given | {"rows": residual, "column": given["x"][:, :1].copy()}

    return pair, feeds


def test_residuals_broadcast(residuals):
    pair, feeds = residuals
    for coords in (sites("unsorted", 600), sites("repeated", 600), sites("sorted", 0)):
        for rows in (len(coords), 1):
            assert pair.assert_same_bits(feeds(coords, rows))["by_row"].shape == (len(coords), 4)
    for rows in (0, 70):
        assert pair.assert_same_bits(feeds(sites("sorted", 1), rows))["by_row"].shape == (rows, 4)


def test_a_residual_of_other_sites(residuals):
    pair, feeds = residuals
    assert_both_refuse(pair, feeds(sites("sorted", 40), 7), "residual must have as many rows or one, got 7")


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_other_ranks_in_int64(rank, tmp_path):
    grid = (300, 7, 6, 5)[:rank]
    body = f"""
        extent = Constant<value = int64[{rank + 1}] {{-1, {str(list(grid))[1:-1]}}}>()
        table, made, e = oddconv.Rulebook<kind = "strided", kernel_shape = {[3] * rank}, strides = {[2] * rank},
            lenient = 2>(coords, extent)
        y = oddconv.SparsePool<mode = "sum">(x, table)"""
    outputs = "float[?, 4] y, int64[?, ?] made"
    pair = Pair(saved(tmp_path, f"int64[n, {rank + 1}] coords, float[n, 4] x", outputs, body))
    for arrangement in ("sorted", "repeated"):
        assert len(pair.assert_same_bits(with_features(sites(arrangement, 1500, grid).astype(np.int64)))["y"]) > 100


def test_a_table_from_elsewhere_is_refused(tmp_path):
    path = saved(
        tmp_path, "int32[3, n] table, float[n, 4] x", floats("y"), 'y = oddconv.SparsePool<mode = "max">(x, table)'
    )
    with pytest.raises(ValueError, match="must come straight from a Rulebook"):
        build_into(tmp_path / "built", path)
