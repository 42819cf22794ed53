"""With no GPU, these tests run the same kernels on CPU tensors: Triton's in its interpreter."""

import os

import pytest
import torch

from oddconv.torch import bridge


@pytest.fixture(autouse=True)
def device():
    if torch.cuda.is_available():
        return torch.device("cuda")
    if os.environ.get("ODDCONV_REQUIRE_GPU"):
        pytest.fail("ODDCONV_REQUIRE_GPU is set, but PyTorch sees no CUDA device")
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
        return device

    return switch
