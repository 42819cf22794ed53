"""OpenPCDet's point extensions against `cuda_rules`, and their gradients against autograd on plain indexing.

Points lie on a coarse grid, so that many are equal, equally far apart, or exactly at a radius.
"""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from oddconv.compat import box_pooling, pointnet2
from oddconv.compat.libraries.openpcdet import (
    batch,
    bev_pool,
    groups,
    roi_cells,
    roi_points,
    stack,
    vector_pool,
    voxel_query,
)
from tests.compat import cuda_rules as rules

COUNTS = [50, 0, 2, 70]
QUERY_COUNTS = [9, 2, 3, 8]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def filled(value, *shape):
    return torch.full(shape, value, dtype=torch.int32)


def cloud(*shape, side=6):
    return torch.randint(side, (*shape, 3)) / 2


def each_query(points, queries, counts=COUNTS, query_counts=QUERY_COUNTS):
    """Its sample's first row, its sample's points, and the query."""
    samples = zip(itertools.accumulate([0, *counts]), points.split(counts), queries.split(query_counts), strict=False)
    return [(first, own.numpy(), query) for first, own, asked in samples for query in asked.numpy()]


@pytest.mark.parametrize(("count", "threads"), [(1, 1), (3, 2), (64, 64), (100, 64), (2100, 1024)])
def test_sampling_breaks_ties_as_a_cuda_block_does(count, threads):
    points = cloud(2, count, side=3)  # 27 positions, which run out
    out = filled(9, 2, 30)
    batch.farthest_point_sampling_wrapper(2, count, 30, points, torch.full((2, count), 1e10), out)
    assert out.tolist() == [rules.sampled(own, 30, threads) for own in points.numpy()]


def test_stacked_sampling_always_has_1024_threads():
    counts, picks = [100, 0, 3, 1500, 4], [20, 0, 5, 12, 0]
    points = cloud(sum(counts))
    out = filled(-7, sum(picks))
    stack.stack_farthest_point_sampling_wrapper(points, torch.empty(0), ints(counts), out, ints(picks))
    samples = zip(itertools.accumulate([0, *counts]), points.split(counts), picks, strict=False)
    assert out.tolist() == [first + row for first, own, m in samples for row in rules.sampled(own.numpy(), m, 1024)]


def test_batched_searches():
    points, queries = cloud(3, 60), cloud(3, 10, side=9)
    balls, rows, squares = filled(7, 3, 10, 5), filled(7, 3, 10, 3), torch.empty(3, 10, 3)
    batch.ball_query_wrapper(3, 60, 10, 1.0, 5, queries, points, balls)
    batch.three_nn_wrapper(3, 10, 60, queries, points, squares, rows)
    asked = each_query(points.flatten(0, 1), queries.flatten(0, 1), [60] * 3, [10] * 3)
    hits = [rules.ball(own, query, 1.0) for _, own, query in asked]
    assert {0, 2, 6} <= set(map(len, hits))
    assert balls.flatten(0, 1).tolist() == [rules.padded(own, 5, [7] * 5) for own in hits]
    found = torch.stack([squares, rows.float()], -1).flatten(0, 1)
    assert_close(found, torch.tensor([rules.three_nearest(own, range(60), query) for _, own, query in asked]))


def test_three_nearest_of_two_points():
    rows, squares = filled(7, 2, 1, 3), torch.empty(2, 1, 3)
    points = torch.tensor([[2.0, 0, 0], [1, 0, 0]]).expand(2, 2, 3)
    batch.three_nn_wrapper(2, 1, 2, torch.zeros(2, 1, 3), points, squares, rows)
    assert (rows.tolist(), squares.tolist()) == ([[[1, 0, 0]]] * 2, [[[1, 4, math.inf]]] * 2)


def test_stacked_searches():
    points, queries = cloud(122), cloud(22, side=8)
    balls, rows, squares = filled(7, 22, 5), filled(7, 22, 3), torch.empty(22, 3)
    stack.ball_query_wrapper(4, 22, 1.0, 5, queries, ints(QUERY_COUNTS), points, ints(COUNTS), balls)
    stack.three_nn_wrapper(queries, ints(QUERY_COUNTS), points, ints(COUNTS), squares, rows)
    for i, (first, own, query) in enumerate(each_query(points, queries)):
        assert balls[i].tolist() == rules.padded(rules.ball(own, query, 1.0), 5, [-1, 7, 7, 7, 7])
        nearest = (rules.three_nearest(own, range(len(own)), query) + [(math.inf, 0)] * 3)[:3]
        assert list(zip(squares[i].tolist(), (rows[i] - first).tolist(), strict=True)) == nearest


