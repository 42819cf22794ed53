"""Converted models on full-size grids: right in onnxruntime, and in OpenVINO right or refused at loading."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import oddconv
from oddconv.models import conversion, schema
from tests.models.graphs import floats

SECOND = (41, 1600, 1408)


@pytest.fixture(scope="module")
def openvino():
    """A function that loads a serialised model there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino_telemetry", None)  # or the import reports itself over the network
        core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    return lambda content: core.compile_model(core.read_model(content), "CPU", settings)


def saved(folder, inputs, outputs, body, **constants):
    declared = ", ".join(
        f"{'float' if x.dtype == np.float32 else x.dtype}[{', '.join(['?', *map(str, x.shape[1:])])}] {name}"
        for name, x in inputs.items()
    )
    header = f'<ir_version: 9, opset_import: ["" : 19, "oddconv" : {schema.VERSION}]>'
    model = onnx.parser.parse_model(f"{header} g ({declared}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def assert_same(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.shape == wanted.shape
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4)
        else:
            np.testing.assert_array_equal(actual, wanted)


def check(path, inputs, openvino, loads=False, refusal="string"):
    expected = list(oddconv.load(path).run(inputs).values())
    content = conversion.convert(path)
    assert_same(onnxruntime.InferenceSession(content).run(None, inputs), expected)
    path.write_bytes(content)
    assert_same(oddconv.load(path).run(inputs).values(), expected)
    if loads:
        assert_same(openvino(content)(inputs).to_tuple(), expected)
    else:
        with pytest.raises(RuntimeError, match=refusal):
            openvino(content)


