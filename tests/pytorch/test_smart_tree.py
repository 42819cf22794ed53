"""A pretrained spconv checkpoint gives its authors' outputs, in PyTorch and after export."""

import numpy as np
import pytest
import torch
from torch import nn

import oddconv
from oddconv.torch import sparse
from tests.pytorch.nets import assert_same, needs_onnx_export
from tests.support import SHARED, needs_shared

pytestmark = needs_shared
FOLDER = SHARED / "models" / "real" / "smart-tree"
OUTPUTS = ("radius", "direction", "class_l")


def normed(convolution):
    return [convolution, nn.BatchNorm1d(convolution.out_channels, eps=1e-4), nn.ReLU()]


def subm(before, after, kernel=3):
    return sparse.SubMConv3d(before, after, kernel, bias=False)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.sequence = sparse.SparseSequential(*layers)

    def forward(self, x):
        return self.sequence(x)


class Residual(Stack):
    def __init__(self, before, after):
        super().__init__(*normed(subm(before, after)), *normed(subm(after, after))[:2])
        self.identity = sparse.SparseSequential(*[subm(before, after, 1)] * (before != after))

    def forward(self, x):
        return x.replace_feature((self.sequence(x).features + self.identity(x).features).relu())


class Level(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.Head, self.U = Residual(width, width), Level(2 * width) if width < 64 else None
        if self.U is not None:
            self.Encode = Stack(*normed(sparse.SparseConv3d(width, 2 * width, 3, 2, 1, bias=False, indice_key=width)))
            self.Decode = Stack(*normed(sparse.SparseInverseConv3d(2 * width, width, 3, width, bias=False)))
            self.Tail = Residual(2 * width, width)

    def forward(self, x):
        x = self.Head(x)
        if self.U is None:
            return x
        return self.Tail(x.replace_feature(torch.cat([x.features, self.Decode(self.U(self.Encode(x))).features], 1)))


class SmartTree(nn.Module):
    def __init__(self, state, grid):
        super().__init__()

        def stored(name):
            outputs, kernel, *_, inputs = state[f"{name}.weight"].shape
            return subm(inputs, outputs, kernel)

        self.grid, self.input_conv, self.UNet = grid, Stack(*normed(stored("input_conv.sequence.0"))), Level(8)
        for head in ("radius_head", "direction_head", "class_head"):
            first, second, last = (stored(f"{head}.sequence.{index}") for index in (0, 3, 6))
            self.add_module(head, Stack(*normed(first), *normed(second), last))
        self.load_state_dict(state)

    def forward(self, features, indices):
        x = self.UNet(self.input_conv(sparse.SparseConvTensor(features, indices, self.grid, 1)))
        radius, direction, classes = (
            head(x).features for head in (self.radius_head, self.direction_head, self.class_head)
        )
        return radius, nn.functional.normalize(direction), classes


@pytest.fixture(scope="module")
def case():
    state, inputs, expected = (
        {key: torch.from_numpy(array) for key, array in np.load(FOLDER / f"{name}.npz").items()}
        for name in ("weights", "inputs", "expected")
    )
    net = SmartTree(state, inputs["spatial_shape"].tolist()).eval()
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
