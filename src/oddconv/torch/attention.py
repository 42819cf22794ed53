"""Multi-scale deformable attention on tensors."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oddconv.dispatch.binding import Operands
from oddconv.models import nodes
from oddconv.ops.attention import ATTENTION
from oddconv.torch import bridge, export, levels, private
from oddconv.torch.library import Op

_check_untraced = private.untraced(levels.check_on_device)


def _check_levels(operands: Operands) -> None:
    if not bridge.on_host(value := operands["value"]):
        check = _check_untraced if private.dynamo_may_watch() else levels.check_on_device
        check(operands["shapes"], value.shape[1])


class _Attention(Op):
    """GPU kernels leave the levels' sizes unchecked. That follows the call, which refuses malformed operands."""

    def run(self, operands: Operands, attributes: Mapping[str, Any], fingerprint: Hashable = None) -> Any:
        out = super().run(operands, attributes, fingerprint)
        _check_levels(operands)
        return out

    def gradients(self, grad: Tensor, operands: Operands, attributes: Mapping[str, Any]) -> dict[str, Tensor]:
        grads = super().gradients(grad, operands, attributes)
        _check_levels(operands)
        return grads


attention_op = _Attention("deform_attention", ATTENTION)


def _with_grid_sample(value: Tensor, shapes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor) -> Tensor:
    """In PyTorch's own operators, which export as standard ONNX that `oddconv.load` recognises."""
    value, locations, weights = (
        x.to(value.dtype).permute(order)
        for x, order in zip((value, locations, weights), nodes.ATTENTION_ORDERS, strict=True)
    )
    images, grids, scales = value.flatten(0, 1), (2 * locations - 1).flatten(1, 2), weights.flatten(1, 2)
    sizes, sums = [height * width for height, width in shapes], []
    for level, image in enumerate(images.split(sizes, 2)):
        samples = functional.grid_sample(image.unflatten(2, tuple(shapes[level])), grids[level], align_corners=False)
        sums.append((samples * scales[level][:, None]).sum(3))
    batch, heads, channels, _ = value.shape
    out = functools.reduce(torch.add, sums).reshape(batch, heads * channels, -1)
    return torch.onnx.ops.symbolic(
        "Transpose",
        [out],
        {"perm": [0, 2, 1]},
        dtype=out.dtype,
        shape=out.mT.shape,
        metadata_props={nodes.ATTENTION_MARK: str(len(sizes))},
    )


def deform_attention(
    value: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """For each query and head, the weighted sum of bilinear samples from every level: [N, Q, heads * D].

    `value` is [N, sum(H * W), heads, D], and `shapes` [levels, 2] as (H, W), in a tensor or a list. `locations` is
    [N, Q, heads, levels, points, 2], as (x, y) with 0 and 1 at a level's edges, and `weights` has one for each.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"value must be a tensor, got {type(value).__name__}")
    if not export.active():
        operands = {"value": value, "shapes": levels.beside(value, shapes), "locations": locations}
        out: Tensor = attention_op({**operands, "weights": weights}, {})
        return out
    sizes = shapes.tolist() if isinstance(shapes, Tensor) else shapes
    for level in sizes:
        for size in level:
            private.expect(size > 0)
    return _with_grid_sample(value, sizes, locations, weights)
