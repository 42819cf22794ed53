"""Multi-scale deformable attention on tensors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from oddconv.models import nodes
from oddconv.ops.attention import ATTENTION
from oddconv.torch import export, private
from oddconv.torch.library import Op

attention_op = Op("deform_attention", ATTENTION)


@functools.lru_cache(256)
def _on_device(shapes: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Kept, so that a GPU gets them and has them checked only once."""
    with torch.inference_mode(False):
        return torch.tensor(shapes, dtype=torch.int64, device=device)


def _as_tensor(shapes: Any, device: torch.device) -> Tensor:
    if isinstance(shapes, Tensor):
        return shapes.to(device) if shapes.is_cpu else shapes
    if is_compiling() or private.watched():
        sizes = [size if isinstance(size, Tensor) else torch.full((), size) for level in shapes for size in level]
        return torch.stack([size.to(device) for size in sizes]).view(len(shapes), -1)
    try:
        return _on_device(tuple(tuple(map(operator.index, level)) for level in shapes), device)
    except (TypeError, ValueError):
        raise TypeError(
            f"shapes must be a tensor or a list of integers (H, W) for each level, got {shapes!r}"
        ) from None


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
        operands = {"value": value, "shapes": _as_tensor(shapes, value.device), "locations": locations}
        out: Tensor = attention_op({**operands, "weights": weights}, {})
        return out
    sizes = shapes.tolist() if isinstance(shapes, Tensor) else shapes
    for level in sizes:
        for size in level:
            private.expect(size > 0)
    return _with_grid_sample(value, sizes, locations, weights)
