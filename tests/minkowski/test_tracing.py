"""Export to ONNX, and PyTorch's own ways to record a model."""

import numpy as np
import onnx
import pytest
import torch

from oddconv.cli import main
from oddconv.torch import minkowski as ME
from oddconv.torch.minkowski.modules.resnet_block import BasicBlock
from tests.minkowski.nets import Detector, UNet, cloud
from tests.pytorch.nets import assert_same, gradients, needs_onnx_export
from tests.pytorch.test_export import exported


@needs_onnx_export
@pytest.mark.parametrize("make", [UNet, Detector])
def test_an_exported_network_runs_on_any_points(make, tmp_path):
    check, ops = exported(net := make(), cloud(), tmp_path)
    assert {("oddconv", "Neighbours"), ("oddconv", "Cells"), ("oddconv", "SparseConv")} <= ops
    assert {each.domain: each.version for each in onnx.load(tmp_path / "model.onnx").opset_import}["oddconv"] == 3
    for count in (150, 1, 700):
        check(*cloud(count, seed=count))
    features, coordinates = cloud()
    check(features, coordinates // 2 * torch.tensor([3, 1, 1, 1], dtype=torch.int32))  # duplicates, and missing samples

    np.savez(tmp_path / "in.npz", features=features, coordinates=coordinates)
    model, given, result = (str(tmp_path / name) for name in ("model.onnx", "in.npz", "out.npz"))
    assert main(["run", model, given, "-o", result]) == 0
    (out,) = np.load(result).values()
    assert_same(torch.from_numpy(out), net(features, coordinates))


class LargeCells(torch.nn.Module):
    def forward(self, features, coordinates):
        pooled = ME.MinkowskiAvgPooling(32, 32, dimension=3)(ME.SparseTensor(features, coordinates))
        return ME.MinkowskiPoolingTranspose(32, 32, dimension=3)(pooled).F


@needs_onnx_export
def test_pooling_by_large_cells_exports(tmp_path):
    check, ops = exported(LargeCells(), cloud(), tmp_path)
    assert ("oddconv", "SparsePool") not in ops
    check(*cloud(700, seed=1))


def test_a_compiled_block_trains():
    class Block(BasicBlock):
        def forward(self, features, coordinates):
            return super().forward(ME.SparseTensor(features, coordinates)).F

    block = Block(4, 4, dimension=3)
    assert_same(gradients(torch.compile(block, backend="eager", dynamic=True), *cloud()), gradients(block, *cloud()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_merges_the_duplicates_that_its_example_lacked():
    net, (features, coordinates) = UNet().eval(), cloud()
    traced = torch.jit.trace(net, (features, coordinates), check_trace=False)
    assert_same(traced(features, coordinates // 2), net(features, coordinates // 2))


def test_an_exported_program_runs_on_other_points():
    net, rows = UNet().eval(), {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(net, cloud(), dynamic_shapes=[rows, rows], strict=False)
    assert_same(program.module()(*cloud(90)), net(*cloud(90)))
