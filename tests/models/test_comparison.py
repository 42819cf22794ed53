"""What `oddconv convert` takes for the same results: ties do no harm, and faults show."""

import numpy as np
import onnx
import pytest

from oddconv.cli import main
from oddconv.models import comparison, conversion
from tests.models.graphs import floats, save

HEADS = {  # each turns `heat` [1, 8, 48, 48] into `y`, and has a hard choice in it
    "top rows": """
        flat = Reshape(heat, line)
        scores, rows = TopK(flat, k)
        y = Cast<to = 1>(rows)""",
    "peaks": """
        most = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(heat)
        peaks = Equal(most, heat)
        flat = Reshape(peaks, line)
        scores = Compress(heat, flat)
        y = Cast<to = 1>(scores)""",
    "int8": """
        wide = Cast<to = 1>(heat)
        steps = QuantizeLinear(wide, scale, zero)
        rounded = DequantizeLinear(steps, scale, zero)
        flat = Reshape(rounded, line)
        scores, rows = TopK(flat, k)
        y = Cast<to = 1>(rows)""",
    "in a branch": """
        total = ReduceMax<keepdims = 0>(offset)
        any = Cast<to = 9>(total)
        y = If(any) <
            then_branch = a () => (float[?] best) {
                flat = Reshape(heat, line) scores, rows = TopK(flat, k) best = Cast<to = 1>(rows) },
            else_branch = b () => (float[?] none) { none = Cast<to = 1>(k) } >""",
}


def detector(folder, head):
    text = f"""(float16[1, 8, 48, 48] x, float16[1, 18, 48, 48] offset) => (float[?] y) {{
        deformed = mmcv.MMCVDeformConv2d<padding = [1, 1]>(x, offset, w)
        heat = Sigmoid(deformed)
        {HEADS[head]} }}"""
    weights = {"w": (floats(1, w=(8, 8, 3, 3))["w"] / 40).astype(np.float16), "line": np.int64([-1])}
    weights |= {"k": np.int64([300]), "scale": np.array(1 / 128, np.float32), "zero": np.array(0, np.int8)}
    inputs = {name: x.astype(np.float16) for name, x in floats(x=(1, 8, 48, 48), offset=(1, 18, 48, 48)).items()}
    np.savez(folder / "inputs.npz", **inputs)
    return save(folder, text, 13, weights), inputs


def with_weights_scaled(content, factor):
    """Where onnxruntime has no deformable convolution, the lowered graph holds the weight in another shape."""
    model = onnx.load_from_string(content)
    (weight,) = (tensor for tensor in model.graph.initializer if np.prod(tensor.dims) == 8 * 8 * 3 * 3)
    array = onnx.numpy_helper.to_array(weight)
    scaled = array * np.resize(factor, array.shape)
    weight.CopyFrom(onnx.numpy_helper.from_array(scaled.astype(array.dtype), weight.name))
    return model.SerializeToString()


@pytest.mark.parametrize(("head", "keep_ops"), [*((head, False) for head in HEADS), ("top rows", True)])
def test_rounding_passes_and_a_fault_shows(head, keep_ops, tmp_path):
    """Noise of an ulp or two makes some ties fall the other way. The fault, a common factor, changes no rank."""
    path, inputs = detector(tmp_path, head)
    content = conversion.convert(path, keep_ops=keep_ops, inputs=inputs)
    noise = 1 + floats(2, w=(8, 8, 3, 3))["w"] / 500
    assert comparison.verify(path, with_weights_scaled(content, noise), inputs).settled_ties
    with pytest.raises(ValueError, match="off by"):
        comparison.verify(path, with_weights_scaled(content, 1.2), inputs)


def test_a_fault_in_the_choice_itself_shows(tmp_path):
    path, inputs = detector(tmp_path, "top rows")
    model = onnx.load_from_string(conversion.convert(path))
    (top,) = (node for node in model.graph.node if node.op_type == "TopK")
    top.attribute.append(onnx.helper.make_attribute("largest", 0))
    with pytest.raises(ValueError, match="y is off by"):
        comparison.verify(path, model.SerializeToString(), inputs)


def test_the_tolerance_is_the_users(tmp_path, monkeypatch, capsys):
    path, _ = detector(tmp_path, "int8")
    faulty = with_weights_scaled(conversion.convert(path), 1.2)
    monkeypatch.setattr(conversion, "convert", lambda *args, **options: faulty)
    command = ["convert", str(path), str(output := tmp_path / "out.onnx")]
    assert main(command) != 0
    assert "tolerance of 0.01" in capsys.readouterr().err
    assert not output.exists()
    assert main([*command, "--tolerance", "0.2"]) == 0
    assert output.read_bytes() == faulty
    (tmp_path / "inputs.npz").unlink()
    assert main([*command, "--tolerance", "0.2"]) != 0
    assert "needs an INPUT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tolerance", "error"), [(-1, ValueError), (np.nan, ValueError), ("0.1", TypeError), (0.1, ValueError)]
)
def test_a_tolerance_is_honoured_or_refused(tolerance, error):
    """The last has no inputs to apply to."""
    with pytest.raises(error, match="tolerance"):
        conversion.convert("model.onnx", tolerance=tolerance)