def assert_like_autograd(expected, features, forward, backward):
    """The output may arrive uninitialised, and the gradient is added to what its buffer holds."""
    out = torch.full_like(expected, math.nan)
    grad = torch.randn(expected.shape)
    sums = torch.ones_like(features)
    forward(features, out)
    backward(grad, sums)
    assert_close((out, sums), (expected, 1 + torch.autograd.grad(expected, features, grad)[0]))


@pytest.mark.parametrize(("name", "shape"), [("gather_points", (6,)), ("group_points", (6, 4))])
def test_batched_grouping(name, shape):
    features = torch.randn(2, 5, 9, requires_grad=True)
    indices = torch.randint(9, (2, *shape)).int()
    assert_like_autograd(
        torch.stack([own[:, rows] for own, rows in zip(features, indices, strict=True)]),
        features,
        lambda x, out: getattr(batch, f"{name}_wrapper")(2, 5, 9, *shape, x, indices, out),
        lambda grad, out: getattr(batch, f"{name}_grad_wrapper")(2, 5, 9, *shape, grad, indices, out),
    )


def test_interpolation():
    features = torch.randn(2, 5, 9, requires_grad=True)
    indices, weights = torch.randint(9, (2, 6, 3)).int(), torch.rand(2, 6, 3)
    assert_like_autograd(
        torch.stack([(features[b][:, indices[b]] * weights[b]).sum(2) for b in range(2)]),
        features,
        lambda x, out: batch.three_interpolate_wrapper(2, 5, 9, 6, x, indices, weights, out),
        lambda grad, out: batch.three_interpolate_grad_wrapper(2, 5, 6, 9, grad, indices, weights, out),
    )
    features = torch.randn(9, 5, requires_grad=True)
    assert_like_autograd(
        (features[indices[0]] * weights[0, ..., None]).sum(1),
        features,
        lambda x, out: stack.three_interpolate_wrapper(x, indices[0], weights[0], out),
        lambda grad, out: stack.three_interpolate_grad_wrapper(grad, indices[0], weights[0], out),
    )


def test_stacked_grouping_with_an_empty_sample():
    features = torch.randn(7, 5, requires_grad=True)
    counts, index_counts, indices = ints([3, 0, 4]), ints([1, 1, 2]), ints([[2, 2], [0, 0], [0, 3], [3, 1]])
    assert_like_autograd(
        features[ints([[2, 2], [0, 0], [3, 6], [6, 4]])].mT * torch.tensor([1, 0, 1, 1])[:, None, None],
        features,
        lambda x, out: stack.group_points_wrapper(3, 4, 5, 2, x, counts, indices, index_counts, out),
        lambda grad, out: stack.group_points_grad_wrapper(3, 4, 5, 7, 2, grad, indices, index_counts, counts, out),
    )


def test_voxel_query(monkeypatch):
    monkeypatch.setattr(voxel_query, "_CELLS", 500)
    sites = (torch.rand(2, 4, 5, 6) < 0.4).nonzero()
    sites = sites[torch.randperm(len(sites))]
    grid = filled(-1, 2, 4, 5, 6).index_put(tuple(sites.T), torch.arange(len(sites)).int())
    cells = torch.cat([torch.randint(2, (60, 1)), torch.randint(-2, 7, (60, 3))], 1).int()
    points, queries = sites[:, 1:].flip(1).float(), cells[:, 1:].flip(1).float()
    out = filled(0, 60, 4)
    voxel_query.voxel_query_wrapper(60, 4, 5, 6, 4, 2.0, 1, 2, 3, queries, points, cells, grid, out)
    asked = zip(queries.numpy(), cells.numpy(), strict=True)
    hits = [rules.voxel_ball(points.numpy(), query, cell, grid.numpy(), (1, 2, 3), 2.0) for query, cell in asked]
    assert {0, 1, 5} <= set(map(len, hits))
    assert out.tolist() == [rules.padded(own, 4, [-1, 0, 0, 0]) for own in hits]


