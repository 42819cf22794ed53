"""Pointcept's `pointops` and `pointgroup_ops`, against SciPy, plain loops, and autograd on plain indexing."""

import collections
import importlib
import itertools

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.spatial import KDTree

from oddconv.compat.libraries.pointcept import clusters
from oddconv.torch import points

# The second sample is smaller than most searches ask for, and the third is empty.
OFFSET = torch.tensor([70, 72, 72, 120], dtype=torch.int32)
NEW_OFFSET = torch.tensor([9, 12, 14, 30], dtype=torch.int32)


@pytest.fixture
def pointops(installed):
    torch.manual_seed(0)
    return importlib.import_module("pointops")


@pytest.fixture
def pointgroup_ops(installed):
    torch.manual_seed(0)
    return importlib.import_module("pointgroup_ops")


def spans(offset):
    return list(itertools.pairwise([0, *offset.tolist()]))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same_with_gradients(found, expected, *leaves):
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def scipy_nearest(k, xyz, offset, new_xyz, new_offset):
    rows = []
    distances = []
    for (start, end), (first, stop) in zip(spans(offset), spans(new_offset), strict=True):
        far, own = KDTree(xyz[start:end].detach()).query(new_xyz[first:stop].detach(), range(1, k + 1))
        rows.append(np.where(np.isinf(far), -1, own + start))
        distances.append(far.clip(max=1e5))
    return torch.tensor(np.concatenate(rows)).int(), torch.tensor(np.concatenate(distances)).float()


def padded(x):
    """So that the row -1 is zeros."""
    return torch.cat([x, torch.zeros_like(x[:1])])


@pytest.mark.parametrize("k", [1, 16])
def test_nearest_neighbours(pointops, k):
    own = torch.randn(120, 3), OFFSET
    queries = torch.randn(30, 3), NEW_OFFSET
    torch.testing.assert_close(pointops.knn_query(k, *own, *queries), scipy_nearest(k, *own, *queries))
    torch.testing.assert_close(pointops.knn_query(k, *own), scipy_nearest(k, *own, *own))


def test_equal_neighbours_come_by_row_and_none_is_beyond_the_padding(pointops):
    xyz = torch.tensor([[0.0, 0, 0], [2, 0, 0], [0, 2, 0], [2e5, 0, 0]])
    rows, distances = pointops.knn_query(4, xyz, torch.tensor([4]))
    assert (rows[0].tolist(), distances[0].tolist()) == ([0, 1, 2, -1], [0, 2, 2, 1e5])


def sampled_by_threads(xyz, picks, threads):
    """Each thread keeps its first farthest point, and then the upper half of them is folded onto the lower."""
    chosen = [0]
    gaps = np.full(len(xyz), 1e10)
    while len(chosen) < picks:
        gaps = np.minimum(gaps, ((xyz - xyz[chosen[-1]]) ** 2).sum(1))
        shares = [[(gaps[row], row) for row in range(thread, len(xyz), threads)] for thread in range(threads)]
        best = [max(share, key=lambda pair: pair[0], default=(-1, 0)) for share in shares]
        while half := len(best) // 2:
            best = [high if high[0] > low[0] else low for low, high in zip(best[:half], best[half:], strict=True)]
        chosen.append(best[0][1])
    return chosen[:picks]


@pytest.mark.parametrize("columns", [3, 6])
def test_sampling_breaks_ties_by_the_threads_of_the_largest_sample(pointops, columns):
    xyz = torch.randint(4, (120, columns)).float()
    new_offset = torch.tensor([30, 35, 35, 80])
    expected = [
        start + row
        for (start, end), (first, stop) in zip(spans(OFFSET), spans(new_offset), strict=True)
        for row in sampled_by_threads(xyz[start:end, :3].numpy(), stop - first, 64)
    ]
    found = pointops.farthest_point_sampling(xyz, OFFSET, new_offset)
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.int32))


