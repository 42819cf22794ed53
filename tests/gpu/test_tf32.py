"""With TF32 on, a product's operands are rounded to the nearest, and not cut short."""

import sys

import numpy as np
import pytest
import torch

from oddconv.kernels.gpu import precision
from tests.gpu import cases
from tests.gpu.cases import Case

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def tf32(monkeypatch):
    monkeypatch.delitem(sys.modules, "spconv.constants", raising=False)
    if precision.input_precision(torch.float32, lambda: True) != "tf32":
        pytest.skip("the card has no TF32")
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def nearest(values):
    """Eleven significant bits, ties away from zero."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, fraction)), exponent - 11).astype(np.float32)


def with_operands(case, **operands):
    return case._replace(call=case.call._replace(operands=case.call.operands | operands))


def whole_offsets():
    """Then the samples, which are what is rounded, are the image's own values."""
    case = cases.deform((1, 20, 4, 5), 18, (1, 2), masked=False)
    return with_operands(case, offset=case.call.operands["offset"].round())


SPARSE = cases.sparse_conv(cases.any_table(20, 18, 2, 0.7), 20, 18)
PRODUCTS = {
    "sparse": SPARSE,
    "sparse-grad": SPARSE.backward(),
    "deform": whole_offsets(),
    "deform-grad": whole_offsets().backward("x", "weight"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_product_is_that_of_the_rounded_operands(name, device):
    case = PRODUCTS[name]
    factors = case.call.operands.keys() & {"x", "features", "weight", "grad"}
    expected = with_operands(case, **{key: nearest(case.call.operands[key]) for key in factors}).call.answer()
    unrounded = case.call.answer()
    actual = case.run("triton", device)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert np.abs(unrounded[key] - value).max() > 1e-3
        np.testing.assert_allclose(actual[key].numpy(force=True), value, rtol=0, atol=2e-5, err_msg=key)


ROUNDED_BITS = {
    0x3F800FFF: 0x3F800000,  # just short of a tie
    0x3F801000: 0x3F802000,  # a tie
    0xBF801000: 0xBF802000,
    0x3FFFFFFF: 0x40000000,  # the carry reaches the exponent
    0x7F7FEFFF: 0x7F7FE000,  # the largest that stays finite
    0x7F800000: 0x7F800000,  # infinities
    0xFF800000: 0xFF800000,
    0x7FC00000: 0x7FC00000,  # NaN
    0x7FFFFFFF: 0x7FC00000,  # the NaN that CUDA makes, which a carry would turn into zero
    0xFFFFFFFF: 0x7FC00000,
    0x7F800001: 0x7FC00000,  # one that the mask would turn into an infinity
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("side", ["features", "weight"])
def test_ties_infinities_and_nan(side, device):
    given, expected = np.array(list(ROUNDED_BITS.items()), np.uint32).T.view(np.float32)
    count = len(given)
    operands = {"features": np.zeros((count, 2), np.float32), "weight": np.zeros((1, 2, count), np.float32)}
    operands["features"][:, 0] = given if side == "features" else 1
    operands["weight"][0, 0] = given if side == "weight" else 1
    operands["table"] = np.arange(count, dtype=np.int32)[None]
    out = Case.of(SPARSE.call.operator, operands, {}).run("triton", device)["out"]
    np.testing.assert_array_equal(out.diagonal().numpy(force=True), expected)


def test_a_card_without_tf32_keeps_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert precision.input_precision(torch.float32, precision.dense_allows_tf32) == "ieee"
