"""PyTorch's private names are a short cut: taken on every supported release, and needed on none."""

import importlib
import inspect
import re

import pytest
import torch

from oddconv.dispatch import registry
from oddconv.torch import depthwise_conv_transpose2d
from oddconv.torch.engine import fingerprints, library, private
from tests.pytorch.nets import UNet, assert_same, cloud, dense_net, gradients

PROBED = [
    *re.findall(r'_probe\("([\w.]+)"', inspect.getsource(private)),
    "autograd.forward_ad._current_level",
    "_C.DispatchKey",
]


def answers():
    """Training, inference with fused layers, and autocast."""
    found = []
    image = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    for net, inputs in ((UNet(), cloud()), (dense_net(), [image])):
        found.append(gradients(net, *inputs))
        with torch.no_grad():
            found.append(net.eval()(*inputs))
    with torch.autocast("cpu"):
        found.append(depthwise_conv_transpose2d(image, image[0, :, None], stride=2))
    return found


@pytest.fixture(scope="module")
def expected():
    return answers()


@pytest.fixture(params=PROBED)
def without_a_name(request, expected, monkeypatch):
    """PyTorch needs the name itself, so it is away only while we look for it."""
    with monkeypatch.context() as patch:
        *path, name = request.param.split(".")
        owner = torch
        for step in path:
            owner = getattr(owner, step)
        patch.delattr(owner, name, raising=False)
        importlib.reload(private)
        private.autocast_keys()
        assert private.transformed() == (name in ("_current_level", "_are_functorch_transforms_active"))
    registry.forget()
    yield
    importlib.reload(private)
    registry.forget()


def test_the_numbers_do_not_depend_on_a_private_name(without_a_name, expected):
    for found, wanted in zip(answers(), expected, strict=True):
        assert_same(found, wanted)


def test_the_stand_in_for_an_assertion():
    private._assert_on_host(torch.tensor(True))
    with pytest.raises(RuntimeError, match="sizes"):
        private._assert_on_host(torch.tensor(False))


def test_plain_calls_skip_the_dispatcher(monkeypatch):
    monkeypatch.delattr(library.Op, "_dispatched")
    monkeypatch.delattr(library.Op, "flattened")
    answers()


def test_a_guard_recognises_the_same_call_at_another_row_count(monkeypatch):
    net = UNet()
    gradients(net, *cloud(150))
    monkeypatch.delattr(fingerprints.Fingerprints, "_free")
    gradients(net, *cloud(170, seed=1))


def test_a_guard_tells_other_tensors_apart():
    x = torch.ones(5, 4)
    guard = private.guard([x], [[None, 4]], [[4, 1]])
    assert guard(torch.zeros(9, 4))
    negated, strided = torch._neg_view(x), torch.ones(5, 8)[:, ::2]
    others = x.double(), x[:, :3], x[None], strided, negated, x.to("meta"), torch.nn.Parameter(x), x.numpy()
    assert [guard(other) for other in others] == [False] * len(others)
