"""Models whose answers come from their authors, torchvision, spconv, OpenVINO, Paddle or ONNX itself."""

import numpy as np
import onnx
import onnxruntime
import pytest

import oddconv
from oddconv.cli import main
from tests.models.graphs import OLD_RUNTIME
from tests.support import SHARED, needs_shared

FOLDERS = sorted(path.parent for path in SHARED.glob("models/*/*/inputs.npz") if list(path.parent.glob("model.*")))
NEW_OPSETS = ("onnx_3d", "upstream_mask_bias", "upstream_offset_groups", "views_legacy", "views_pir")
pytestmark = [needs_shared, pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)]


def samples(folder):
    for inputs in sorted(folder.glob("inputs*.npz")):
        yield inputs, np.load(folder / inputs.name.replace("inputs", "expected"))


def assert_matches(outputs, expected, folder):
    """The tolerances are those that the fixtures' notes call fair. Paddle's answers are named by position."""
    assert len(outputs) == len(expected)
    for position, (name, actual) in enumerate(outputs.items()):
        wanted = expected[f"out{position}" if folder.parent.name == "paddle" else name]
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), name
        share = {"f": 1e-3 if wanted.dtype == np.float16 else 1e-5}.get(wanted.dtype.kind, 0)
        allowed = 1e-4 if folder.name == "aliked" else share * float(np.abs(wanted).max())
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=allowed, err_msg=name)


def test_run(folder, tmp_path):
    for inputs, expected in samples(folder):
        assert main(["run", str(folder), str(inputs), "-o", str(tmp_path / "out.npz")]) == 0
        outputs = dict(np.load(tmp_path / "out.npz"))
        assert list(outputs) == [info.name for info in oddconv.load(folder).outputs]
        assert_matches(outputs, expected, folder)


def test_tuned_kernels_run(folder):
    choices = oddconv.explain(oddconv.load(folder).run, np.load(folder / "inputs.npz"))
    assert choices
    assert "reference" not in {choice.kernel.name for choice in choices}


def test_convert_for_plain_onnxruntime(folder, tmp_path):
    if OLD_RUNTIME and folder.name in NEW_OPSETS:
        pytest.skip("the result needs opset 22 or later")
    path = str(tmp_path / "standard.onnx")
    assert main(["convert", str(folder), path]) == 0
    onnx.checker.check_model(path, full_check=True)
    assert {entry.domain for entry in onnx.load(path).opset_import} == {""}
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    assert names == [info.name for info in oddconv.load(folder).outputs]
    for inputs, expected in samples(folder):
        assert_matches(dict(zip(names, session.run(None, dict(np.load(inputs))), strict=True)), expected, folder)


def test_convert_keeping_our_nodes(folder, tmp_path):
    path = str(tmp_path / "ours.onnx")
    assert main(["convert", str(folder), path, "--keep-ops"]) == 0
    assert "oddconv" in {node.domain for node in onnx.load(path).graph.node}
    for inputs, expected in samples(folder):
        assert_matches(oddconv.load(path).run(np.load(inputs)), expected, folder)
