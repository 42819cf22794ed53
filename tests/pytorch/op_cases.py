"""A small call of every op in `torch.ops.oddconv`, with the multiply-adds that it makes."""

from typing import NamedTuple

import torch

import oddconv.torch.minkowski  # noqa: F401 (with `oddconv.torch`, it registers every op)
from tests.pytorch.nets import GRID, cloud, repeated_cloud

# `torch.ops.oddconv` itself lists only the ops that have been looked up.
REGISTERED = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("oddconv::")}


class Call(NamedTuple):
    name: str
    arguments: tuple
    multiply_adds: int = 0

    @property
    def op(self):
        return getattr(torch.ops.oddconv, self.name).default

    def backward(self):
        """The call of the backward op for every gradient. Each of a product's two factors costs what it did."""
        arguments = [x.detach() if torch.is_tensor(x) else x for x in self.arguments]
        kinds = [str(argument.type) for argument in self.op._schema.arguments]
        tensors = [x for x, kind in zip(self.arguments, kinds, strict=True) if "Tensor" in kind]
        wanted = [x is not None and x.requires_grad for x in tensors]
        grad = torch.ones_like(self.op(*arguments))
        return Call(f"{self.name}_backward", (grad, wanted, *arguments), 2 * self.multiply_adds)


def leaf(*shape, order=torch.contiguous_format):
    return torch.randn(shape).contiguous(memory_format=order).requires_grad_()


def image_calls(order):
    """On two images of 4 channels and 5x6 pixels, with a window of 3x3."""
    x = leaf(2, 4, 5, 6, order=order)
    offset = leaf(2, 36, 5, 6)
    mask = leaf(2, 18, 5, 6)
    deform = x, offset, leaf(6, 2, 3, 3), leaf(6), mask, [1], [1], [1]
    aggregate = x, offset, mask, [3], [1], [1], [1], 1.0, False
    for border in ("", "_open"):
        yield Call(f"deform_conv{border}", deform, 2 * 5 * 6 * 6 * 2 * 9)
        yield Call(f"deform_aggregate2d{border}", aggregate, x.numel() * 9 * 4)  # a sample blends four corners
    yield Call("depthwise_conv_transpose2d", (x, leaf(4, 2, 3, 3), leaf(8), [2], [1], [0], [1]), x.numel() * 2 * 9)


def attention_calls():
    shapes = torch.tensor([[3, 4], [2, 1]])
    weights = leaf(2, 5, 2, 2, 3)
    locations = torch.rand(*weights.shape, 2, requires_grad=True)
    yield Call("deform_attention", (leaf(2, 14, 2, 4), shapes, locations, weights), weights.numel() * 4 * 4)
    yield Call("listed_levels", (shapes, [3, 4, 2, 1], 14))
    yield Call("moved_levels", (shapes, 14, torch.empty(0)))


def box_calls():
    boxes = torch.rand(6, 5) + 0.5
    yield Call("boxes_overlap", (boxes, boxes[:4].clone(), False))
    yield Call("boxes_nms", (boxes, 0.5))
    yield Call("boxes_contain", (torch.rand(3, 7) + 0.5, torch.rand(9, 3), 0.0))


def point_calls():
    points = torch.rand(9, 3)
    searched = points, points[:4].clone(), torch.tensor([5, 4]), torch.tensor([1, 3])
    rows = torch.randint(9, (4, 3))
    yield Call("points_farthest", (points, searched[2], [3]))
    yield Call("points_nearest", (*searched, 3))
    yield Call("points_within", (*searched, 0.5, 3, 0.0))
    yield Call("points_gather", (leaf(9, 5), rows, None))
    yield Call("points_gather", (leaf(9, 5), rows, leaf(4, 3)), 4 * 3 * 5)


def sparse_calls():
    features, indices = cloud()
    strided = indices, None, "strided", 2, GRID, [], [3] * 3, [2] * 3, [1] * 3, [1] * 3, [0] * 3
    _, table = torch.ops.oddconv.rulebook(*strided)
    weight = leaf(27, 4, 5)
    bias = leaf(5)
    norm = [torch.ones(5)] * 4
    products = int((table >= 0).sum()) * 4 * 5
    yield Call("rulebook", strided)
    yield Call("cells", (indices, [2] * 3, []))
    yield Call("neighbours", (indices, None, [0, 0, 0, 1, -1, 0]))
    yield Call("sparse_conv", (leaf(*features.shape), weight, table, bias), products)
    yield Call("sparse_conv_inference", (features, weight.detach(), table, None, True, *norm, 0.1), products)
    residual = torch.randn(table.shape[1], 5)
    yield Call("sparse_conv_fused", (features, weight.detach(), table, None, *norm, residual, True, 0.1), products)
    yield Call("sparse_pool", (leaf(*features.shape), table, "max"))

    features, indices = repeated_cloud()
    submanifold = indices, None, "submanifold", 2, GRID, [], [3] * 3, [1] * 3, [0] * 3, [1] * 3, [0] * 3
    _, table = torch.ops.oddconv.rulebook(*submanifold)
    products = int((table >= 0).sum()) * 4 * 5
    yield Call("sparse_conv_every_row", (leaf(*features.shape), weight, table.clone(), bias, indices, 13), products)
    yield Call("sparse_pool_every_row", (leaf(*features.shape), table, indices, "max", 13))


def calls_of(name):
    """At least one call of this op."""
    torch.manual_seed(0)
    calls = [*image_calls(torch.contiguous_format), *image_calls(torch.channels_last)]
    calls += [*attention_calls(), *box_calls(), *point_calls(), *sparse_calls()]
    found = [call for call in calls if call.name == name.removesuffix("_backward")]
    assert found, f"add a call of {name} to {__file__}"
    return [call.backward() for call in found] if name.endswith("_backward") else found
