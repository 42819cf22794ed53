"""Graph structure, passes and bad input. Plain onnxruntime gives the answers where it opens the file."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import oddconv
from oddconv.models import schema
from tests.models.graphs import OLD_RUNTIME, assert_gives, floats, save

WEIGHTS = floats(w=(4, 4, 3, 3), predict=(27, 4, 3, 3), up=(4, 1, 4, 4), scale=(4,), shift=(4,), mean=(4,)) | {
    "variance": np.float32([0.5, 1, 2, 3]),
    "parts": np.array([9, 9, 9]),
}
WEIGHTS["predict"] *= 0.1
HEADER = "(float[N, 4, H, W] x) => (float[N, 4, ?, ?] y)"
LAYER = """
    p = Conv<pads = [1, 1, 1, 1]>(x, predict)
    first, second, logits = Split<axis = 1>(p, parts)
    offset = Concat<axis = 1>(first, second)
    mask = Sigmoid(logits)
    d = DeformConv<pads = [1, 1, 1, 1]>(x, w, offset, , mask)
    n = BatchNormalization(d, scale, shift, mean, variance)
    s = Add(n, x)
    r = Relu(s)
"""
UPSAMPLED = f"{HEADER} {{ {LAYER} y = ConvTranspose<group = 4, strides = [2, 2], pads = [1, 1, 1, 1]>(r, up) }}"
X = floats(x=(2, 4, 5, 6))


def plain(path, inputs):
    if OLD_RUNTIME:
        pytest.skip("an older onnxruntime may lack DeformConv")
    return onnxruntime.InferenceSession(path).run(None, inputs)


@pytest.fixture
def path(tmp_path):
    return save(tmp_path, UPSAMPLED, weights=WEIGHTS)


def test_norm_residual_relu_and_offset_packing_fold_into_our_node(path):
    steps = oddconv.load(path).profile(X)
    assert [(step.op, step.kernel) for step in steps[1:]] == [
        ("DeformConv", "tiled"),
        ("DepthwiseConvTranspose", "phased"),
    ]
    assert steps[0].name == "Conv"
    assert_gives(path, X, *plain(path, X))


def test_a_value_with_another_reader_is_not_folded_away(tmp_path):
    path = save(
        tmp_path,
        f"(float[N, 4, H, W] x) => (float[?, ?, ?, ?] r, float[?, ?, ?, ?] d, float[?, ?, ?, ?] mask) {{ {LAYER} }}",
        weights=WEIGHTS,
    )
    assert_gives(path, X, *plain(path, X))


def test_shapes_may_change_and_results_are_the_callers_own(path):
    model, inputs = (
        oddconv.load(path),
        [floats(seed, x=shape) for seed, shape in enumerate([(1, 4, 60, 70), (3, 4, 2, 2), (1, 4, 60, 70)])],
    )
    for outputs, feeds in zip([model.run(feeds) for feeds in inputs], inputs, strict=True):
        np.testing.assert_allclose(outputs["y"], plain(path, feeds)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('strides = [1, 2], auto_pad = "SAME_UPPER"', [1, 2, 13, 20, 130, 200]),
        ('strides = [1, 2], auto_pad = "SAME_LOWER"', [2, 13, 20, 130, 200, 300]),
        ('strides = [1, 4], auto_pad = "SAME_UPPER"', [1, 2, 3, 0, 10, 20, 30, 0, 100, 200, 300]),
        ("strides = [1, 2], output_shape = [1, 5]", [2, 13, 20, 130, 200]),
    ],
)
def test_transposed_padding_rules(attributes, expected, tmp_path):
    text = f"(float[1, 2, 1, 3] x) => (float[1, 2, 1, ?] y) {{ y = ConvTranspose<group = 2, {attributes}>(x, w) }}"
    model = oddconv.load(save(tmp_path, text, weights={"w": np.tile(np.float32([1, 2, 3]), (2, 1, 1, 1))}))
    assert model.steps[0][1] == "DepthwiseConvTranspose"
    assert model.run({"x": np.tile(np.float32([1, 10, 100]), (1, 2, 1, 1))})["y"][0, :, 0].tolist() == [expected] * 2


def test_vendor_nodes_in_a_branch_a_loop_and_a_function(tmp_path):
    inputs, vendor = floats(x=(1, 4, 5, 6), offset=(1, 18, 5, 6)), "mmcv.MMCVDeformConv2d<padding = [1, 1]>"
    image = "float[1, 4, 5, 6]"
    text = f"""({image} x, float[1, 18, 5, 6] offset, bool flag) => ({image} y) <int64 twice = {{2}}> {{
        a = local.Layer(x, offset, w)
        b = If(flag) <
            then_branch = yes () => ({image} t) {{ t = {vendor}(a, offset, w) }},
            else_branch = no () => ({image} e) {{ e = Identity(a) }}>
        y = Loop(twice, , b) <body = turn (int64 i, bool go, {image} old) => (bool on, {image} new) {{
            on = Identity(go)
            new = {vendor}(old, offset, w) }}>
    }}
    <domain: "local", opset_import: ["" : 16, "mmcv" : 1]> Layer (i, o, f) => (out) {{ out = {vendor}(i, o, f) }}"""
    path, results = save(tmp_path, text, 16, {"w": WEIGHTS["w"]}), [inputs["x"]]
    for _ in range(4):
        results.append(oddconv.deform_conv2d(results[-1], inputs["offset"], WEIGHTS["w"], padding=1))
    for flag in (False, True):
        assert_gives(path, inputs | {"flag": np.array(flag)}, results[3 + flag])


def test_weights_in_a_side_file(tmp_path):
    path = save(tmp_path, UPSAMPLED, weights=WEIGHTS, save_as_external_data=True, location="side", size_threshold=200)
    assert_gives(path, X, *plain(path, X))
    (tmp_path / "side").unlink()
    with pytest.raises((ValueError, FileNotFoundError), match="side"):
        oddconv.load(path)


_model = None


def _run_inherited(inputs):
    return _model.run(inputs)["y"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_and_forks_share_a_model(path):
    global _model
    _model, inputs = oddconv.load(path), [floats(n, x=(1, 4, 20 + n % 3, 30)) for n in range(12)]
    expected = list(map(_run_inherited, inputs))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(_run_inherited, inputs))
    with multiprocessing.get_context("fork").Pool(2) as children:
        results += children.map_async(_run_inherited, inputs).get(120)
    for actual, wanted in zip(results, expected * 2, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"missing inputs \['x'\]"),
        (X | {"z": 1}, r"unknown inputs \['z'\]"),
        ({"x": X["x"].astype(float)}, "must be float32"),
        ({"x": X["x"][:, :3]}, r"must have shape \[N, 4, H, W\]"),
        (X["x"], "must be a dict"),
    ],
)
def test_bad_inputs_are_named(inputs, message, path):
    with pytest.raises((ValueError, TypeError), match=message):
        oddconv.load(path).run(inputs)


def test_every_node_that_nobody_runs_is_named_at_load_time(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)(?=.*Frob)(?=.*Nicate)(?=.*acme)(?=.*19)"):
        oddconv.load(save(tmp_path, "(float[2] x) => (float[2] y) { a = acme.Frob(x)\n y = Nicate(a) }"))


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named(share, path):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"model\.onnx"):
        oddconv.load(path)


def test_a_newer_version_of_our_nodes_is_refused(path):
    model = onnx.load(path)
    model.opset_import.add(domain="oddconv", version=schema.VERSION + 1)
    next(node for node in model.graph.node if node.op_type == "DeformConv").domain = "oddconv"
    onnx.save(model, path)
    with pytest.raises(ValueError, match=f"version {schema.VERSION + 1}"):
        oddconv.load(path)