def listed(points, counts, queries, query_counts, mean_length, *settings):
    lists, extents, total = filled(0, len(queries) * mean_length), filled(0, len(queries), 2), filled(0, 1)
    vector_pool.query_stacked_local_neighbor_idxs_wrapper_stack(
        points, ints(counts), queries, ints(query_counts), lists, extents, total, mean_length, *settings
    )
    return lists, extents, total.item()


@pytest.mark.parametrize(
    ("reach", "k", "kind"), [(0.5, -1, 0), (1.0, -1, 1), (1.0, 70, 0), (2.5, -1, 0), (2.5, 2000, 1)]
)
def test_neighbour_lists_and_their_three_nearest(reach, k, kind, monkeypatch):
    monkeypatch.setattr(vector_pool, "_CANDIDATES", 300)
    counts = [50, 0, 2, 1500]
    points, queries = cloud(sum(counts)), cloud(22)
    most = min(k, 1000) if k > 0 else 1000
    asked = each_query(points, queries, counts)
    expected = [
        [first + row for row in rules.neighbours(own, query, reach, kind)[:most]] for first, own, query in asked
    ]
    lists, extents, total = listed(points, counts, queries, QUERY_COUNTS, 1000, reach, k, kind)
    assert [lists[start : start + length].tolist() for start, length in extents] == expected
    assert total == sum(map(len, expected)) == listed(points, counts, queries, QUERY_COUNTS, 1, reach, k, kind)[2]

    centres = cloud(22, 2)
    rows, squares = filled(7, 22, 2, 3), torch.empty(22, 2, 3)
    vector_pool.query_three_nn_by_stacked_local_idxs_wrapper_stack(
        points, queries, centres, rows, squares, lists[:total], extents, 22, 2
    )
    for i, j in itertools.product(range(22), range(2)):
        nearest = rules.three_nearest(points.numpy(), expected[i], centres[i, j].numpy())
        found = list(zip(squares[i, j].tolist(), rows[i, j].tolist(), strict=True))
        assert found == rules.padded(nearest, 3, [(math.inf, -1)] * 3)


def vector_pooled(points, features, queries, room, use_xyz, *settings, counts=COUNTS):
    out, offsets, sizes, triples = torch.zeros(22, 24), torch.zeros(22, 36), filled(0, 22, 12), filled(0, room, 3)
    clouds = points, ints(counts), features, queries, ints(QUERY_COUNTS)
    total = vector_pool.vector_pool_wrapper(
        *clouds, out, offsets, sizes, triples, 2, 3, 2, 1.5, use_xyz, room, *settings
    )
    return out, offsets, sizes, triples[:total], total


@pytest.mark.parametrize(("k", "kind", "mode"), [(-1, 0, 0), (5, 1, 0), (-1, 0, 1), (5, 0, 1), (32, 1, 1)])
def test_vector_pool(k, kind, mode):
    counts = [50, 0, 2, 200]
    points, queries, features = cloud(252), cloud(22), torch.randn(252, 4, requires_grad=True)
    out, offsets, sizes, triples, total = vector_pooled(
        points, features, queries, 3000, 1, k, kind, mode, counts=counts
    )
    used = [
        [first + row, i, cell]
        for i, (first, own, query) in enumerate(each_query(points, queries, counts))
        for row, cell in rules.vector_pool(own, query, (2, 3, 2), 1.5, k, kind, mode)
    ]
    assert sorted(triples.tolist()) == sorted(used)
    rows, owners, cells = torch.tensor(used).T

    def summed(values):
        return torch.zeros(22, 12, values.shape[1]).index_put((owners, cells), values, accumulate=True)

    folded = summed(features[rows, :2] + features[rows, 2:])
    assert_close(out, (summed(features[rows, 2:]) if mode else folded).flatten(1))
    assert_close(offsets, summed(points[rows] - queries[owners]).flatten(1))
    assert_close(sizes.float(), summed(torch.ones(len(rows), 1))[..., 0])

    grad, sums = torch.randn(22, 12, 2), torch.zeros(252, 4)
    vector_pool.vector_pool_grad_wrapper(grad.flatten(1), sizes, triples, sums)
    assert_close(sums, torch.autograd.grad(folded / sizes.clamp(min=1)[..., None], features, grad)[0])

    _, offsets, _, _, needed = vector_pooled(points, features, queries, 3, 0, k, kind, mode, counts=counts)
    assert (needed, offsets.any()) == (total, False)


