"""ONNX files as exporters really write them, and damaged ones."""

import random

import numpy as np
import onnx
import pytest
import torch

import oddconv
from oddconv.cli import main
from oddconv.models.conversion import convert
from oddconv.models.onnx_tools import runtime
from tests.models.graphs import assert_gives, floats, save


def sampled(folder, domain, opset, inputs, attributes):
    x, grid = (f"{'double' if a.dtype == np.float64 else 'float'}[{', '.join('?' * a.ndim)}]" for a in inputs.values())
    text = f"({x} x, {grid} grid) => ({x} y) {{ s = {domain}grid_sampler<{attributes}>(x, grid) y = Neg(s) }}"
    return save(folder, text, opset)


@pytest.mark.parametrize(("domain", "opset"), [("mmdeploy.", 11), ("mmcv.", 17), ("", 20)])
@pytest.mark.parametrize(("mode", "border", "corners"), [(0, 0, 0), (1, 1, 1), (0, 2, 1), (2, 0, 0)])
def test_the_vendors_grid_sampler(domain, opset, mode, border, corners, tmp_path):
    inputs = floats(x=(2, 3, 5, 6), grid=(2, 4, 7, 2))
    attributes = f"interpolation_mode = {mode}, padding_mode = {border}, align_corners = {corners}"
    expected = torch.grid_sampler(*map(torch.from_numpy, inputs.values()), mode, border, bool(corners))
    assert_gives(sampled(tmp_path, domain, opset, inputs, attributes), inputs, -expected)


@pytest.mark.parametrize(("rank", "dtype"), [(3, np.float32), (2, np.float64)])
def test_the_vendors_grid_sampler_on_volumes_and_float64(rank, dtype, tmp_path):
    shapes = {"x": (1, 2, *(3, 4, 5)[:rank]), "grid": (1, *(2, 3, 2)[:rank], rank)}
    inputs = {name: array.astype(dtype) for name, array in floats(**shapes).items()}
    expected = torch.grid_sampler(*map(torch.from_numpy, inputs.values()), 0, 1, False)
    assert_gives(sampled(tmp_path, "mmdeploy.", 11, inputs, "padding_mode = 1"), inputs, -expected)


def test_an_unknown_sampling_mode_is_refused(tmp_path):
    with pytest.raises(ValueError, match="interpolation_mode=3"):
        oddconv.load(sampled(tmp_path, "mmcv.", 11, floats(x=(1,) * 4, grid=(1,) * 4), "interpolation_mode = 3"))


@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8"])
def test_unique_rows_of_narrow_integers(dtype, tmp_path):
    text = f"({dtype}[n, 2] x) => ({dtype}[m, 2] y, int64[n] which) {{ y, first, which = Unique<axis = 0>(x) }}"
    inputs = {"x": np.array([[2, 1], [0, 3], [2, 1]], dtype)}
    assert_gives(save(tmp_path, text), inputs, [[0, 3], [2, 1]], [1, 0, 1])
    assert oddconv.load(tmp_path).run(inputs)["y"].dtype == dtype


@pytest.mark.parametrize(
    ("node", "dtype", "expected"),
    [
        ("Where(x, x, x)", "bool", [False, True, True]),
        ("Max(x, x)", "int16", [0, 20000, 30000]),
        ("CumSum(x, axis)", "uint32", [0, 20000, 50000]),
        ('Einsum<equation = "i,i->i">(x, x)', "int16", [0, -31744, -5888]),
    ],
)
def test_other_integers_that_onnxruntime_has_no_kernel_for(node, dtype, expected, tmp_path):
    path = save(tmp_path, f"({dtype}[3] x) => ({dtype}[3] y) {{ y = {node} }}", weights={"axis": np.array(0)})
    found = oddconv.load(path).run({"x": np.array([0, 20000, 30000], dtype)})["y"]
    np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


def calling(folder, opset, body):
    function = f'<domain: "local", opset_import: ["" : {opset}]> F (a) => (b) {{ b = {body} }}'
    return save(folder, f"(float[1, 2, 2] x) => (float[1, ?, 2] y) {{ y = local.F(x) }} {function}", 19)


