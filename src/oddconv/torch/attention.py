"""Multi-scale deformable attention on tensors."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from oddconv.base.checks import AttributeValues
from oddconv.dispatch.binding import Operands
from oddconv.models import schema
from oddconv.ops.attention import ATTENTION
from oddconv.torch import export, levels
from oddconv.torch.engine import bridge, private
from oddconv.torch.engine.library import Op

_check_untraced = private.untraced(levels.check_on_device)


def _check_levels(operands: Operands) -> None:
    if not bridge.on_host(value := operands["value"]):
        check = _check_untraced if private.dynamo_may_watch() else levels.check_on_device
        check(operands["shapes"], value.shape[1])


class _Attention(Op):
    """The attention op, with a check of the levels' sizes, which the GPU kernels leave out.

    The check follows the call, since the call refuses malformed operands.
    """

    def run(self, operands: Operands, attributes: AttributeValues, fingerprint: Hashable = None) -> Tensor:
        out = super().run(operands, attributes, fingerprint)
        _check_levels(operands)
        return out

    def gradients(self, grad: Tensor, operands: Operands, attributes: AttributeValues) -> dict[str, Tensor]:
        grads = super().gradients(grad, operands, attributes)
        if not is_compiling():  # there the forward op has checked them
            _check_levels(operands)
        return grads


attention_op = _Attention("deform_attention", ATTENTION)


def is_exported() -> bool:
    """Whether either of the ONNX exporters is tracing the caller."""
    return export.by_old_exporter() or export.active()


def _with_grid_sample(value: Tensor, shapes: Sequence[Sequence[Any]], locations: Tensor, weights: Tensor) -> Tensor:
    """Attention in PyTorch's own operators, for export: [N, heads * D, Q].

    A 16-bit float could not hold a location, so the arithmetic is at least float32.
    """
    wide = torch.promote_types(value.dtype, torch.float32)
    value, locations, weights = (
        x.to(wide).permute(order) for x, order in zip((value, locations, weights), schema.ATTENTION_ORDERS, strict=True)
    )
    grids = 2 * locations - 1
    grids = torch.where(grids.abs() < schema.ATTENTION_OUTSIDE, grids, schema.ATTENTION_OUTSIDE)
    images = value.flatten(0, 1)
    grids = grids.flatten(1, 2)
    scales = weights.flatten(1, 2)
    sizes = [height * width for height, width in shapes]
    sums = []
    for level, pixels in enumerate(images.split(sizes, 2)):
        image = pixels.reshape(*images.shape[:2], *shapes[level])
        samples = functional.grid_sample(image, grids[level], align_corners=False)
        sums.append((samples * scales[level][:, None]).sum(3))
    batch, heads, channels, _ = value.shape
    return functools.reduce(torch.add, sums).reshape(batch, heads * channels, -1)


def _exported(value: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor) -> Tensor:
    """Standard ONNX, with the mark by which `oddconv.load` recognises it."""
    sizes = shapes.tolist() if isinstance(shapes, Tensor) else shapes
    for level in sizes:
        for size in level:
            private.expect(size > 0)
    out = _with_grid_sample(value, sizes, locations, weights)
    marked = torch.onnx.ops.symbolic(
        "Transpose",
        [out],
        {"perm": [0, 2, 1]},
        dtype=out.dtype,
        shape=out.mT.shape,
        metadata_props={schema.ATTENTION_MARK: str(len(sizes))},
    )
    return marked.to(value.dtype)


def _traced(value: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor) -> Tensor:
    """Attention for the TorchScript ONNX exporter, which cannot write the mark.

    The sizes stay tensors, or the example's would be fixed in the graph.
    """
    private.unrecorded(deform_attention, value, shapes, locations, weights)  # to refuse malformed operands
    sizes: Any = [level.unbind() for level in shapes.long().unbind()] if isinstance(shapes, Tensor) else shapes
    return _with_grid_sample(value, sizes, locations, weights).transpose(1, 2).to(value.dtype)


def deform_attention(
    value: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples.

    Args:
        value: The pixels of all levels end to end, [N, sum(H * W), heads, D].
        shapes: Each level's (H, W), [levels, 2].
        locations: Where to sample, [N, Q, heads, levels, points, 2], as (x, y) with 0 and 1 at a level's edges.
        weights: Each sample's weight, [N, Q, heads, levels, points].

    Returns:
        [N, Q, heads * D].

    `shapes` may be a tensor or a list.

    >>> import torch
    >>> import oddconv.torch
    >>> value = torch.arange(16.0).reshape(1, 4, 1, 4)  # one level of 2 x 2 pixels
    >>> centre = torch.full((1, 1, 1, 1, 1, 2), 0.5)
    >>> oddconv.torch.deform_attention(value, [[2, 2]], centre, torch.ones(1, 1, 1, 1, 1))
    tensor([[[6., 7., 8., 9.]]])
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"value must be a tensor, got {type(value).__name__}")
    if export.by_old_exporter():
        return _traced(value, shapes, locations, weights)
    if export.active():
        return _exported(value, shapes, locations, weights)
    operands = {"value": value, "shapes": levels.beside(value, shapes), "locations": locations}
    out: Tensor = attention_op({**operands, "weights": weights}, {})
    return out
