"""A PointNet++ exported from one batch gives PyTorch's results on others: loaded, converted and built."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import oddconv
from oddconv.models.conversion import convert
from oddconv.torch import points
from tests.native.support import Pair
from tests.pytorch.nets import needs_onnx_export

pytestmark = needs_onnx_export

FREE = {0: torch.export.Dim.DYNAMIC} if hasattr(torch.onnx, "ops") else None


class PointNet2(nn.Module):
    """Two levels of set abstraction, one by a share of the points and one by a number, and a way back up."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(5, 8), nn.ReLU())
        self.norm = nn.BatchNorm1d(8)
        self.second = nn.Sequential(nn.Linear(11, 8), nn.ReLU())
        self.head = nn.Linear(10, 4)

    def forward(self, xyz, features, counts):
        fewer = counts // 4
        picked = points.farthest(xyz, fewer, counts=counts)
        centres, coarse = self.abstracted(self.first, xyz, features, picked, counts, fewer)
        fewest = torch.full_like(counts, 6)
        repicked = points.farthest(centres, 6, counts=fewer)
        tops, coarsest = self.abstracted(self.second, centres, self.norm(coarse), repicked, fewer, fewest)
        rows, squares = points.nearest(tops, xyz, 3, counts=fewest, query_counts=counts)
        weights = 1 / (squares + 0.01)
        spread = points.gather(coarsest, rows, weights / (weights.sum(1, keepdim=True) + 1e-8))
        return self.head(torch.cat([spread, features], 1)), picked, rows

    @staticmethod
    def abstracted(layers, xyz, features, picked, counts, picks):
        centres = points.gather(xyz, picked[:, None])[:, 0]
        rows = points.within(xyz, centres, 1.5, 8, counts=counts, query_counts=picks)
        grouped = torch.cat([points.gather(xyz, rows) - centres[:, None], points.gather(features, rows)], 2)
        return centres, (layers(grouped) * (rows >= 0)[..., None]).amax(1)


def batch(*counts):
    """Every other point lies on a coarse grid, so many are equal or equally far apart. A few are lost returns."""
    rng = np.random.default_rng(sum(counts))
    xyz = rng.standard_normal((sum(counts), 3), np.float32) * 2
    xyz[::2] = xyz[::2].round()
    xyz[9::50] = np.nan
    return {"xyz": xyz, "features": rng.standard_normal((len(xyz), 2), np.float32), "counts": np.int32(counts)}


def exported(module, feeds, path):
    example = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(module.eval(), example, path, dynamo=True, dynamic_shapes=[FREE] * len(feeds), verbose=False)
    return path


def runner(way, path):
    """A function from feeds to a list of outputs."""
    if way == "converted":
        session = onnxruntime.InferenceSession(convert(path))
        return lambda feeds: session.run(None, feeds)
    if way == "built":
        pytest.importorskip("ziglang")
    by_name = oddconv.load(path).run if way == "loaded" else Pair(path).assert_same_bits
    return lambda feeds: list(by_name(feeds).values())


def assert_like_pytorch(module, run, feeds):
    for found, wanted in zip(run(feeds), module(*map(torch.from_numpy, feeds.values())), strict=True):
        torch.testing.assert_close(torch.from_numpy(found), wanted)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    torch.manual_seed(0)
    net = PointNet2().requires_grad_(False)
    return net, exported(net, batch(40, 30), tmp_path_factory.mktemp("pointnet") / "model.onnx")


def test_the_file_has_our_nodes(network):
    model = onnx.load(network[1])
    ours = {node.op_type for node in model.graph.node if node.domain == "oddconv"}
    assert ours == {"FarthestPoints", "NearestPoints", "PointsWithin", "GatherRows"}
    assert {entry.domain: entry.version for entry in model.opset_import}["oddconv"] == 4


@pytest.mark.parametrize("way", ["loaded", "converted", "built"])
def test_any_batch_gives_pytorchs_results(network, way):
    net, path = network
    run = runner(way, path)
    for counts in [(40, 30), (900,), (200, 0, 3, 333, 17), (1,), (0,)]:
        assert_like_pytorch(net, run, batch(*counts))
    with pytest.raises(Exception, match="add up"):
        run(batch(40, 30) | {"counts": np.int32([40, 31])})


class BySizes(nn.Module):
    """Picks and counts that are computed from free sizes, and the other dtypes."""

    def forward(self, xyz, queries):
        count = xyz.shape[0]
        halves = [count // 2, count - count // 2]
        rows, squares = points.nearest(xyz, queries, 2)
        return (
            points.farthest(xyz, count // 3),
            points.farthest(xyz, [2, count // 4], counts=halves),
            points.farthest(xyz.half(), 5),
            points.within_shell(xyz.double(), queries, 1.0, 2.1, 4, halves, [0, queries.shape[0]]),
            points.gather(xyz.nan_to_num().half(), rows.int(), squares.clamp(max=1)),
        )


def test_sizes_stay_free_in_picks_and_counts(tmp_path):
    def feeds(count, queries):
        return {"xyz": batch(count)["xyz"], "queries": batch(queries)["xyz"]}

    path = exported(BySizes(), feeds(40, 9), tmp_path / "model.onnx")
    for way in ("loaded", "converted"):
        run = runner(way, path)
        for sizes in [(0, 2), (1, 0), (301, 77)]:
            assert_like_pytorch(BySizes(), run, feeds(*sizes))
