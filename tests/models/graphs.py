"""Small ONNX files, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnxruntime
import pytest

import oddconv
from oddconv.models import conversion

DOMAINS = ("npu", "org.openvinotoolkit", "mmcv", "mmdeploy", "autoware", "local", "acme")
OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
needs_new_runtime = pytest.mark.skipif(OLD_RUNTIME, reason="an older onnxruntime may lack DeformConv or opset 22")


def save(folder, text, opset=19, weights=None, **options):
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in DOMAINS if f"{domain}." in text)])
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def floats(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def assert_gives(path, inputs, *expected, share=1e-5):
    """Through `oddconv.load`, and again through `convert` and plain onnxruntime."""
    standard = conversion.convert(path, keep_ops=False)
    onnx.checker.check_model(standard, full_check=True)
    for outputs in (oddconv.load(path).run(inputs).values(), onnxruntime.InferenceSession(standard).run(None, inputs)):
        for actual, wanted in zip(outputs, map(np.asarray, expected), strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=share * np.abs(wanted).max(initial=0))
