"""PaddlePaddle's own answers, op by op, through `oddconv.call`.

Where Paddle is wrong, a case also holds the formula's answer under `ref_`, and that is the one to meet.
"""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oddconv import call, sparse
from tests.support import SHARED, needs_shared

pytestmark = needs_shared
FOLDER = SHARED / "cases" / "paddle"
PREFIXES = ("deform_", "deconv_", "coo_tensor_", "to_dense_", "relu", "conv_", "add_", "bn_", "view_")


class Case(dict):
    def __init__(self, name):
        with np.load(FOLDER / f"{name}.npz") as stored:
            super().__init__(stored)
        if not name.startswith("deform_") or "_step" in name:  # the others only hold torchvision's rule at -1
            self.update({key[4:]: value for key, value in self.items() if key.startswith("ref_")})
        self.attrs = json.loads(str(self["attrs"]))

    def tensor(self, name):
        if name in self:
            return self[name]
        return sparse.coo_tensor(*(self[f"{name}_{part}"] for part in ("indices", "values", "shape")))

    @property
    def out_grad(self):
        """On the sites in Paddle's order, so that it has to be matched to ours."""
        return sparse.coo_tensor(self["out_indices"], self["out_values_grad"], self["out_shape"])

    def check(self, key, found):
        found, expected = getattr(found, "values", found), self[key]
        tolerance = 1e-4 if expected.dtype == "float32" else 1e-6
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), key
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=key)

    def check_out(self, out):
        assert out.shape[:-1] == tuple(self["out_shape"][:-1])
        assert_array_equal(out.indices, self["out_indices"], strict=True)
        self.check("out_values", out)


def cases(prefix):
    names = sorted(path.stem for path in FOLDER.glob(f"{prefix}*.npz"))
    return pytest.mark.parametrize("case", names, indirect=True)


@pytest.fixture
def case(request):
    return Case(request.param)


def test_no_case_is_left_out():
    names = [path.name for path in FOLDER.glob("*.npz")]
    assert len(names) >= 75
    assert all(name.startswith(PREFIXES) for name in names)


def check_dense(case, op, slots):
    inputs = {slot: case[key] for slot, key in slots.items()}
    case.check("out", call(op, inputs, case.attrs)["Output"])
    grads = call(f"{op}_grad", inputs | {"Output@GRAD": case["out_grad"]}, case.attrs)
    for slot, key in slots.items():
        case.check(f"{key}_grad", grads.pop(f"{slot}@GRAD"))
    assert all(grad is None for grad in grads.values())


@cases("deform_")
def test_deformable(case):
    slots = {"Input": "x", "Offset": "offset", "Filter": "filter"}
    if "mask" in case:
        check_dense(case, "deformable_conv", slots | {"Mask": "mask"})
    else:
        check_dense(case, "deformable_conv_v1", slots)


@cases("deconv_")
def test_transposed(case):
    check_dense(case, "depthwise_conv2d_transpose", {"Input": "x", "Filter": "filter"})


@cases("coo_tensor_")
def test_construction(case):
    inputs, attrs = {"values": case["x_values"], "indices": case["x_indices"]}, {"dense_shape": case["x_shape"]}
    out = call("sparse_sparse_coo_tensor", inputs, attrs)["out"]
    case.check_out(out)
    case.check("out_indices", call("sparse_indices", {"x": out})["out"])
    case.check("out_values", call("sparse_values", {"x": out})["out"])
    grad = call("sparse_values_grad", {"x": out, "out_grad": case["out_values_grad"]})["x_grad"]
    case.check(
        "x_values_grad", call("sparse_sparse_coo_tensor_grad", inputs | {"out_grad": grad}, attrs)["values_grad"]
    )


@cases("to_dense_")
def test_to_dense(case):
    x = case.tensor("x")
    case.check("out", call("sparse_to_dense", {"x": x})["out"])
    case.check("x_values_grad", call("sparse_to_dense_grad", {"x": x, "out_grad": case["out_grad"]})["x_grad"])


