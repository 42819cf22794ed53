"""mmcv's functions on points, through its own Python and on a CPU, against plain indexing, SciPy and shapely."""

import importlib
import math
import sys

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from torch.testing import assert_close

import oddconv.compat

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture
def ops(installed):
    torch.manual_seed(0)
    pytest.importorskip("mmcv")
    return importlib.import_module("mmcv.ops")


def counts(*values):
    return torch.tensor(values, dtype=torch.int32)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same_with_gradients(found, expected, *leaves):
    assert_close(found, expected)
    grad = torch.randn_like(expected)
    assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def squares(points):
    return (points[:, :, None] - points[:, None]).square().sum(3)


def test_each_pick_is_the_farthest_from_the_earlier_ones(ops):
    points = leaf(2, 150, 3)
    picks = ops.furthest_point_sample(points, 40)
    assert picks.dtype == torch.int32
    for distances, own in zip(squares(points), picks.tolist(), strict=True):
        assert own == [0] + [distances[own[:done]].amin(0).argmax().item() for done in range(1, 40)]
    assert torch.equal(ops.furthest_point_sample_with_dist(squares(points), 40), picks)


def test_sampling_breaks_ties_as_cuda_does_and_then_repeats_the_first_point(ops):
    """Of four threads, 2 wins over 1 and 1 over 3. Point 4 belongs to thread 0."""
    star = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]])
    assert ops.furthest_point_sample(star, 7).tolist() == [[0, 4, 2, 1, 3, 0, 0]]
    assert ops.furthest_point_sample_with_dist(squares(star), 7).tolist() == [[0, 4, 2, 1, 3, 0, 0]]


def test_the_sampler_that_imported_those_functions_follows(ops):
    points, features = torch.randn(2, 30, 3), torch.randn(2, 4, 30)
    by_features, by_position = ops.PointsSampler([5], ["FS"], [-1])(points, features).split(5, 1)
    assert torch.equal(by_position, ops.furthest_point_sample(points, 5))
    assert torch.equal(
        by_features, ops.furthest_point_sample_with_dist(squares(torch.cat([points, features.mT], 2)), 5)
    )


def test_uninstalling_gives_the_wrappers_back(ops):
    oddconv.compat.uninstall()
    assert sys.modules["mmcv.ops.knn"].KNN.forward.__module__ == "mmcv.ops.knn"


def balls(points, queries, hollow, radius, k, empty):
    for query in queries:
        distances = (points - query).norm(dim=1)
        hits = ((distances == 0) | ((distances >= hollow) & (distances < radius))).nonzero()[:, 0].tolist()
        yield (hits + hits[:1] * k)[:k] if hits else [empty] + [0] * (k - 1)


@pytest.mark.parametrize("hollow", [0, 0.6])
def test_ball_query(ops, hollow):
    points = torch.randn(2, 90, 3)
    queries = torch.cat([points[:, 50:60], 2 * torch.randn(2, 20, 3)], 1)
    expected = [list(balls(*pair, hollow, 0.9, 6, 0)) for pair in zip(points, queries, strict=True)]
    assert ops.ball_query(hollow, 0.9, 6, points, queries).tolist() == expected


def test_stacked_ball_query(ops):
    points, queries = torch.randn(150, 3), 2 * torch.randn(40, 3)
    samples = zip(points.split([60, 0, 90]), queries.split([15, 2, 23]), strict=True)
    expected = [ball for pair in samples for ball in balls(*pair, 0, 0.9, 6, -1)]
    assert ops.ball_query(0, 0.9, 6, points, queries, counts(60, 0, 90), counts(15, 2, 23)).tolist() == expected


def test_nearest_neighbours(ops):
    points, queries = torch.randn(2, 90, 3), torch.randn(2, 20, 3)
    answers = [KDTree(own).query(asked, 7) for own, asked in zip(points, queries, strict=True)]
    distances, indices = (torch.from_numpy(np.stack(part)) for part in zip(*answers, strict=True))
    assert_close(ops.knn(7, points, queries), indices.mT.int())
    assert_close(ops.knn(7, points.mT, queries.mT, True), indices.mT.int())
    assert ops.knn(1, points).tolist() == [[list(range(90))]] * 2
    assert_close(ops.three_nn(queries, points), (distances[..., :3].float(), indices[..., :3].int()))


