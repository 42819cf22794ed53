"""Skipping zeros changes no sparse layer's bits and no deformable layer's answer, and hides no infinity or NaN."""

import itertools

import numpy as np
import onnx
import pytest
import torch
import torchvision

import oddconv
from oddconv import sparse
from oddconv.kernels.cpu.deform import products_first
from oddconv.kernels.cpu.runtime import executor, machine
from oddconv.kernels.cpu.simd import marks
from tests.kernels.cases import Guarded
from tests.kernels.test_against_reference import poisoned_memory  # noqa: F401
from tests.support import assert_close, variant

GRID = (2, 7, 9, 11)
PROCESSORS = [None, variant("AVX-512"), variant("NEON")]


@pytest.fixture
def skipped(monkeypatch):
    """The tasks that have skipped zeros. Even the smallest call looks for them."""
    names = set()
    compiled = executor.compiled

    def noted(entry):
        if entry.v.skips:
            names.add(entry.task.__name__)
        return compiled(entry)

    monkeypatch.setattr(executor, "compiled", noted)
    monkeypatch.setattr(marks, "_FEWEST_WORK", 1)
    with machine.forced(machine.host()):
        yield names


def processor(name):
    return machine.forced(machine.INSTRUCTION_SETS[name] if name else machine.host())


def rectified(seed, shape, dtype="float32"):
    """Nine tenths zeros, of both signs. The last axis is the channels; some rows have no zero, and some no other."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * (rng.random(shape) < 0.1)
    rows = values.reshape(-1, shape[-1])
    rows[3::50] = 0
    rows[4::90] = rng.standard_normal(shape[-1])
    return Guarded(0, dtype).placed(values.astype(dtype))


def sparse_layer(channels, out_channels, groups=1, dtype="float32"):
    rng = np.random.default_rng(0)
    indices = np.argwhere(rng.random(GRID) < 0.3).T
    x = sparse.coo_tensor(indices, rectified(1, (indices.shape[1], channels), dtype), (*GRID, channels))
    return x, rng.standard_normal((3, 3, 3, channels // groups, out_channels)).astype(dtype)


def sparse_results(x, weight, spoil=lambda grad: grad, **settings):
    """The output, and the gradients of the features and the weight for a gradient that is mostly zeros too."""
    y = sparse.conv3d(x, weight, **settings)
    grad = sparse.coo_tensor(y.indices, spoil(rectified(2, y.values.shape, weight.dtype.name)), y.shape)
    grads = sparse.conv3d_grad(grad, x, weight, **settings)
    return y.values, grads.x.values, grads.weight


def without_skipping(monkeypatch, function, *arguments, **settings):
    with monkeypatch.context() as patch, machine.forced(machine.host()):
        patch.setattr(marks, "_FEWEST_WORK", 2**62)
        return function(*arguments, **settings)


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize(
    ("channels", "out_channels", "groups", "dtype"),
    [
        (64, 64, 1, "float32"),
        (123, 126, 1, "float32"),
        (128, 128, 2, "float32"),
        variant(61, 30, 1, "float32"),
        variant(64, 64, 1, "float16"),
        variant(64, 64, 1, "float64"),
    ],
)
def test_sparse_layers_keep_their_bits(skipped, monkeypatch, name, channels, out_channels, groups, dtype):
    if name and (dtype != "float32" or out_channels < 64):
        pytest.skip("one dtype and one tile are enough for another processor")
    x, weight = sparse_layer(channels, out_channels, groups, dtype)
    for settings in ({"subm": True}, {"stride": 2, "padding": 1}):
        with processor(name):
            expected = without_skipping(monkeypatch, sparse_results, x, weight, **settings)
            assert not skipped
            for threads in (1, 3):
                with oddconv.options(threads=threads):
                    found = sparse_results(x, weight, **settings)
                assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]
        assert skipped == {"_convolve", "_weights"} or out_channels < 64
        skipped.clear()


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("spoilt", ["weight", "features", "grad"])
def test_a_sparse_layer_hides_nothing_that_is_not_finite(skipped, monkeypatch, spoilt, value):
    def spoil(array, name):
        array = array.copy()
        array.flat[-1] = value if name == spoilt else 1
        return array

    x, weight = sparse_layer(64, 64)
    x = sparse.coo_tensor(x.indices, spoil(x.values, "features"), x.shape)
    arguments = x, spoil(weight, "weight"), lambda grad: spoil(grad, "grad")
    found = sparse_results(*arguments, subm=True)
    assert skipped
    assert not np.isfinite(found[2 if spoilt == "grad" else 0]).all()
    np.testing.assert_equal(found, without_skipping(monkeypatch, sparse_results, *arguments, subm=True))


def deformable_layer(channels, out_channels, size=(13, 21), dtype="float32"):
    rng = np.random.default_rng(0)
    taps = 3 ** len(size)
    return {
        "x": np.moveaxis(rectified(1, (2, *size, channels), dtype), -1, 1),
        "offset": (3 * rng.standard_normal((2, len(size) * taps, *size))).astype(dtype),
        "weight": rng.standard_normal((out_channels, channels, *[3] * len(size))).astype(dtype),
        "bias": rng.standard_normal(out_channels).astype(dtype),
        "mask": rng.random((2, taps, *size)).astype(dtype),
    }


def torchvisions(operands):
    x, offset, weight, bias, mask = (torch.tensor(array).double() for array in operands.values())
    return torchvision.ops.deform_conv2d(x, offset, weight, bias, padding=1, mask=mask).numpy()


@pytest.mark.parametrize(
    ("name", "channels", "out_channels", "dtype"),
    [
        (None, 64, 64, "float32"),
        (None, 150, 250, "float32"),
        variant(None, 64, 64, "float16"),
        variant(None, 64, 64, "float64"),
        variant("AVX-512", 150, 250, "float32"),
        variant("NEON", 150, 250, "float32"),
    ],
)
def test_deformable_layers_match_torchvision(skipped, monkeypatch, name, channels, out_channels, dtype):
    """Neither the threads, the memory order nor the taps in a round change a bit."""
    operands = deformable_layer(channels, out_channels, dtype=dtype)
    results = set()
    orders = (operands["x"], np.ascontiguousarray(operands["x"]))
    for threads, x, round_bytes in itertools.product((1, 3), orders, (1, 1 << 18, 1 << 30)):
        monkeypatch.setattr(products_first, "_ROUND_BYTES", round_bytes)
        with processor(name), oddconv.options(threads=threads):
            found = oddconv.deform_conv2d(**operands | {"x": x}, padding=1)
        results.add(found.tobytes())
    assert skipped
    assert len(results) == 1
    assert_close(found, torchvisions(operands), 9 * channels, dtype, "out")


@pytest.mark.variants
@pytest.mark.parametrize(("function", "size"), [(oddconv.deform_conv1d, (150,)), (oddconv.deform_conv3d, (4, 5, 9))])
def test_other_ranks(skipped, monkeypatch, function, size):
    operands = deformable_layer(64, 64, size)
    found = function(**operands, padding=1)
    assert skipped
    assert_close(found, without_skipping(monkeypatch, function, **operands, padding=1), 27 * 64, "float32", "out")


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("spoilt", ["x", "offset", "weight", "mask"])
def test_a_deformable_layer_hides_nothing_that_is_not_finite(skipped, monkeypatch, spoilt, value):
    operands = deformable_layer(64, 64)
    operands[spoilt] = operands[spoilt].copy()
    operands[spoilt][1, 2, 1, 1] = value
    found = oddconv.deform_conv2d(**operands, padding=1)
    assert bool(skipped) == (spoilt != "weight")
    expected = without_skipping(monkeypatch, oddconv.deform_conv2d, **operands, padding=1)
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected))
    assert spoilt == "offset" or not np.isfinite(found).all()


def test_each_call_chooses_from_its_own_operand(skipped):
    operands = deformable_layer(64, 64)
    full = operands | {"x": operands["x"] + 1}
    first = oddconv.deform_conv2d(**full, padding=1)
    assert not skipped
    oddconv.deform_conv2d(**operands, padding=1)
    assert skipped
    np.testing.assert_array_equal(oddconv.deform_conv2d(**full, padding=1), first)


@pytest.mark.parametrize("value", [1, np.inf, np.nan])
def test_a_loaded_model_checks_its_weights_once(skipped, tmp_path, value):
    operands = deformable_layer(64, 64)
    operands["weight"][-1, -1, -1, -1] = value
    inputs = {name: operands[name] for name in ("x", "offset")}
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19]>
        g (float[2, 64, 13, 21] x, float[2, 18, 13, 21] offset) => (float[2, 64, 13, 21] y) {
            y = DeformConv<pads = [1, 1, 1, 1]>(x, weight, offset)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(operands["weight"], "weight"))
    onnx.save(model, tmp_path / "layer.onnx")
    found = oddconv.load(tmp_path / "layer.onnx").run(inputs)["y"]
    assert bool(skipped) == (value == 1)
    assert np.isfinite(found[:, -1]).any() == (value == 1)
    np.testing.assert_array_equal(found, oddconv.deform_conv2d(**inputs, weight=operands["weight"], padding=1))
