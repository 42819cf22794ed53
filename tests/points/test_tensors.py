"""The point operators in PyTorch: gradients against plain indexing, and one graph under `torch.compile`."""

import pytest
import torch

from oddconv.torch import points


def operands(count=200):
    torch.manual_seed(count)
    return torch.randn(count, 3), torch.randn(count, 5, requires_grad=True), torch.tensor([count - 60, 60])


def abstraction(cloud, features, counts):
    """PointNet++'s way down and up again."""
    centres = cloud[points.farthest(cloud, 16, counts=counts)]
    picked = torch.full_like(counts, 16)
    pooled = points.gather(features, points.within(cloud, centres, 0.9, 8, counts=counts, query_counts=picked)).sum(1)
    rows, distances = points.nearest(centres, cloud, 3, counts=picked, query_counts=counts)
    return points.gather(pooled, rows, (-distances).softmax(1))


@pytest.mark.parametrize("weighted", [False, True])
def test_gradients_match_indexing(weighted):
    _, features, _ = operands()
    rows = torch.randint(-1, 200, (300, 4))
    weights = torch.randn(300, 4, requires_grad=True)
    leaves = (features, weights) if weighted else (features,)
    expected = features[rows] * (rows >= 0)[..., None]
    expected = (expected * weights[..., None]).sum(1) if weighted else expected
    found = points.gather(features, rows, *leaves[1:])
    grad = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def test_nearest_matches_topk_and_has_no_gradient():
    cloud = operands()[0].requires_grad_()
    rows, distances = points.nearest(cloud, cloud[:50], 7, counts=[200], query_counts=[50])
    expected = (cloud[:50, None] - cloud).square().sum(2).topk(7, largest=False)
    assert torch.equal(rows, expected.indices) and not distances.requires_grad
    torch.testing.assert_close(distances, expected.values)


def test_picks_may_be_a_tensor():
    cloud, _, counts = operands()
    rows = points.farthest(cloud, torch.tensor([3, 2]), counts=counts)
    assert rows.tolist() == [
        *points.farthest(cloud[:140], 3).tolist(),
        *(140 + points.farthest(cloud[140:], 2)).tolist(),
    ]


def test_one_compiled_graph_serves_any_cloud():
    torch.compiler.reset()
    compiled = torch.compile(abstraction, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (200, 333):
        given = operands(count)
        found, expected = compiled(*given), abstraction(*given)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(out.square().sum(), given[1])[0] for out in (found, expected)))


def test_lists_of_counts_compile():
    torch.compiler.reset()
    cloud = operands()[0]

    def sample(cloud):
        return points.farthest(cloud, [4, 2], counts=[150, 50])

    assert torch.equal(torch.compile(sample, backend="eager", fullgraph=True)(cloud), sample(cloud))