def test_wider_points_are_read_in_threes_as_cuda_does_with_a_warning(ops):
    """SA-SSD passes (sample, x, y, z), and DGCNN its features."""
    points, queries = torch.randn(2, 30, 4), torch.randn(2, 10, 4)
    seen = points.as_strided((2, 30, 3), (90, 3, 1)), queries.as_strided((2, 10, 3), (30, 3, 1))
    with pytest.warns(UserWarning, match="not the nearest"):
        found = ops.knn(5, points, queries), ops.three_nn(queries, points)
    assert_close(found, (ops.knn(5, *seen), ops.three_nn(*reversed(seen))))


def test_the_extensions_own_searches_pad_as_cuda_does(ops):
    extension = sys.modules["mmcv._ext"]
    points, queries = torch.tensor([[[3.0, 0, 0], [2, 0, 0]]]), torch.zeros(1, 1, 3)
    indices, found = torch.full((1, 1, 3), 9, dtype=torch.int32), torch.zeros(1, 1, 3)
    extension.three_nn_forward(queries, points, found, indices, b=1, n=1, m=2)
    assert (indices.tolist(), found.tolist()) == ([[[1, 0, 0]]], [[[4, 9, math.inf]]])
    extension.knn_forward(points, queries, indices.fill_(9), found, b=1, n=2, m=1, nsample=3)
    assert (indices.tolist(), found.tolist()) == ([[[1, 0, 0]]], [[[4, 9, 1e10]]])
    picks = indices[0].fill_(9)
    extension.furthest_point_sampling_forward(points, torch.full((1, 2), 1e10), picks, b=1, n=2, m=3)
    assert picks.tolist() == [[0, 1, 0]]
    extension.furthest_point_sampling_with_dist_forward(squares(points), found, picks.fill_(9), b=1, n=2, m=3)
    assert picks.tolist() == [[0, 1, 0]]


def indexed(features, indices):
    return torch.stack([own[:, rows] for own, rows in zip(features, indices, strict=True)])


@pytest.mark.parametrize(("name", "shape"), [("gather_points", (2, 30)), ("grouping_operation", (2, 11, 4))])
def test_gathering_and_grouping(ops, name, shape):
    features, indices = leaf(2, 5, 9), torch.randint(9, shape, dtype=torch.int32)
    assert_same_with_gradients(getattr(ops, name)(features, indices), indexed(features, indices), features)


def test_stacked_grouping_gives_zeros_past_a_samples_end(ops):
    features, indices = leaf(10, 5), torch.randint(8, (12, 4), dtype=torch.int32)
    samples = zip(features.split([4, 6]), indices.split([7, 5]), strict=True)
    expected = torch.cat([torch.cat([own, torch.zeros(4, 5)])[rows] for own, rows in samples]).mT
    assert_same_with_gradients(
        ops.grouping_operation(features, indices, counts(4, 6), counts(7, 5)), expected, features
    )


def test_interpolation(ops):
    features, indices, weights = leaf(2, 5, 9), torch.randint(9, (2, 20, 3), dtype=torch.int32), torch.rand(2, 20, 3)
    expected = (indexed(features, indices) * weights[:, None]).sum(3)
    assert_same_with_gradients(ops.three_interpolate(features, indices, weights), expected, features)


BOXES = torch.tensor([[0, 0, -1, 3, 2, 2, 0.4], [1, 1, 0, 1, 1, 1, -2], [50, 0, 0, 1, 1, 1, 0]])


def fractions(points, box):
    """Where each point is in a box that stands on its z, from 0 to 1 on each axis."""
    turned = torch.view_as_real(torch.view_as_complex(points[:, :2] - box[:2]) * torch.exp(-1j * box[6]))
    return torch.cat([turned + box[3:5] / 2, points[:, 2:] - box[2]], 1) / box[3:6]


def rows_inside(points, box):
    return ((fractions(points, box) - 0.5).abs() < 0.5).all(1).nonzero()[:, 0].tolist()


def test_pooling_points(ops):
    points, features = torch.randn(2, 300, 3), torch.randn(2, 300, 2)
    pooled, empty = ops.RoIPointPool3d(16)(points, features, torch.stack([BOXES, BOXES.flip(0)]))
    assert empty.tolist() == [[0, 0, 1], [1, 0, 0]]
    for sample, boxes in enumerate([BOXES, BOXES.flip(0)]):
        for box, found in zip(boxes, pooled[sample], strict=True):
            rows = (rows_inside(points[sample], box) * 16)[:16]
            assert_close(found, torch.cat([points, features], 2)[sample, rows] if rows else torch.zeros(16, 5))


