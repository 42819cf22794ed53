"""The point operators. Squared distances pass 65504."""

import torch

import oddconv.points
import oddconv.torch
from tests.dtypes.harness import FLOATS, INTEGERS, NUMPY_FLOATS, case


def _searches(module, n, own):
    cloud, queries = (own(n.uniform(0, 3000, rows, 3)) for rows in (300, 40))
    return [module.farthest(cloud, 20), module.nearest(cloud, queries, 5), module.within(cloud, queries, 600, 5)]


@case("oddconv.points", "farthest nearest within", NUMPY_FLOATS + INTEGERS)
def _(n):
    return _searches(oddconv.points, n, torch.Tensor.numpy)


@case("oddconv.torch.points", "farthest nearest within", FLOATS + INTEGERS)
def _(n):
    return _searches(oddconv.torch.points, n, lambda x: x)


@case("oddconv.points", "gather gather_grad", NUMPY_FLOATS)
def _(n):
    operands = n.uniform(0, 900, 50, 5).numpy(), n.integers(50, 90, 30).numpy(), n.uniform(0, 1, 90, 30).numpy()
    return [oddconv.points.gather(*operands), oddconv.points.gather_grad(n.uniform(0, 1, 90, 5).numpy(), *operands)]


@case("oddconv.torch.points", "gather")
def _(n):
    rows = n.integers(50, 90, 30)
    gather = oddconv.torch.points.gather
    return [gather(n.leaf(0, 900, 50, 5), rows), gather(n.leaf(0, 900, 50, 5), rows, n.leaf(0, 1, 90, 30))]