def boxes(*shape):
    """The first has points on its top and its sides, the second few, and the last none."""
    found = torch.rand(*shape, 7) * torch.tensor([2, 2, 2, 2, 2, 2, 6]) + torch.tensor([0, 0, 0, 0.5, 0.5, 0.5, -3])
    found[..., 0, :] = torch.tensor([1, 1, 1, 2, 1, 2, 0])
    found[..., 1, 3:6] = 0.7
    found[..., -1, 0] = 99
    return found


def test_pooling_points(monkeypatch):
    monkeypatch.setattr(box_pooling, "_FLAGS", 200)
    points, rois, features = cloud(2, 150), boxes(2, 7), torch.randn(2, 150, 2)
    out, empty = torch.zeros(2, 7, 8, 5), filled(0, 2, 7)
    roi_points.forward(points, rois, features, out, empty)
    for b, i in itertools.product(range(2), range(7)):
        rows = [row for row, _ in rules.in_box(points[b].numpy(), rois[b, i].numpy(), 1e-5)]
        assert empty[b, i] == (not rows)
        assert_close(out[b, i], torch.cat([points, features], 2)[b, (rows * 8)[:8]] if rows else torch.zeros(8, 5))


@pytest.mark.parametrize("method", [0, 1])
def test_pooling_into_cells(method, monkeypatch):
    monkeypatch.setattr(box_pooling, "_FLAGS", 600)
    points, rois = cloud(400), boxes(6)
    features = torch.randint(-3, 2, (400, 3)).float().requires_grad_()
    out, argmax, lists = torch.zeros(6, 2, 3, 4, 3), filled(0, 6, 2, 3, 4, 3), filled(0, 6, 2, 3, 4, 5)
    expected, expected_argmax, expected_lists = out.clone(), argmax - 1 + method, lists.clone()
    for i, box in enumerate(rois.numpy()):
        for cell, rows in rules.box_cells(points.numpy(), box, (2, 3, 4), 4, 1e-5).items():
            expected_lists[i][cell][: len(rows) + 1] = ints([len(rows), *rows])
            if method == 0:
                expected_argmax[i][cell] = ints(rows)[features[rows].detach().numpy().argmax(0)]
            expected[(i, *cell)] = (
                features[rows].mean(0) if method else features[expected_argmax[i][cell].clone(), range(3)]
            )
    roi_cells.forward(rois, points, features, argmax, lists, out, method)
    assert_close((out, argmax, lists), (expected, expected_argmax, expected_lists))
    grad, sums = torch.randn(out.shape), torch.zeros(400, 3)
    roi_cells.backward(lists, argmax, grad, sums, method)
    assert_close(sums, torch.autograd.grad(expected, features, grad)[0])


def test_nan_and_minus_infinity_are_never_a_cells_maximum():
    features = torch.tensor([[math.nan, math.nan], [-5, -math.inf]])
    out, argmax, lists = torch.zeros(1, 1, 1, 1, 2), filled(0, 1, 1, 1, 1, 2), filled(0, 1, 1, 1, 1, 9)
    roi_cells.forward(torch.ones(1, 7), torch.ones(2, 3), features, argmax, lists, out, 0)
    assert (out.flatten().tolist(), argmax.flatten().tolist()) == ([-5, 0], [1, -1])


def test_ranks_in_groups():
    members = torch.randint(9, (200,)) * 1000
    out = torch.full_like(members, -1)
    groups.forward(members, out)
    assert out.tolist() == [members[:i].eq(group).sum() for i, group in enumerate(members)]


def test_bev_pool():
    cells = (torch.rand(90, 4) * torch.tensor([4, 5, 3, 2])).int()
    distinct, lengths = cells.unique(dim=0, return_counts=True)
    cells = distinct.repeat_interleave(lengths, 0)
    runs = cells, lengths.int(), (lengths.cumsum(0) - lengths).int(), 2, *torch.tensor([3, 4, 5])
    features, grad = torch.randn(90, 6, requires_grad=True), torch.randn(2, 3, 4, 5, 6)
    h, w, d, b = cells.T
    expected = torch.zeros(2, 3, 4, 5, 6).index_put((b, d, h, w), features, accumulate=True)
    assert_close(bev_pool.bev_pool_forward(features, *runs), expected)
    assert_close(bev_pool.bev_pool_backward(grad, *runs), torch.autograd.grad(expected, features, grad)[0])


