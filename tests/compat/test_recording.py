"""Tracing, exporting and pickling work after `install` as they did before it."""

import importlib
import io
import pickle
import subprocess
import sys

import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import oddconv
from oddconv.torch import sparse
from tests.pytorch.nets import GRID, UNet, assert_same, cloud

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
    ),
]
needs_new_exporter = pytest.mark.skipif(not hasattr(torch.onnx, "ops"), reason="needs PyTorch 2.8")
OLD_EXPORTER = {"dynamo": False} if torch.__version__ >= "2.5" else {}


def shifted_by_one_column(layer):
    """A deformable layer's arguments, and the plain convolution that its result must equal."""
    x, offset = torch.randn(1, 3, 7, 8), torch.zeros(1, 18, 5, 6)
    offset[:, 1::2] = 1
    return (x, offset), functional.conv2d(functional.pad(x, (-1, 1)), layer.weight, getattr(layer, "bias", None))


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


def run_onnx(path, *args):
    model = oddconv.load(path)
    (out,) = model.run({info.name: x.numpy() for info, x in zip(model.inputs, args, strict=True)}).values()
    return torch.from_numpy(out)


def old_export(layer, args, path):
    torch.onnx.export(layer, args, path, opset_version=19, **OLD_EXPORTER)


class Leaves(torch.fx.Tracer):
    def __init__(self, leaves):
        super().__init__()
        self.leaves = leaves

    def is_leaf_module(self, module, name):
        return isinstance(module, self.leaves) or super().is_leaf_module(module, name)


@pytest.fixture
def layer():
    return torchvision.ops.DeformConv2d(3, 4, 3).eval()


@pytest.fixture
def mmcv_ops():
    pytest.importorskip("mmcv")
    return importlib.import_module("mmcv.ops")