@cases("relu")
def test_relu(case):
    x = case.tensor("x")
    out = call("sparse_relu", {"x": x})["out"]
    case.check_out(out)
    for known in ({"x": x}, {"out": out}):
        case.check("x_values_grad", call("sparse_relu_grad", known | {"out_grad": case.out_grad})["x_grad"])


@cases("add_")
def test_add(case):
    inputs = {"x": case.tensor("x"), "y": case.tensor("y")}
    case.check_out(call("sparse_add", inputs)["out"])
    if "out_values_grad" in case:
        grads = call("sparse_add_grad", inputs | {"out_grad": case.out_grad})
        case.check("x_values_grad", grads["x_grad"])
        case.check("y_grad" if "y" in case else "y_values_grad", grads["y_grad"])


@cases("bn_")
def test_batch_norm(case):
    inputs = {name: case.tensor(name) for name in ("x", "mean", "variance", "scale", "bias")}
    outputs = call("sparse_batch_norm", inputs, case.attrs)
    case.check_out(outputs.pop("y"))
    for name, found in outputs.items():
        if not np.isnan(case[name]).any():  # with stored statistics, Paddle leaves the saved ones uninitialised
            case.check(name, found)
    grads = call("sparse_batch_norm_grad", inputs | {"y_grad": case.out_grad}, case.attrs)
    case.check("x_values_grad", grads.pop("x_grad"))
    for name, found in grads.items():
        case.check(name, found)


@cases("conv_")
def test_convolution(case):
    """We refuse duplicates, so those are merged first. Submanifold rows keep their order, where Paddle sorts."""
    given = x = case.tensor("x")
    if case.attrs["subm"] and max(case.attrs["dilations"]) > 1:
        with pytest.raises(ValueError, match="loses sites"):
            call("sparse_conv3d", {"x": given, "kernel": case["kernel"]}, case.attrs)
        case.check_out(sparse.conv(given, case["kernel"], dilation=case.attrs["dilations"], subm=True))
        return
    merged = sparse.coalesce(given)
    if merged.nnz < given.nnz:
        with pytest.raises(ValueError, match="duplicate"):
            call("sparse_conv3d", {"x": given, "kernel": case["kernel"]}, case.attrs)
        x = merged
    first, layers = x, []
    for name in ("kernel", "kernel2")[: 1 + ("kernel2" in case)]:
        layers.append((name, {"x": x, "kernel": case[name]}))
        outputs = call("sparse_conv3d", layers[-1][1], case.attrs)
        x = outputs["out"]
    if case.attrs["subm"]:
        assert_array_equal(x.indices, first.indices)
    case.check_out(sparse.coalesce(x) if case.attrs["subm"] else x)
    if "rulebook" in case:
        check_rulebook(case, given, first, x, outputs)
    if "out_values_grad" in case:
        grad = case.out_grad
        for name, inputs in reversed(layers):
            grads = call("sparse_conv3d_grad", inputs | {"out_grad": grad}, case.attrs)
            case.check(f"{name}_grad", grads["kernel_grad"])
            grad = grads["x_grad"]
        case.check("x_values_grad", grad if first is given else sparse.coalesce_grad(grad, given))


def check_rulebook(case, given, x, out, outputs):
    def by_site(pairs, sources, targets):
        return {(tap, *sources[:, source], *targets[:, target]) for tap, source, target in pairs.T}

    pairs, expected = outputs["rulebook"], case["rulebook"]
    assert by_site(pairs, x.indices, out.indices) == by_site(expected, given.indices, case["out_indices"])
    if x is given:
        assert_array_equal(pairs[:2], expected[:2], strict=True)
        assert_array_equal(outputs["counter"], case["counter"], strict=True)


@cases("view_")
def test_views(case):
    op, x = str(case["op"]), case["x"]
    out = call(op, {"input": x}, case.attrs)["out"]
    grad = call(f"{op}_grad", {"input": x, "out_grad": case["out_grad"]}, case.attrs)["input_grad"]
    assert np.shares_memory(out, x)
    for found, expected in ((out, case["out"]), (grad, case["x_grad"])):
        assert (found.shape, found.dtype, found.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())