def test_grouping(pointops):
    feat, xyz, new_xyz = leaf(120, 5), leaf(120, 3), leaf(30, 3)
    found, idx = pointops.knn_query_and_group(feat, xyz, OFFSET, new_xyz, NEW_OFFSET, nsample=4, with_xyz=True)
    assert torch.equal(idx, scipy_nearest(4, xyz, OFFSET, new_xyz, NEW_OFFSET)[0])
    relative = (xyz[idx] - new_xyz[:, None]) * (idx >= 0)[..., None]
    assert_same_with_gradients(found, torch.cat([relative, padded(feat)[idx]], 2), feat, xyz, new_xyz)
    assert_same_with_gradients(pointops.knn_query_and_group(feat, xyz, idx=idx)[0], padded(feat)[idx], feat)
    assert_same_with_gradients(pointops.grouping2(feat, idx), padded(feat)[idx], feat)


def test_grouping_round_the_points_themselves(pointops):
    feat, xyz = leaf(120, 5), leaf(120, 3)
    idx = torch.randint(120, (120, 4))
    expected = torch.cat([xyz[idx] - xyz[:, None], feat[idx]], 2)
    assert_same_with_gradients(pointops.grouping(idx, feat, xyz, with_xyz=True), expected, feat, xyz)


def test_half_features_give_float32_under_autocast(pointops):
    feat = torch.randn(120, 5).bfloat16()
    xyz = torch.randn(120, 3)

    def run(feat):
        grouped, _ = pointops.knn_query_and_group(feat, xyz, OFFSET, nsample=4, with_xyz=True)
        return grouped, pointops.interpolation(xyz, xyz + 0.1, feat, OFFSET, OFFSET)

    with torch.autocast("cpu"):
        found = run(feat)
    torch.testing.assert_close(found, run(feat.float()), rtol=0, atol=0)


def test_a_dilation_shrinks_to_fit_a_small_sample(pointops):
    feat, xyz = leaf(25, 5), torch.randn(25, 3)
    offset = torch.tensor([20, 25])
    nearest, _ = scipy_nearest(7, xyz, offset, xyz, offset)
    expected = torch.cat([nearest[:20, [0, 3, 6]], nearest[20:, [0, 2, 4]]])
    arguments = 3, xyz, xyz, feat, None, offset, offset
    assert torch.equal(pointops.query_and_group(*arguments, dilation=2, with_feat=False), expected)
    found, _ = pointops.query_and_group(*arguments, dilation=2)
    assert_same_with_gradients(found, torch.cat([xyz[expected] - xyz[:, None], feat[expected]], 2), feat)


@pytest.mark.parametrize("k", [1, 3])
def test_interpolation(pointops, k):
    feat, xyz = leaf(120, 5), torch.randn(120, 3)
    new_xyz = torch.cat([xyz[:2], torch.randn(28, 3)])
    idx, distances = scipy_nearest(k, xyz, OFFSET, new_xyz, NEW_OFFSET)
    weights = torch.nn.functional.normalize(1 / (distances + 1e-8), p=1)
    expected = (padded(feat)[idx] * weights[..., None]).sum(1)
    assert_same_with_gradients(pointops.interpolation(xyz, new_xyz, feat, OFFSET, NEW_OFFSET, k), expected, feat)


def test_vector_attention(pointops):
    a, b, position, weight = leaf(9, 6), leaf(9, 6), leaf(9, 4, 6), leaf(9, 4, 3)
    idx = torch.randint(9, (9, 4), dtype=torch.int32)
    assert_same_with_gradients(pointops.subtraction(a, b, idx), a[:, None] - b[idx], a, b)
    expected = torch.einsum("nksw,nkw->nsw", (a[idx] + position).view(9, 4, 2, 3), weight).flatten(1)
    assert_same_with_gradients(pointops.aggregation(a, position, weight, idx), expected, a, position, weight)


