"""Pointcept's packages. Squared distances pass 65504."""

import torch

from oddconv.compat.libraries.pointcept import attention, clusters, groups, offsets, searches
from tests.dtypes.harness import FLOATS, INTEGERS, case, each

OFFSET = torch.tensor([25, 60])
NEW_OFFSET = torch.tensor([10, 20])


def cloud(n, rows):
    """On whole numbers, so that float32 and float64 agree on which distances are equal."""
    return n.of(1000 + n.integers(1000, rows, 3))


def features(n, *shape):
    return n.leaf(100, 1000, *shape)


@case("pointcept.offsets", "offset2batch batch2offset", INTEGERS)
def _(n):
    batch = offsets.offset2batch(OFFSET.to(n.dtype))
    return batch, offsets.batch2offset(batch.to(n.dtype))


@case("pointcept.searches", "knn_query farthest_point_sampling", FLOATS + INTEGERS)
def _(n):
    xyz = cloud(n, 60)
    return searches.knn_query(30, xyz, OFFSET), searches.farthest_point_sampling(xyz, OFFSET, NEW_OFFSET)


@case("pointcept.groups", "knn_query_and_group grouping grouping2")
def _(n):
    queries = cloud(n, 20), NEW_OFFSET
    return groups.knn_query_and_group(features(n, 60, 5), cloud(n, 60), OFFSET, *queries, nsample=30, with_xyz=True)


@case("pointcept.groups", "query_and_group")
def _(n):
    return groups.query_and_group(8, cloud(n, 60), cloud(n, 20), features(n, 60, 5), None, OFFSET, NEW_OFFSET, 3)


@each("pointcept.groups", "interpolation interpolation2")
def _(n, name):
    return getattr(groups, name)(cloud(n, 60), cloud(n, 20), features(n, 60, 5), OFFSET, NEW_OFFSET)


@case("pointcept.attention", "subtraction")
def _(n):
    return attention.subtraction(features(n, 20, 6), features(n, 20, 6), n.integers(20, 20, 8))


@case("pointcept.attention", "aggregation")
def _(n):
    weight = features(n, 20, 8, 3)
    return attention.aggregation(features(n, 20, 6), features(n, 20, 8, 6), weight, n.integers(20, 20, 8))


@case("pointcept.attention", "attention_relation_step")
def _(n):
    pairs = n.integers(20, 2, 90)
    return attention.attention_relation_step(features(n, 20, 2, 6), features(n, 20, 2, 6), n.uniform(1, 2, 6), *pairs)


@case("pointcept.attention", "attention_fusion_step")
def _(n):
    return attention.attention_fusion_step(features(n, 90, 2), features(n, 20, 2, 6), *n.integers(20, 2, 90))


@case("pointcept.clusters", "ballquery_batch_p bfs_cluster", FLOATS + INTEGERS)
def _(n):
    lists = clusters.ballquery_batch_p(cloud(n, 60), offsets.offset2batch(OFFSET), torch.tensor([0, 25, 60]), 400, 5)
    return lists, clusters.bfs_cluster(n.integers(2, 60), *lists, 3)