def clusters(batches, *corners, dtype=np.int32, seed=0):
    """Shuffled sites with their features: half of a cube of side 3 at each corner, in each batch."""
    rng = np.random.default_rng(seed)
    cube = np.argwhere(np.ones((1, 3, 3, 3)))
    sites = np.concatenate([cube + (batch, *corner) for batch in batches for corner in corners])  # noqa: RUF005
    coords = rng.permutation(sites)[: len(sites) // 2].astype(dtype)
    return {"coords": coords, **floats(seed, features=(len(coords), 2))}


CORNERS = ((0, 0, 0), (20, 801, 1405), (20, 802, 0), (38, 1597, 1405))
WINDOW = "kernel_shape = [3, 3, 3], strides = [2, 2, 2], pads = [1, 1, 1, 1, 1, 1]"
ON_A_GRID = f"""
    near, same, grid = oddconv.Rulebook<kind = "submanifold", kernel_shape = [3, 3, 3], lenient = 1>(coords, extent)
    a = oddconv.SparseConv(features, w, near)
    down, coarse, small = oddconv.Rulebook<kind = "strided", {WINDOW}>(coords, extent)
    b = oddconv.SparseConv(a, w, down)
    pooled = oddconv.SparsePool<mode = "max">(a, down)
    back, again, large = oddconv.Rulebook<kind = "inverse", {WINDOW}>(coarse, small, coords, extent)
    c = oddconv.SparseConv(b, w, back)
    up, fine, larger = oddconv.Rulebook<kind = "transposed", {WINDOW}>(coarse, small)
    d = oddconv.SparseConv(pooled, w, up)
    sites, y = oddconv.SparseAdd(coords, c, fine, d)"""
OFFSETS = "offsets = [0, 0, 0, 0, 0, 1, 0, -1, 0, 1, 1, -1]"
GRIDLESS = f"""
    floored = oddconv.Cells<cell = [2, 2, 3]>(coords)
    sites = oddconv.Cells<cell = [1, 2, 1], {OFFSETS}>(coords)
    table = oddconv.Neighbours<rank = 3, {OFFSETS}>(coords, sites)
    y = oddconv.SparsePool<mode = "average">(features, table)"""


@pytest.mark.parametrize("batches", [(), (0, 24, 47)], ids=str)
def test_layers_on_seconds_grid(batches, openvino, tmp_path):
    """Keys pass 2^24 within a scan, 2^31 in the 24th, and 2^32 in the 47th."""
    inputs = {name: x[: None if batches else 0] for name, x in clusters(batches or (0,), *CORNERS).items()}
    outputs = "int32[?, 4] sites, float[?, 2] y"
    weights = floats(w=(27, 2, 2))["w"] / 4
    check(saved(tmp_path, inputs, outputs, ON_A_GRID, extent=[-1, *SECOND], w=weights), inputs, openvino)


@pytest.mark.parametrize(
    "corners", [((-20, -800, -700), (2000, 2000, 2000)), ((0, -(2**40) - 1, 2**55 + 1),)], ids=["wide", "far"]
)
def test_sites_with_no_grid(corners, openvino, tmp_path):
    inputs = clusters((0, 1), *corners, dtype=np.int64)
    outputs = "int64[?, 4] floored, int64[?, 4] sites, float[?, 2] y"
    check(saved(tmp_path, inputs, outputs, GRIDLESS), inputs, openvino)


def test_keys_past_int64_stop_onnxruntime_too(tmp_path):
    inputs = clusters((0,), (0, 0, 0), (2**22, 2**22, 2**22))
    content = conversion.convert(saved(tmp_path, inputs, "float[?, 2] y", GRIDLESS))
    with pytest.raises(Exception, match=r"under 2\^62 cells"):
        onnxruntime.InferenceSession(content).run(None, inputs)


@pytest.mark.parametrize(
    "node",
    [
        "sites, y = oddconv.Coalesce(coords, features)",
        "sites, y = oddconv.SparseAdd(coords, features, coords, features)",
        "sites = oddconv.Cells<cell = [2, 2, 2]>(coords)",
        f"sites = oddconv.Neighbours<rank = 3, {OFFSETS}>(coords)",
        f'table, sites, grid = oddconv.Rulebook<kind = "strided", {WINDOW}>(coords, extent)',
    ],
    ids=["coalesce", "add", "cells", "neighbours", "rulebook"],
)
def test_each_node_alone_with_a_fixed_count_of_sites(node, openvino, tmp_path):
    """The shape of the coordinates is then a constant, which a runtime may fold."""
    inputs = clusters((0, 30), *CORNERS)
    path = saved(tmp_path, inputs, "int32[?, ?] sites", node, extent=[31, *SECOND])
    model = onnx.load(path)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = len(inputs["coords"])
    onnx.save(model, path)
    check(path, inputs, openvino)


def test_a_dense_tensor_of_over_2_to_the_24_cells(openvino, tmp_path):
    inputs = clusters((0,), (0, 0, 0), (5, 1597, 1405))
    inputs["features"] = inputs["features"][:, :1].copy()
    body = """
        dense = oddconv.ToDense(coords, features, extent)
        y = Slice(dense, starts, ends)
        total = ReduceL1(dense)"""
    constants = {"extent": [1, 8, *SECOND[1:]], "starts": [0, 0, 4, 1595, 1400], "ends": [1, 1, 8, *SECOND[1:]]}
    outputs = "float[?, ?, ?, ?, ?] y, float[?, ?, ?, ?, ?] total"
    check(saved(tmp_path, inputs, outputs, body, **constants), inputs, openvino, loads=True)


def test_an_image_of_over_2_to_the_24_pixels(openvino, tmp_path):
    side = 4200
    image = np.zeros((1, 1, side, side), np.float32)
    image[..., -8:, :] = floats(x=(8, side))["x"]
    offset = np.random.default_rng(0).integers(-8, 8, (1, 2, 2, 2)).astype(np.float32) / 4
    inputs = {"x": image, "offset": offset}
    body = f'y = oddconv.DeformConv<strides = [{side - 3}, {side - 3}], border = "edge">(x, w, offset)'
    path = saved(tmp_path, inputs, "float[?, ?, ?, ?] y", body, w=np.ones((1, 1, 1, 1), np.float32))
    check(path, inputs, openvino, loads=True)


def test_a_dtype_view(openvino, tmp_path):
    inputs = {"x": np.int32([[2**30 + 1, -(2**24) - 1]])}
    body = f"y = oddconv.ViewDtype<source = {onnx.TensorProto.INT32}, to = {onnx.TensorProto.INT16}>(x)"
    check(saved(tmp_path, inputs, "int16[?, ?] y", body), inputs, openvino)


def test_attention_at_locations_that_are_not_finite(openvino, tmp_path):
    inputs = floats(value=(1, 20, 1, 4), locations=(1, 6, 1, 1, 1, 2), weights=(1, 6, 1, 1, 1))
    inputs["locations"][:] = 0.4
    inputs["locations"][0, :4, 0, 0, 0, 0] = [np.nan, np.inf, -np.inf, 1e30]
    body = "y = oddconv.DeformAttention(value, shapes, locations, weights)"
    check(saved(tmp_path, inputs, "float[?, ?, ?] y", body, shapes=[[4, 5]]), inputs, openvino, loads=True)


@pytest.mark.parametrize(
    ("site", "lenient", "message"),
    [((0, 1, -1), 1, "inside"), ((0, 1, 5), 0, "inside"), ((1, 0, 0), 0, "inside"), ((0, 0, 4), 0, "twice")],
    ids=["negative", "past the end", "past the batch", "repeated"],
)
def test_sites_that_a_loaded_model_refuses_stop_a_converted_one(site, lenient, message, tmp_path):
    inputs = {"coords": np.int32([(0, 0, 4), site])}
    body = f'y, c, e = oddconv.Rulebook<kind = "strided", kernel_shape = [3, 3], lenient = {lenient}>(coords, extent)'
    path = saved(tmp_path, inputs, "int32[?, ?] y", body, extent=[1, 5, 5])
    with pytest.raises(ValueError):
        oddconv.load(path).run(inputs)
    with pytest.raises(Exception, match=message):
        onnxruntime.InferenceSession(conversion.convert(path)).run(None, inputs)


@pytest.mark.parametrize(
    ("node", "output", "refusal"),
    [
        ("FarthestPoints(x, picks)", "int64[?]", "string|Loop"),
        ("NearestPoints<k = 2>(x, x)", "int64[?, 2]", "string"),
        ("PointsWithin<k = 2>(x, x, radius)", "int64[?, 2]", "string"),
        ("GatherRows(x, rows)", "float[?, 2, 3]", "string"),
    ],
)
def test_point_nodes(node, output, refusal, openvino, tmp_path):
    inputs = {**floats(x=(30, 3)), "rows": np.int64([[4, -1], [29, 0]])}
    path = saved(tmp_path, inputs, f"{output} y", f"y = oddconv.{node}", picks=[4], radius=1.0)
    check(path, inputs, openvino, refusal=refusal)