def test_attention_over_pairs(pointops):
    query, key, scale, weight = leaf(9, 2, 5), leaf(9, 2, 5), leaf(5), leaf(30, 2)
    target, refer = torch.randint(9, (2, 30), dtype=torch.int32)
    expected = torch.einsum("agc,bgc,c->abg", query, key, scale)[target, refer]
    assert_same_with_gradients(pointops.attention_relation_step(query, key, scale, target, refer), expected, query, key)
    assert not pointops.attention_relation_step(query.detach(), key.detach(), scale, target, refer).requires_grad
    expected = torch.einsum("mn,mg,mgc->ngc", torch.eye(9)[target], weight, key[refer])
    assert_same_with_gradients(pointops.attention_fusion_step(weight, key, target, refer), expected, weight, key)


def test_offsets(pointops):
    batch = torch.tensor([0] * 70 + [1] * 2 + [3] * 48)
    torch.testing.assert_close(pointops.offset2batch(OFFSET), batch)
    torch.testing.assert_close(pointops.batch2offset(batch), OFFSET)


def test_the_rest_imports_and_fails_by_name(installed):
    from pointgroup_ops import Clustering
    from pointops import ball_query

    for name, function in {"ball_query of pointops": ball_query, "Clustering of pointgroup_ops": Clustering}.items():
        with pytest.raises(NotImplementedError, match=name):
            function()