@pytest.mark.parametrize("opset", [14, 18, 20])
def test_a_local_function_of_another_opset(opset, tmp_path):
    assert_gives(calling(tmp_path, opset, "Relu(a)"), {"x": np.float32([[[-1, 2], [3, -4]]])}, [[[0, 2], [3, 0]]])


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (11, "Softmax(a)", np.full((1, 2, 2), 0.25)),  # over every axis but the first, until opset 13
        (13, "ReduceMean<axes = [1]>(a)", [[[1, 1]]]),
        (18, "Cast<to = 1>(a)", np.ones((1, 2, 2))),
    ],
)
def test_a_local_function_keeps_the_meaning_of_its_own_opset(opset, body, expected, tmp_path):
    assert_gives(calling(tmp_path, opset, body), {"x": np.ones((1, 2, 2), np.float32)}, expected)


def test_a_local_function_that_cannot_be_converted_is_named(tmp_path):
    with pytest.raises(ValueError, match="'F' from opset 20 to the model's 19"):
        oddconv.load(calling(tmp_path, 20, "Gelu(a)"))


@pytest.mark.parametrize("groups", [1, 2], ids=["dense", "depthwise"])
def test_an_empty_auto_pad_leaves_the_pads_in_force(groups, tmp_path):
    inputs, weights = floats(x=(1, 2, 3, 3)), floats(1, w=(2, 1, 3, 3))
    node = f'ConvTranspose<auto_pad = "", pads = [1, 1, 1, 1], group = {groups}>(x, w)'
    path = save(tmp_path, f"(float[1, 2, 3, 3] x) => (float[?, ?, ?, ?] y) {{ y = {node} }}", weights=weights)
    x, weight = map(torch.from_numpy, (inputs["x"], weights["w"]))
    assert_gives(path, inputs, torch.conv_transpose2d(x, weight, padding=1, groups=groups))


def test_convert_for_an_onnxruntime_without_deform_conv(small_model, monkeypatch):
    inputs, kernels = floats(x=(1, 1, 3, 3), offset=(1, 2, 3, 3)), runtime.kernels()
    monkeypatch.setattr(
        runtime, "kernels", lambda: {key: kernels[key] for key in kernels.keys() - {("", "DeformConv")}}
    )
    assert "DeformConv" not in {node.op_type for node in onnx.load_from_string(convert(small_model)).graph.node}
    assert_gives(small_model, inputs, oddconv.load(small_model).run(inputs)["y"])


@pytest.fixture
def small_model(tmp_path):
    text = """(float[1, 1, 3, 3] x, float[1, 2, 3, 3] offset) => (float[1, 1, 3, 3] y) {
        a = LeakyRelu<alpha = 0.5>(x)
        y = mmcv.MMCVDeformConv2d<stride = [1, 1], deform_groups = 1>(a, offset, w) }"""
    return save(tmp_path, text, 13, floats(w=(1, 1, 1, 1)))


def test_an_attribute_without_a_type_is_named(small_model):
    model = onnx.load(small_model)
    model.graph.node[0].attribute[0].ClearField("type")
    onnx.save(model, small_model)
    with pytest.raises(ValueError, match=r"LeakyRelu.*malformed"):
        oddconv.load(small_model)


@pytest.mark.filterwarnings("ignore:.*its dialect does not define")
def test_a_damaged_file_gives_one_line(small_model, capfd, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])  # pytest's own would swallow a library's lines
    whole, rng, refused = small_model.read_bytes(), random.Random(0), 0
    for position in range(0, len(whole), 2):
        small_model.write_bytes(whole[:position] + bytes([rng.randrange(128)]) + whole[position + 1 :])
        status = main(["convert", str(small_model), str(small_model.with_name("out.onnx"))])
        lines = capfd.readouterr().err.splitlines()
        assert (status, [line[:9] for line in lines]) in ((0, []), (2, ["oddconv: "])), (position, lines)
        refused += status == 2
    assert refused > 50
