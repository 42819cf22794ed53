"""Models that Paddle exported, with its own answers. tools/paddle_fixtures makes them."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import oddconv
from oddconv.cli import main
from oddconv.models.onnx_tools import runtime

FIXTURES = Path(__file__).with_name("fixtures")
CAN_CAST_BITS = onnx.defs.has("BitCast") and ("", "BitCast") in runtime.kernels()


def unpacked(name, folder):
    with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(params=sorted(path.stem for path in FIXTURES.glob("*.zip")))
def folder(request, tmp_path):
    return unpacked(request.param, tmp_path)


def check(run, folder):
    wrong = []
    for suffix in ("", "2"):
        outputs, expected = (
            run(dict(np.load(folder / f"inputs{suffix}.npz"))),
            np.load(folder / f"expected{suffix}.npz"),
        )
        for index, (actual, wanted) in enumerate(zip(outputs, expected.values(), strict=True)):
            allowed = 1e-5 * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
            if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
                wrong.append(f"output {index}: {actual.dtype} {actual.shape}, not {wanted.dtype} {wanted.shape}")
            elif not np.allclose(actual, wanted, rtol=0, atol=allowed):
                wrong.append(f"output {index} differs")
    assert not wrong, "; ".join(wrong)


def test_run(folder):
    model = oddconv.load(folder)
    check(lambda inputs: model.run(inputs).values(), folder)


def test_convert_for_plain_onnxruntime(folder):
    if not CAN_CAST_BITS and any(b"view_dtype" in file.read_bytes() for file in folder.glob("model.*")):
        pytest.skip("this onnx or onnxruntime has no BitCast")
    path = str(folder / "standard.onnx")
    assert main(["convert", str(folder), path]) == 0
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    check(lambda inputs: session.run(None, inputs), folder)


@pytest.mark.parametrize("kind", ["legacy", "pir"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize("weights", [False, True], ids=["program", "weights"])
def test_a_truncated_file_is_named(kind, share, weights, tmp_path):
    name = "model.pdiparams" if weights else "model.json" if kind == "pir" else "model.pdmodel"
    path = unpacked(f"text_{kind}", tmp_path) / name
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=name):
        oddconv.load(tmp_path)


def test_missing_weights_are_named(tmp_path):
    (unpacked("text_pir", tmp_path) / "model.pdiparams").unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=r"model\.pdiparams"):
        oddconv.load(tmp_path)


def test_every_unknown_op_is_named_at_once(tmp_path):
    path = unpacked("text_pir", tmp_path) / "model.json"
    path.write_text(path.read_text().replace('"1.mish"', '"1.mash"').replace('"1.sigmoid"', '"1.sigmund"'))
    with pytest.raises(ValueError, match="unsupported ops: mash, sigmund"):
        oddconv.load(path)
