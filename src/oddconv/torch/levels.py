"""The sizes of attention's levels: bringing them to the values' device, and checking them without waiting for it.

Sizes that come in a list or a CPU tensor are checked on the host. Those that are already on a GPU are read in the
first call with their pixel count, so that a mistake gets a plain error. After that, and while a CUDA graph is captured,
the device asserts that they fit. GPU kernels stay inside the values whatever the sizes are. CPU kernels check them.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from oddconv.dispatch import registry
from oddconv.kernels.gpu import assertions
from oddconv.kernels.gpu.device import is_capturing
from oddconv.ops.attention import level_table
from oddconv.torch.engine import bridge, private
from oddconv.torch.engine.library import register

_MISFIT = "oddconv: attention's shapes must be positive sizes (H, W) with as many pixels as value"
_checked = WeakTensorKeyDictionary()  # for a tensor of sizes: the pixels that they fit, and its count of writes then
_seen: registry.Cache[bool] = registry.cache()  # the counts of levels and pixels for which sizes have been read


def _passed(shapes: Tensor, pixels: int) -> Tensor:
    _checked[shapes] = pixels, private.version(shapes)
    return shapes


def check_on_device(shapes: Tensor, pixels: int) -> None:
    """Check a tensor [levels, 2] of sizes once, however many layers share it."""
    if _checked.get(shapes) == (pixels, private.version(shapes)):
        return
    if (len(shapes), pixels) in _seen or is_capturing(shapes.device):
        assertions.require((shapes.prod(1).sum() == pixels) & (shapes.min() > 0), _MISFIT)
    else:
        level_table(shapes.tolist(), pixels)
        registry.remember(_seen, (len(shapes), pixels), True)
    _passed(shapes, pixels)


def _filled(shapes: Any, device: torch.device) -> Tensor:
    """Written by the device itself: a tracer can follow that, and a CUDA graph can hold it."""
    sizes = [size for level in shapes for size in level]
    parts = [size.to(device) if isinstance(size, Tensor) else torch.full((), size, device=device) for size in sizes]
    return torch.stack(parts).view(len(shapes), -1)


@functools.lru_cache(256)
def _kept(shapes: tuple[tuple[int, int], ...], pixels: int, device: torch.device) -> Tensor:
    level_table(shapes, pixels)
    with torch.inference_mode(False):
        return _passed(torch.tensor(shapes, dtype=torch.int64, device=device), pixels)


def _from_host(shapes: Any, pixels: int, device: torch.device) -> Tensor:
    """A CUDA graph gets a tensor of its own, since it may outlive one that is kept."""
    try:
        sizes = tuple([(operator.index(height), operator.index(width)) for height, width in shapes])
    except TypeError:
        raise TypeError(
            f"shapes must be a tensor or a list of integers (H, W) for each level, got {shapes!r}"
        ) from None
    except ValueError:
        raise ValueError(f"shapes must have a row (H, W) for each level, got {shapes!r}") from None
    if not is_capturing(device):
        return _kept(sizes, pixels, device)
    level_table(sizes, pixels)
    return _passed(_filled(sizes, device), pixels)


def _check_listed(shapes: Tensor, sizes: Sequence[int], pixels: int) -> Tensor:
    level_table(list(zip(sizes[::2], sizes[1::2], strict=True)), pixels)
    return _passed(shapes.clone(), pixels)


def _move(shapes: Tensor, pixels: int, there: Tensor) -> Tensor:
    """`there` only names the device, which `torch.jit.trace` cannot pass."""
    return _passed(_from_host(shapes.tolist(), pixels, there.device).clone(), pixels)


# In a compiled graph the sizes may be symbols, so these ops check them when it runs. An op must return a new tensor.
_listed = register(
    "listed_levels",
    "Tensor shapes, SymInt[] sizes, SymInt pixels",
    results=1,
    kernel=_check_listed,
    fake=lambda shapes, sizes, pixels: torch.empty_like(shapes),
)
_moved = register(
    "moved_levels",
    "Tensor shapes, SymInt pixels, Tensor there",
    results=1,
    kernel=_move,
    fake=lambda shapes, pixels, there: there.new_empty(shapes.shape, dtype=torch.int64),
    needs_host=True,
)


def beside(value: Tensor, shapes: Any) -> Tensor:
    """`shapes` as a tensor on the device of `value` [N, pixels, heads, D]."""
    if value.dim() != 4:
        raise ValueError(f"value must have shape (N, pixels of all levels, heads, D), got {tuple(value.shape)}")
    pixels = value.shape[1]
    device = value.device
    if isinstance(shapes, Tensor):
        if bridge.on_host(value) or not bridge.on_host(shapes):
            return shapes
        if not (is_compiling() or private.watched()):
            return _from_host(shapes.tolist(), pixels, device)
        moved: Tensor = _moved(shapes, pixels, torch.empty(0, device=device))
        return moved
    if not (is_compiling() or private.watched()):
        return _from_host(shapes, pixels, device)
    made = _filled(shapes, device)
    sizes = [size for level in shapes for size in level]
    if bridge.on_host(value) or made.shape[1] != 2 or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return made  # for the op to check
    listed: Tensor = _listed(made, sizes, pixels)
    return listed
