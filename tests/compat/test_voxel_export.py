"""spconv's and mmcv's voxelisers, exported from one cloud and run on others, by `oddconv.load` and once converted."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import oddconv
from oddconv.cli import main
from tests.pytorch.nets import needs_onnx_export

pytestmark = needs_onnx_export

SIZE = [0.3, 0.7, 2.0]
BOUNDS = [0, -1.4, 0, 4.2, 2.8, 4]


def cloud(count):
    """Points in and round the grid, some on the borders of cells."""
    points = np.random.default_rng(count).uniform(-1.5, 5, (count, 4))
    points[::3] = points[::3].round(1)
    return torch.tensor(points, dtype=torch.float32)


def clouds():
    broken = cloud(300)
    broken[::7, 0] = torch.nan
    broken[1::7, 1] = torch.inf
    broken[2::7, 2] = -torch.inf
    return [cloud(0), cloud(1), cloud(40), cloud(5000), cloud(9) + 100, broken]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, points):
        return self.function(points)


def check_export(function, folder, expected=None, tolerance=0, **options):
    """Compare the file with `expected`, or else with `function` itself. Returns the types of our nodes in it."""
    path = folder / "model.onnx"
    standard = folder / "standard.onnx"
    torch.onnx.export(Calling(function).eval(), (cloud(200),), path, dynamo=True, verbose=False, **options)
    assert main(["convert", str(path), str(standard)]) == 0
    model = oddconv.load(path)
    session = onnxruntime.InferenceSession(standard)
    for points in clouds():
        feeds = {"points": points.numpy()}
        wanted = list((expected or function)(points))
        for found in (model.run(feeds).values(), session.run(None, feeds)):
            torch.testing.assert_close(list(map(torch.tensor, found)), wanted, rtol=tolerance, atol=tolerance)
    return {node.op_type for node in onnx.load(path).graph.node if node.domain == "oddconv"} - {"Count", "AnyRows"}


@pytest.fixture
def real_spconv():
    return pytest.importorskip("spconv.pytorch.utils").PointToVoxel(SIZE, BOUNDS, 4, 60, 3)


@pytest.fixture
def ops(installed):
    return pytest.importorskip("mmcv.ops")


def test_point_to_voxel_gives_what_spconv_does(real_spconv, installed, tmp_path):
    from spconv.pytorch.utils import PointToVoxel

    ours = PointToVoxel(SIZE, BOUNDS, 4, 60, 3)
    assert type(ours) is not type(real_spconv)

    def expected(points):
        return real_spconv.generate_voxel_with_id(points) if len(points) else ours.generate_voxel_with_id(points)

    assert check_export(ours.generate_voxel_with_id, tmp_path, expected) == {"Voxelize"}


def test_a_whole_sparse_model_runs_on_a_scan(installed, tmp_path):
    import spconv.pytorch as spconv
    from spconv.pytorch.utils import PointToVoxel

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.voxelise = PointToVoxel(SIZE, BOUNDS, 4, 60, 3)
            self.conv = spconv.SubMConv3d(4, 4, 3)

        @torch.no_grad()
        def forward(self, points):
            voxels, cells, counts = self.voxelise(points, empty_mean=True)
            sites = torch.nn.functional.pad(cells, (1, 0))
            x = spconv.SparseConvTensor(voxels.sum(1) / counts[:, None], sites, self.voxelise.grid_size, 1)
            return (self.conv(x).dense(),)

    net = Net()
    assert "Voxelize" in check_export(net, tmp_path, tolerance=1e-5, output_names=["y"])
    points = cloud(700)
    points.numpy().tofile(tmp_path / "scan.bin")
    files = [str(tmp_path / name) for name in ("model.onnx", "scan.bin")]
    assert main(["run", *files, "--columns", "4", "-o", str(tmp_path / "y.npz")]) == 0
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "y.npz")["y"]), net(points)[0])


def test_mmcv_hard_voxelization(ops, tmp_path):
    assert check_export(ops.Voxelization(SIZE, BOUNDS, 3, (20, 60)), tmp_path) == {"Voxelize"}


def test_mmcv_dynamic_voxelization_and_scatter(ops, tmp_path):
    voxelise = ops.Voxelization(SIZE, BOUNDS, -1)
    largest = ops.DynamicScatter(SIZE, BOUNDS, False)
    mean = ops.DynamicScatter(SIZE, BOUNDS, True)

    def encode(points):
        cells = voxelise(points)
        batch = torch.nn.functional.pad(torch.cat([cells, cells[:1]]), (1, 0))
        batch = torch.cat([batch, torch.tensor([[1, 0, 2, 3]], dtype=torch.int32)])
        features = torch.cat([points, points[:1], torch.ones(1, 4)])
        return cells, *largest(points, cells), *ops.dynamic_scatter(points, cells, "sum"), *mean(features, batch)

    free = [{0: torch.export.Dim.DYNAMIC}]
    assert check_export(encode, tmp_path, tolerance=1e-5, dynamic_shapes=free) == {"DynamicVoxelize", "DynamicScatter"}