def test_torchvisions_files_load_where_only_torchvision_is(layer, tmp_path):
    args, expected = shifted_by_one_column(layer)
    torch.jit.trace(layer, args).save(tmp_path / "traced.pt")
    torch.save((args, layer, torchvision.ops.deform_conv2d), tmp_path / "pickled.pt")
    code = """
import sys, torch, torchvision
sys.modules["oddconv"] = None
args, layer, function = torch.load("pickled.pt", weights_only=False)
outputs = torch.jit.load("traced.pt")(*args), layer(*args), function(*args, layer.weight, layer.bias)
torch.save(outputs, "out.pt")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True), [expected] * 3)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_torchvisions_op(layer, strict):
    args, expected = shifted_by_one_column(layer)
    program = torch.export.export(layer, args, strict=strict)
    assert torch.ops.torchvision.deform_conv2d.default in [node.target for node in program.graph.nodes]
    assert_same(program.module()(*args), expected)


def test_torch_compile_runs_our_kernel(layer):
    args, expected = shifted_by_one_column(layer)
    compiled = torch.compile(layer, backend="eager")
    assert [choice.key.op for choice in oddconv.explain(compiled, *args)] == ["deformable_conv"]
    assert_same(compiled(*args), expected)


def test_a_symbolic_for_torchvisions_op(layer, path):
    def symbolic(g, x, weight, offset, mask, bias, *defaults):
        return g.op("DeformConv", x, weight, offset, bias)

    args, expected = shifted_by_one_column(layer)
    torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", symbolic, 19)
    try:
        old_export(layer, args, path)
    finally:
        torch.onnx.unregister_custom_op_symbolic("torchvision::deform_conv2d", 19)
    assert_same(run_onnx(path, *args), expected)


@needs_new_exporter
def test_the_new_exporter_with_and_without_a_translation(layer, path):
    from onnxscript import opset19

    def negated(x, weight, offset, mask, bias, sh: int, sw: int, ph: int, pw: int, dh: int, dw: int, groups: int,
                offset_groups: int, use_mask: bool):  # fmt: skip
        return opset19.Neg(opset19.DeformConv(x, weight, offset, bias))

    args, expected = shifted_by_one_column(layer)
    for sign, table in ((1, None), (-1, {torch.ops.torchvision.deform_conv2d.default: negated})):
        torch.onnx.export(layer, args, path, dynamo=True, custom_translation_table=table, verbose=False)
        assert_same(run_onnx(path, *args), sign * expected)


def test_fx_makes_torchvisions_function_one_node(layer):
    args, expected = shifted_by_one_column(layer)
    traced = torch.fx.symbolic_trace(layer)
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [torchvision.ops.deform_conv2d]
    assert_same(traced(*args), expected)


def test_torchvisions_feature_extractor(layer):
    from torchvision.models.feature_extraction import create_feature_extractor

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, offset):
            return self.layer(x, offset) + torchvision.ops.deform_conv2d(x, offset, self.layer.weight, self.layer.bias)

    args, expected = shifted_by_one_column(layer)
    assert_same(create_feature_extractor(Net(), ["add"])(*args)["add"], 2 * expected)


@pytest.mark.parametrize(
    ("name", "node"),
    [("DeformConv2dPack", "MMCVDeformConv2d"), ("ModulatedDeformConv2dPack", "MMCVModulatedDeformConv2d")],
)
def test_the_old_exporter_writes_mmcvs_nodes(mmcv_ops, name, node, path):
    layer, x = getattr(mmcv_ops, name)(4, 6, 3, stride=2, padding=1, deform_groups=2), torch.randn(2, 4, 7, 8)
    nn.init.normal_(layer.conv_offset.weight, std=0.2)
    old_export(nn.Sequential(layer, nn.ReLU()), (x,), path)
    assert ("mmcv", node) in [(found.domain, found.op_type) for found in onnx.load(path).graph.node]
    assert_same(run_onnx(path, -x), layer(-x).relu())


@needs_new_exporter
def test_the_new_exporter_writes_a_standard_node_for_mmcv(mmcv_ops, path):
    layer = mmcv_ops.DeformConv2d(3, 4, 3).eval()
    args, expected = shifted_by_one_column(layer)
    torch.onnx.export(layer, args, path, dynamo=True, verbose=False)
    assert_same(run_onnx(path, *args), expected)


def test_a_replaced_symbolic_of_mmcvs(mmcv_ops, monkeypatch, path):
    symbolic = staticmethod(lambda g, x, offset, weight, *rest: g.op("DeformConv", x, weight, offset))
    monkeypatch.setattr(mmcv_ops.deform_conv.DeformConv2dFunction, "symbolic", symbolic)
    layer = mmcv_ops.DeformConv2d(3, 4, 3)
    args, expected = shifted_by_one_column(layer)
    old_export(layer, args, path)
    assert_same(run_onnx(path, *args), expected)


RECORDERS = [
    pytest.param(torch.jit.trace, id="trace"),
    pytest.param(lambda net, args: torch.export.export(net, args).module(), id="export", marks=needs_new_exporter),
    pytest.param(lambda net, args: pickle.loads(pickle.dumps(net)), id="pickle"),
]


@pytest.mark.parametrize("record", [*RECORDERS, pytest.param(lambda net, _: torch.fx.symbolic_trace(net), id="fx")])
def test_mmcvs_layer_is_recorded(mmcv_ops, record):
    layer, x = mmcv_ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1), torch.randn(2, 4, 7, 8)
    nn.init.normal_(layer.conv_offset.weight, std=0.2)
    assert_same(record(layer, (x,))(-x), layer(-x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = sparse.SparseSequential(sparse.SparseConv3d(4, 3, 3, 2, 1), nn.BatchNorm1d(3), nn.ReLU())

    def forward(self, features, indices):
        return self.layers(sparse.SparseConvTensor(features, indices, GRID, batch_size=2)).dense()


@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.parametrize("make", [UNet, Encoder])
def test_a_sparse_network_is_recorded(make, record):
    net = make().eval()
    assert_same(record(net, cloud())(*cloud(seed=1)), net(*cloud(seed=1)))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("make", [UNet, Encoder])
def test_a_saved_trace_takes_any_point_count(make, gradients):
    net, stream = make().eval(), io.BytesIO()
    with torch.set_grad_enabled(gradients):
        torch.jit.save(torch.jit.trace(net, cloud()), stream)
    assert_same(torch.jit.load(io.BytesIO(stream.getvalue()))(*cloud(400)), net(*cloud(400)))


@pytest.mark.parametrize("make", [UNet, Encoder])
def test_fx_traces_a_model_that_builds_its_own_sparse_tensor(make):
    net = make().eval()
    traced = torch.fx.GraphModule(net, Leaves(sparse.SparseModule).trace(net))
    assert_same(traced(*cloud()), net(*cloud()))
    with pytest.raises(TypeError, match="is_leaf_module"):
        torch.fx.symbolic_trace(net)


@torch.no_grad()
def test_fx_sees_each_layer_of_a_sequence():
    net = Encoder().eval()
    graph = Leaves(sparse.conv.SparseConvolution).trace(net)
    assert [node.target for node in graph.nodes if node.op == "call_module"] == ["layers.0", "layers.1", "layers.2"]
