"""With no GPU, these tests run the same kernels on CPU tensors: Triton's in its interpreter."""

import dataclasses
import importlib.util
import os
import warnings

import pytest
import torch

from oddconv.dispatch import registry
from oddconv.kernels.gpu.checking import variants
from oddconv.torch.engine import bridge


@pytest.fixture(autouse=True)
def no_quiet_fallback():
    """A kernel that fails to build must fail its test. The interpreter's arithmetic on masked lanes may overflow."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*oddconv uses slower, plain PyTorch")
        warnings.filterwarnings("ignore", module="triton")
        yield


@pytest.fixture(autouse=True, scope="module")
def trusted_kernels():
    """These tests are themselves the check, and must see what a kernel gives. `test_checking` undoes this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variants, "is_trusted", lambda name: True)
        yield


def prepare_interpreter():
    if not importlib.util.find_spec("triton"):
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    # It spends much of its time on overflow checks, whose results it drops outside its debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    load = builder.create_masked_load

    def load_with_boolean_mask(pointers, mask, *rest):
        """It holds a broadcast comparison of scalars as integers, which its own load refuses in Triton 3.9."""
        return load(pointers, dataclasses.replace(mask, data=mask.data.astype(bool)), *rest)

    builder.create_masked_load = load_with_boolean_mask


@pytest.fixture(autouse=True, scope="session")
def device():
    if torch.cuda.is_available():
        return torch.device("cuda")
    if os.environ.get("ODDCONV_REQUIRE_GPU"):
        pytest.fail("ODDCONV_REQUIRE_GPU is set, but PyTorch sees no CUDA device")
    prepare_interpreter()
    return torch.device("cpu")


@pytest.fixture(params=["triton", "torch"])
def family(request, monkeypatch):
    """The name of the kernels that the dispatcher will choose."""
    if request.param == "torch":
        monkeypatch.setenv("ODDCONV_TRITON", "0")
    else:
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def on_device(device, monkeypatch):
    """Call this once the CPU's answers are in: from then on, every tensor goes to the GPU kernels."""

    def switch():
        monkeypatch.setattr(bridge, "on_host", lambda tensor: False)
        registry.forget()
        return device

    yield switch
    registry.forget()