def test_pointops_refuses_bad_input(pointops):
    xyz = torch.randn(120, 3)
    rows = torch.zeros(120, 2, dtype=torch.int32)
    for message, call in {
        "offset must end at the 120 rows": lambda: pointops.knn_query(3, xyz, NEW_OFFSET),
        "offset must not be negative or fall": lambda: pointops.knn_query(3, xyz, torch.tensor([130, 120])),
        "offset must be int32 or int64": lambda: pointops.knn_query(3, xyz, OFFSET.float()),
        "must both be given": lambda: pointops.knn_query(3, xyz, OFFSET, xyz + 1),
        "an end for each of the 4": lambda: pointops.farthest_point_sampling(xyz, OFFSET, NEW_OFFSET[:1]),
        "nsample and offset": lambda: pointops.knn_query_and_group(xyz, xyz, OFFSET),
        "rows must be -1, or": lambda: pointops.grouping(rows + 120, xyz, xyz),
        "new_xyz must have shape": lambda: pointops.grouping(rows, xyz, xyz, xyz[:1], True),
        "xyz must have shape": lambda: pointops.interpolation(xyz, xyz, xyz[:9], OFFSET, OFFSET),
        "input1 must have shape": lambda: pointops.subtraction(xyz[:1], xyz, rows),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def near_lists(pointgroup_ops, xyz, offset, radius):
    batch = torch.bucketize(torch.arange(len(xyz)), offset, right=True).int()
    return pointgroup_ops.ballquery_batch_p(xyz, batch, torch.cat([offset[:1] * 0, offset]), radius, 300)


def test_lists_are_cut_at_1000_and_found_in_blocks(pointgroup_ops, monkeypatch):
    xyz = torch.cat([torch.randint(9, (700, 3)), torch.randint(2, (1100, 3)), torch.randint(9, (200, 3))]).float()
    offset = torch.tensor([600, 600, 2000], dtype=torch.int32)
    tables = []
    within = points.within
    monkeypatch.setattr(clusters, "_PLACES", 15_000)
    monkeypatch.setattr(points, "within", lambda *args, **kwargs: tables.append(within(*args, **kwargs)) or tables[-1])
    idx, start_len = near_lists(pointgroup_ops, xyz, offset, 2.0)
    expected = [
        [start + row for row in near[:1000]]
        for start, end in spans(offset)
        for near in KDTree(xyz[start:end]).query_ball_point(xyz[start:end], 1.999, return_sorted=True)  # 2 is outside
    ]
    assert idx.dtype == start_len.dtype == torch.int32
    assert [idx[start : start + length].tolist() for start, length in start_len.tolist()] == expected
    assert start_len[:, 1].max() == 1000
    assert max(table.numel() for table in tables) <= 15_000


def test_clusters_are_scipys_components_in_its_order(pointgroup_ops):
    labels = torch.randint(2, (600,), dtype=torch.int32)
    idx, start_len = near_lists(pointgroup_ops, torch.rand(600, 3), torch.tensor([250, 600]), 0.15)
    sources = torch.repeat_interleave(start_len[:, 1])
    alike = labels[sources] == labels[idx]
    graph = csr_array((np.ones(int(alike.sum())), (sources[alike].numpy(), idx[alike].numpy())))
    seeds = np.sort(np.unique(connected_components(graph)[1], return_index=True)[1])
    walks = [breadth_first_order(graph, seed, return_predecessors=False).tolist() for seed in seeds]
    assert {4, 5} <= set(map(len, walks))
    kept = [walk for walk in walks if len(walk) >= 5]
    pairs, starts = pointgroup_ops.bfs_cluster(labels, idx, start_len, 5)
    assert pairs.dtype == starts.dtype == torch.int32
    assert pairs.tolist() == [[cluster, point] for cluster, walk in enumerate(kept) for point in walk]
    assert starts.tolist() == [0, *itertools.accumulate(map(len, kept))]


def test_clusters_of_lists_that_lead_one_way(pointgroup_ops):
    """A cut list does. These also overlap, repeat rows and lie in any order, and a dropped cluster keeps its points."""
    labels = torch.randint(2, (300,))
    idx = torch.randint(300, (500,))
    start_len = torch.stack([torch.randint(490, (300,)), torch.randint(7, (300,))], 1)
    unseen = set(range(300))
    expected = []
    while unseen:
        queue = collections.deque([min(unseen)])
        walk = []
        while queue:
            if (point := queue.popleft()) in unseen:
                unseen.remove(point)
                walk.append(point)
                start, length = start_len[point]
                queue.extend(row for row in idx[start : start + length].tolist() if labels[row] == labels[point])
        expected += [walk] * (len(walk) >= 3)
    pairs, starts = pointgroup_ops.bfs_cluster(labels, idx, start_len, 3)
    assert len(expected) > 3
    assert [part.tolist() for part in pairs[:, 1].split(starts.diff().tolist())] == expected


@pytest.mark.parametrize("count", [0, 3])
def test_no_clusters(pointgroup_ops, count):
    lists = near_lists(pointgroup_ops, torch.rand(count, 3), torch.tensor([count]), 1.0)
    pairs, starts = pointgroup_ops.bfs_cluster(torch.zeros(count, dtype=torch.int32), *lists, 50)
    assert (pairs.shape, starts.tolist()) == ((0, 2), [0])


def test_pointgroup_ops_refuses_bad_input(pointgroup_ops):
    zeros = torch.zeros(2, dtype=torch.int32)
    for starts, message in [([1, 2], "start with 0"), ([0, 3], "end at the 2 rows"), ([0, 1, 2], "batch_idxs must")]:
        with pytest.raises(ValueError, match=message):
            pointgroup_ops.ballquery_batch_p(torch.rand(2, 3), zeros, torch.tensor(starts), 1.0, 300)
    for idx, start_len, message in [
        ([0, 2], [[0, 1], [1, 1]], "rows of the 2 labels"),
        ([0, -1], [[0, 1], [1, 1]], "rows of the 2 labels"),
        ([0, 1], [[0, 1], [1, 2]], "must lie within"),
        ([0, 1], [[-1, 1], [1, 1]], "must lie within"),
        ([0, 1], [[0, 1], [2**62, 2**62]], "must lie within"),
        ([0, 1], [[0, 2]], "start_len must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            pointgroup_ops.bfs_cluster(zeros, torch.tensor(idx), torch.tensor(start_len), 1)
