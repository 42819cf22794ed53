"""Graphs of every make build: control flow, old opsets, constants, Paddle's, and nodes that have to be lowered."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from oddconv.cli import main
from oddconv.models import comparison
from tests.models.graphs import floats, save
from tests.native.layers import image
from tests.native.support import Pair, build_into

LAYER = "mmcv.MMCVDeformConv2d<padding = [1, 1]>"
INPUTS = "float[1, 4, H, W] x, float[1, 18, H, W] offset"
WEIGHT = floats(w=(4, 4, 3, 3))


def checked(path, *feeds):
    folder = path.with_suffix(".built")
    built = build_into(folder, path)
    for each in feeds:
        assert comparison.verify(path, built.model, each, 1e-5, folder / "liboddconv.so").faults == []
    return built


@pytest.mark.parametrize("opset", [13, 21])
def test_layers_inside_a_branch_and_a_loop_run_in_the_library(tmp_path, opset):
    text = f"""({INPUTS}, bool go, int64 turns) => (float[1, 4, H, W] y) {{
        a = {LAYER}(x, offset, w)
        b = If(go) <then_branch = yes () => (float[1, 4, H, W] p) {{ p = {LAYER}(a, offset, w) }},
                    else_branch = no () => (float[1, 4, H, W] q) {{ q = Neg(a) }}>
        y = Loop(turns, , b) <body = turn (int64 i, bool on, float[1, 4, H, W] s) => (bool more, float[1, 4, H, W] t) {{
            more = Identity(on)
            t = {LAYER}(s, offset, w) }}> }}"""
    feeds = [{**image(), "go": np.array(go), "turns": np.array(turns)} for go, turns in ((True, 2), (False, 0))]
    built = checked(save(tmp_path, text, opset, WEIGHT), *feeds)
    assert (built.nodes, built.lowered) == (3, [])


def test_an_old_opset_stays_where_no_new_node_needs_more(tmp_path):
    text = f"""({INPUTS}) => (float[1, 4, ?, ?] y) <float[4] scales = {{1, 1, 2, 2}}> {{
        t = {LAYER}(x, offset, w)
        y = Upsample<mode = "linear">(t, scales) }}"""
    pair = Pair(save(tmp_path, text, 9, WEIGHT))
    pair.assert_same_bits(image())
    assert pair.nodes == 1


def test_a_node_whose_inputs_are_all_constant(tmp_path):
    text = f"""(float[1] shift) => (float[1, 4, 6, 5] y) {{
        t = {LAYER}(x, offset, w)
        y = Max(shift, t) }}"""
    pair = Pair(save(tmp_path, text, 19, WEIGHT | image()))
    assert pair.assert_same_bits({"shift": np.float32([0])})["y"].any()
    assert pair.nodes == 1


def test_a_layer_with_no_native_form_is_lowered_and_named(tmp_path, capsys):
    text = f"""({INPUTS}, float[M, 4, 3, 3] v) => (float[1, M, H, W] y) {{
        t = {LAYER}(x, offset, w)
        y = {LAYER}(t, offset, v) }}"""
    path = save(tmp_path, text, 11, WEIGHT)
    np.savez(tmp_path / "inputs.npz", **image(), **floats(v=(5, 4, 3, 3)))
    assert main(["build", str(path), "-o", str(tmp_path / "built")]) == 0
    printed = capsys.readouterr()
    assert "with 1 node in the library" in printed.out and "matches the source" in printed.out
    assert "will run as standard ONNX, which is slower: the shape of its weight must be fixed" in printed.err


def test_a_node_name_may_hold_anything(tmp_path):
    path = save(
        tmp_path,
        f"({INPUTS.replace('18, H, W', '18, ?, ?')}) => (float[1, 4, H, W] y) {{ y = {LAYER}(x, offset, w) }}",
        19,
        WEIGHT,
    )
    model = onnx.load(path)
    model.graph.node[0].name = '%s%n"\\??/{}\n*/' + "é" * 999
    onnx.save(model, path)
    with pytest.raises(Exception, match=r'oddconv: node .%s%n".*é: offset must have shape'):
        Pair(path).run({**image(), "offset": image(2, 2)["offset"]})


def test_ties_are_settled_alike_in_a_built_model(tmp_path):
    """ONNX Runtime's DeformConv, which the loaded model has inside a branch, rounds differently from the library."""
    text = f"""({INPUTS}, bool go) => (float[1, 4, H, W] y) <float gain = {{1e7}}, float two = {{2}}> {{
        t = If(go) <then_branch = yes () => (float[1, 4, H, W] p) {{ p = {LAYER}(x, offset, w) }},
                    else_branch = no () => (float[1, 4, H, W] q) {{ q = Neg(x) }}>
        large = Mul(t, gain)
        y = Mod<fmod = 1>(large, two) }}"""
    path = save(tmp_path, text, 19, WEIGHT)
    built = build_into(tmp_path / "built", path)
    feeds = {**image(), "go": np.array(True)}
    assert comparison.verify(path, built.model, feeds, library=tmp_path / "built/liboddconv.so").settled_ties


def test_a_paddle_model(tmp_path, capsys):
    with zipfile.ZipFile(Path(__file__).parents[1] / "paddle/fixtures/centres_pir.zip") as archive:
        archive.extractall(tmp_path / "paddle")
    assert main(["build", str(tmp_path / "paddle"), "-o", str(tmp_path / "built")]) == 0
    printed = capsys.readouterr()
    assert "matches the source" in printed.out and "with 0 nodes" not in printed.out