def test_no_points_and_no_queries():
    none, some = torch.zeros(0, 3), torch.ones(2, 3)
    balls, empty = filled(0, 2, 4), filled(0, 1, 3)
    stack.ball_query_wrapper(1, 2, 1.0, 4, some, ints([2]), none, ints([0]), balls)
    stack.ball_query_wrapper(1, 0, 1.0, 4, none, ints([0]), some, ints([2]), balls[:0])
    roi_points.forward(none[None], boxes(1, 3), none[None], torch.zeros(1, 3, 2, 6), empty)
    out, argmax = torch.zeros(3, 1, 1, 1, 3), filled(0, 3, 1, 1, 1, 3)
    roi_cells.forward(boxes(3), none, none, argmax, filled(0, 3, 1, 1, 1, 4), out, 0)
    assert (balls[:, 0].tolist(), empty.tolist(), argmax.unique().tolist()) == ([-1, -1], [[1, 1, 1]], [-1])
    assert listed(none, [0], some, [2], 5, 1.0, -1, 0)[2] == listed(some, [2], none, [0], 5, 1.0, -1, 0)[2] == 0


ONES = torch.ones(4, 3)
CELLS = filled(0, 1, 1, 1, 1, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch.farthest_point_sampling_wrapper(1, 5, 2, ONES[None], ONES, filled(0, 1, 2)), "sizes that were"),
        (lambda: pointnet2.sample_batch(filled(0, 1, 2), ONES[None, :0]), "has none"),
        (lambda: pointnet2.sample_stack(ONES, [1, 2], [1, 1], 1024), "add up to the 4"),
        (lambda: pointnet2.sample_stack(ONES, [4], [1, 1], 1024), "each of 1 samples"),
        (lambda: pointnet2.group_batch(torch.ones(2, 2, 1), ONES.view(2, 2, 3), ints([[3], [0]])), "3 points, got 3"),
        (lambda: pointnet2.group_batch(torch.ones(2, 2, 1), ONES.view(2, 2, 3), ints([[0], [-1]])), "got -1"),
        (
            lambda: pointnet2.group_stack(ONES[:1, :, None], ONES, ints([2, 2]), ints([[2]]), ints([1, 0])),
            "count, got 2",
        ),
        (
            lambda: pointnet2.group_stack(ONES[:1, :, None], ONES, ints([2, 2]), ints([[0]]), ints([1, 1])),
            "index_counts",
        ),
        (lambda: pointnet2.ball_stack(filled(0, 4, 2), ONES, ints([3]), ONES, ints([4]), 1.0), "add up"),
        (lambda: pointnet2.interpolate_stack(ONES[:1], ONES, ints([[0, 1, 4]]), ONES[:1]), "4 rows"),
        (lambda: listed(ONES, [3], ONES, [4], 1, 1.0, -1, 0), "add up"),
        (lambda: listed(ONES, [4], ONES, [4], 1, -1.0, -1, 0), "positive"),
        (lambda: vector_pooled(cloud(122), torch.ones(122, 4), cloud(22), 9, 1, -1, 0, 2), "pooling_type"),
        (lambda: vector_pooled(cloud(122), torch.ones(122, 3), cloud(22), 9, 1, -1, 0, 0), "divides"),
        (lambda: roi_cells.forward(torch.ones(1, 7), ONES, ONES, CELLS, CELLS, CELLS.float(), 2), "pool_method"),
        (lambda: bev_pool.bev_pool_forward(ONES, filled(1, 4, 4), ints([4]), ints([0]), 1, 2, 2, 2), "in the grid"),
        (lambda: bev_pool.bev_pool_forward(ONES, filled(0, 4, 4), ints([5]), ints([0]), 1, 2, 2, 2), "within the 4"),
        (
            lambda: voxel_query.voxel_query_wrapper(
                4, 1, 1, 3, 3, 1.0, 1, 1, 1, ONES, ONES, filled(1, 4, 4), CELLS[0], ONES
            ),
            "sample",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
