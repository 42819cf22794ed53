"""A pretrained spconv checkpoint gives its authors' outputs, in PyTorch and after export."""

import pytest
import torch

import oddconv
from benchmarks.smart_tree import SmartTree, read_tensors
from oddconv.torch import sparse
from tests.pytorch.nets import assert_same, needs_onnx_export
from tests.support import SHARED, needs_shared

pytestmark = needs_shared
FOLDER = SHARED / "models" / "real" / "smart-tree"
OUTPUTS = ("radius", "direction", "class_l")


@pytest.fixture(scope="module")
def case():
    state, inputs, expected = (read_tensors(FOLDER / f"{name}.npz") for name in ("weights", "inputs", "expected"))
    net = SmartTree(sparse, state, inputs["spatial_shape"].tolist()).eval()
    return net, (inputs["features"], inputs["indices"]), [expected[name] for name in OUTPUTS]


def check(outputs, expected):
    for out, answer in zip(outputs, expected, strict=True):
        assert_same(torch.as_tensor(out), answer, 1e-4)


@pytest.mark.parametrize("grad", [False, True])
def test_in_pytorch(case, grad):
    net, inputs, expected = case
    with torch.set_grad_enabled(grad):
        check(net(*inputs), expected)


@needs_onnx_export
def test_after_export_from_a_smaller_example(case, tmp_path):
    net, inputs, expected = case
    torch.onnx.export(net, tuple(x[:500] for x in inputs), tmp_path / "model.onnx", dynamo=True, verbose=False)
    feeds = {"features": inputs[0].numpy(), "indices": inputs[1].numpy()}
    check(oddconv.load(tmp_path / "model.onnx").run(feeds).values(), expected)