@pytest.mark.parametrize(("mode", "reduce"), [("max", torch.amax), ("avg", torch.mean)])
def test_pooling_cells(ops, mode, reduce):
    points, features, grid = torch.randn(300, 3), leaf(300, 2), (2, 3, 4)
    cells = {}
    for number, box in enumerate(BOXES):
        places = (fractions(points, box) * torch.tensor(grid)).long().tolist()
        for row in rows_inside(points, box):
            cells.setdefault((number, *places[row]), []).append(row)
    assert max(map(len, cells.values())) > 4
    expected = torch.zeros(3, *grid, 2)
    for cell, rows in cells.items():
        expected[cell] = reduce(features[rows[:4]], 0)
    assert_same_with_gradients(ops.RoIAwarePool3d(grid, 5, mode)(BOXES, points, features), expected, features)


def test_assigning_scores(ops):
    scores, features, centres = leaf(2, 6, 5, 3), leaf(2, 9, 3, 4), leaf(2, 9, 3, 4)
    neighbours = torch.randint(-2, 11, (2, 6, 5))
    neighbours[..., 0].clamp_(0, 8)
    neighbours[1, 2] = -1
    sample, rows = torch.arange(2)[:, None, None], neighbours.clamp(0, 8)
    differences = features[sample, rows] - centres[sample, rows[..., :1]]
    expected = torch.einsum("bqkm,bqkmo->boqk", scores * (rows == neighbours)[..., None], differences)
    found = ops.assign_score_withk(scores, features, centres, neighbours)
    assert_same_with_gradients(found, expected, scores, features, centres)


def shapely_ious(first, second):
    shapely = pytest.importorskip("shapely")
    affinity = importlib.import_module("shapely.affinity")

    def polygon(x, y, width, height, angle):
        upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return affinity.rotate(upright, angle, use_radians=True)

    a, b = (np.array([polygon(*box) for box in boxes.tolist()]) for boxes in (first, second))
    shared = shapely.area(shapely.intersection(a, b, grid_size=1e-10))
    return torch.from_numpy(shared / (shapely.area(a) + shapely.area(b) - shared))


def rectangles(count, spread):
    return torch.rand(count, 5) * torch.tensor([spread, spread, 4, 2, 6]) + torch.tensor([0, 0, 0.5, 0.5, -3])


def slid(boxes):
    along = torch.cat([boxes[:, 4:].cos(), boxes[:, 4:].sin(), torch.zeros(len(boxes), 3)], 1)
    return boxes + along * boxes[:, 2:3] / 3


PARTNERS = {
    "unrelated": lambda boxes: torch.cat([boxes[:, :2], torch.zeros(len(boxes), 3)], 1) + rectangles(len(boxes), 2),
    "identical": lambda boxes: boxes,
    "nearly identical": lambda boxes: boxes + 3e-7 * torch.randn_like(boxes),
    "turned round": lambda boxes: boxes + torch.tensor([0, 0, 0, 0, math.pi]),
    "shorter": lambda boxes: boxes * torch.tensor([1, 1, 0.5, 1, 1]),
    "slid along": slid,
}


@pytest.mark.parametrize("spread", [1, 70])
@pytest.mark.parametrize("partner", PARTNERS)
def test_differentiable_iou(ops, partner, spread):
    first = rectangles(200, spread)
    second = PARTNERS[partner](first)
    found = ops.diff_iou_rotated_2d(first.view(2, 100, 5), box2=second.view(2, 100, 5))
    assert_close(found.flatten(), shapely_ious(first, second).float())


def test_differentiable_iou_of_upright_boxes_on_a_grid(ops):
    """Their corners coincide, lie on each other's sides, and lie exactly on the axes through their centre."""
    first, second = torch.randint(1, 4, (2, 300, 5)) * torch.tensor([0.5, 0.5, 1, 1, 0])
    assert_close(ops.diff_iou_rotated_2d(first[None], second[None])[0], shapely_ious(first, second).float())


def test_the_gradient_of_the_iou_is_the_slope_of_shapelys(ops):
    first, second = rectangles(20, 2).double().requires_grad_(), rectangles(20, 2).double()
    ops.diff_iou_rotated_2d(first[None], second[None]).sum().backward()
    steps = 1e-4 * torch.eye(5)
    slopes = [(shapely_ious(first + step, second) - shapely_ious(first - step, second)) / 2e-4 for step in steps]
    assert_close(first.grad, torch.stack(slopes, 1), rtol=0, atol=1e-5)


