"""Plain `torch.onnx.export`, run by `oddconv.load`, and by onnxruntime after `oddconv convert`."""

import traceback

import onnx
import onnxruntime
import pytest
import torch

import oddconv
from oddconv.cli import main
from oddconv.torch import sparse
from tests.pytorch.nets import (
    CAN_EXPORT,
    GRID,
    Repeating,
    UNet,
    assert_same,
    cloud,
    dense_net,
    needs_onnx_export,
    repeated_cloud,
)
from tests.pytorch.test_past_the_grid import FEATURES, INSIDE, OUTSIDE, Dense


def exported(net, example, folder, **options):
    """Both ways to run the file, and its op types."""
    path, standard = folder / "model.onnx", folder / "standard.onnx"
    torch.onnx.export(net.eval(), tuple(example), path, dynamo=True, verbose=False, **options)
    assert main(["convert", str(path), str(standard)]) == 0
    onnx.checker.check_model(standard, full_check=True)
    model, session = oddconv.load(path), onnxruntime.InferenceSession(standard)

    def check(*inputs):
        feeds = {info.name: x.numpy() for info, x in zip(model.inputs, inputs, strict=True)}
        for out in (*model.run(feeds).values(), *session.run(None, feeds)):
            assert_same(torch.from_numpy(out), net(*inputs))

    return check, {(node.domain, node.op_type) for node in onnx.load(path).graph.node}


@needs_onnx_export
def test_dense_layers_become_standard_nodes(tmp_path):
    free = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    check, ops = exported(dense_net(), [torch.randn(2, 4, 5, 6)], tmp_path, dynamic_shapes=[free])
    assert {("", "DeformConv"), ("", "ConvTranspose"), ("oddconv", "DeformAggregate")} <= ops
    check(torch.randn(2, 4, 5, 6))
    check(torch.randn(3, 4, 9, 6))


class Backbone(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = sparse.SubMConv3d(4, 6, 3, groups=2), sparse.SparseConv3d(4, 6, 3, padding=1)
        layers = sparse.SparseMaxPool3d(2), sparse.SparseConvTranspose3d(6, 2, 2, 2), sparse.SparseAvgPool3d(3, 2)
        self.rest = sparse.SparseSequential(*layers)

    def forward(self, features, indices):
        x = sparse.SparseConvTensor(features, indices, GRID, 2)
        return self.rest(sparse.functional.sparse_add(self.first(x), self.second(x))).dense()


@needs_onnx_export
@pytest.mark.parametrize("make", [UNet, Backbone, Repeating])
def test_sparse_networks_run_at_any_point_count(make, tmp_path):
    check, ops = exported(make(), cloud(), tmp_path)
    assert {("oddconv", "Rulebook"), ("oddconv", "SparseConv")} <= ops
    for count in (150, 1, 700):
        check(*cloud(count, seed=count))
    check(*repeated_cloud())


@needs_onnx_export
def test_dense_refuses_a_site_past_the_grid(tmp_path):
    exported(Dense(), (FEATURES, INSIDE), tmp_path)[0](FEATURES, INSIDE)
    feeds = {"features": FEATURES.numpy(), "indices": OUTSIDE.numpy()}
    with pytest.raises(ValueError, match="outside the grid"):
        oddconv.load(tmp_path / "model.onnx").run(feeds)
    with pytest.raises(Exception, match="inside the grid"):
        onnxruntime.InferenceSession(tmp_path / "standard.onnx").run(None, feeds)


@pytest.mark.skipif(CAN_EXPORT, reason="needs a PyTorch before 2.8")
@pytest.mark.parametrize("options", [{}, {"dynamo": True}])
@pytest.mark.parametrize(("make", "example"), [(dense_net, [torch.ones(2, 4, 5, 6)]), (UNet, cloud())])
def test_an_older_pytorch_is_told_which_one_exports(make, example, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PyTorch writes a report there, and may wrap our error in its own
    with pytest.raises((ValueError, RuntimeError)) as caught:
        torch.onnx.export(make().eval(), tuple(example), "model.onnx", **options)
    assert f"needs PyTorch 2.8 or later, not {torch.__version__}" in "".join(traceback.format_exception(caught.value))


@needs_onnx_export
def test_the_old_exporter_is_refused(tmp_path):
    with pytest.raises(ValueError, match="dynamo=False"):
        torch.onnx.export(dense_net(), (torch.randn(2, 4, 5, 6),), tmp_path / "model.onnx", dynamo=False)


@needs_onnx_export
def test_float32_offsets_beside_float16_are_not_rounded(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x, offset):
            return oddconv.torch.deform_conv2d(x, offset, x.new_ones(1, 1, 1, 1), stride=(1, 2000))

    x = (torch.arange(2000) % 2).half().view(1, 1, 1, -1)
    offset = torch.tensor([0, 1500.25]).view(1, 2, 1, 1)
    torch.onnx.export(Layer().eval(), (x, offset), tmp_path / "model.onnx", dynamo=True, verbose=False)
    (y,) = oddconv.load(tmp_path / "model.onnx").run({"x": x.numpy(), "offset": offset.numpy()}).values()
    assert (y.dtype, y.item()) == ("float16", 0.25)
