"""MinkowskiEngine's interface on the GPU kernels."""

import copy

import pytest
import torch

import oddconv
from oddconv.torch import minkowski as ME
from tests.gpu.test_networks import SITES, moved, waits_of_a_step
from tests.minkowski import test_recorded
from tests.minkowski.nets import Detector, UNet, cloud
from tests.pytorch.nets import assert_same, gradients
from tests.support import slow_in_the_interpreter


@slow_in_the_interpreter
@pytest.mark.parametrize("make", [UNet, Detector])
def test_training_and_inference(make, family, on_device):
    case = make().eval(), *cloud(SITES)
    expected = gradients(*copy.deepcopy(case))
    net, *inputs = moved(on_device(), *case)
    assert_same(gradients(net, *inputs), expected)
    with torch.inference_mode():
        outputs = []
        choices = oddconv.explain(lambda: outputs.append(net(*inputs)))
    assert_same(outputs[0], expected[0])
    assert {choice.kernel.name for choice in choices if choice.key.op != "cells_coo"} == {family}


@pytest.mark.parametrize("path", test_recorded.CASES, ids=lambda path: path.stem)
def test_recorded_answers(path, on_device, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("ODDCONV_TRITON", "0")
    test_recorded.check(path, torch.float32, on_device())


@pytest.mark.parametrize("family", ["torch"], indirect=True)
def test_the_host_waits_once_for_each_new_set_of_sites(family, on_device, monkeypatch):
    net, *inputs = moved(on_device(), UNet(), *cloud(SITES))
    waits = waits_of_a_step(net, inputs, monkeypatch)
    assert len(waits) == 2, waits  # the input's sites, and the strided layers'


def test_coordinates_too_far_apart(family, on_device):
    with pytest.raises(ValueError, match="too far apart"):
        ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0] * 4, [0, *[2**30] * 3]]), device=on_device())