def test_the_order_of_vertices(ops):
    vertices, mask = torch.zeros(1, 2, 24, 2), torch.zeros(1, 2, 24, dtype=torch.bool)
    vertices[0, :, :9] = torch.tensor([[0.0, -1], [-1, 0], [1, 0], [0, 1]] * 2 + [[1, 1]])
    mask[0, 0, :9] = mask[0, 1, :2] = True
    found = sys.modules["mmcv._ext"].diff_iou_rotated_sort_vertices_forward(vertices, mask, mask.sum(2).int())
    assert found.tolist() == [[[2, 8, 3, 1, 0, 2, 9, 9, 9], [8] * 9]]


def assign(ops, neighbours, banks=2, aggregate="sum"):
    features = torch.ones(1, 4, 2, 3)
    return ops.assign_score_withk(
        torch.ones(1, 1, 2, banks), features, features, torch.tensor([[neighbours]]), aggregate
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.furthest_point_sample(torch.ones(1, 5, 4), 2), "points"),
        (lambda ops: ops.furthest_point_sample(torch.ones(1, 0, 3), 2), "has none"),
        (lambda ops: ops.furthest_point_sample(torch.ones(1, 5, 3), -1), "num_points"),
        (lambda ops: ops.knn(0, torch.ones(1, 5, 3)), "k must"),
        (lambda ops: ops.furthest_point_sample_with_dist(torch.ones(1, 5, 4), 2), "points_dist"),
        (lambda ops: ops.furthest_point_sample_with_dist(torch.ones(1, 0, 0), 2), "has none"),
        (lambda ops: ops.knn(2, torch.ones(2, 5, 3), torch.ones(1, 5, 3)), "queries"),
        (lambda ops: ops.three_nn(torch.ones(1, 5, 3).int(), torch.ones(1, 5, 3)), "floats"),
        (lambda ops: ops.gather_points(torch.ones(2, 3, 5), counts([5], [0])), "index"),
        (lambda ops: ops.ball_query(0, 1, 2, torch.ones(5, 3), torch.ones(2, 3), counts(4), counts(2)), "counts"),
        (lambda ops: assign(ops, [4, 0]), "centre"),
        (lambda ops: assign(ops, [0, 1], banks=3), "scores"),
        (lambda ops: assign(ops, [0, 1], aggregate="max"), "aggregate"),
    ],
)
def test_bad_input_is_refused(ops, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ops)


MMDETS_FOCAL_LOSS = """
import torch, torchvision

class FocalLoss(torch.nn.Module):
    activated = False

    def forward(self, pred, target, weight=1):
        if target.dim() == 1:
            target = torch.nn.functional.one_hot(target, pred.shape[1] + 1)[:, :-1]
        return weight * torchvision.ops.sigmoid_focal_loss(pred, target.float())
"""


H3DNETS_HEAD = """
from torch import nn

class H3DBboxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.bbox_pred = nn.ModuleList([nn.ReLU()])

    def forward(self, features):
        out = self.bbox_pred[0](features)
        out += features
        return out
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a small model of a client's module, which fails in the same way, under that module's name."""

    def load(name, source):
        package = name.partition(".")[0]
        path = tmp_path / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True)
        path.write_text(source)
        (tmp_path / package / "__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        try:
            return importlib.import_module(name)
        finally:
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == package]:
                del sys.modules[loaded]

    return load


def test_h3dnets_head_has_a_gradient(imported):
    head = imported("mmdet3d.models.roi_heads.bbox_heads.h3d_bbox_head", H3DNETS_HEAD).H3DBboxHead()
    features = leaf(9)
    assert_same_with_gradients(head(features), features.relu() + features, features)


def test_mmdets_focal_loss_takes_a_negative_label_as_on_a_gpu(ops, imported):
    loss = imported("mmdet.models.losses.focal_loss", MMDETS_FOCAL_LOSS).FocalLoss()
    logits, labels = leaf(4, 3), torch.tensor([0, -1, 2, 3])
    expected = 2 * ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "none")
    assert_same_with_gradients(loss(logits, labels, weight=2), expected, logits)
    assert labels[1] == -1
