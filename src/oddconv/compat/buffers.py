"""What stand-ins for compiled functions share: checking the caller's tensors, and writing into them."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import expect_shape
from oddconv.kernels.gpu import assertions


def require(holds: Tensor, message: str, values: Tensor) -> None:
    """Refuse `values` unless `holds`, of the same shape, is true throughout. On a GPU it does not wait to know."""
    if not holds.is_cpu or is_compiling():
        assertions.require(holds.all(), message)
    elif not holds.all():
        raise ValueError(f"{message}, got {values[~holds][0].item()}")


def check_integers(**operands: Tensor) -> None:
    for name, x in operands.items():
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")


def check_floats(**operands: Tensor) -> None:
    for name, x in operands.items():
        if not x.is_floating_point():
            raise TypeError(f"{name} must be floating-point, got {x.dtype}")


def check_axes(name: str, x: Tensor, axes: str) -> None:
    """Refuse a tensor whose shape is not like `axes`, such as "B, N, 3". A letter stands for any size."""
    sizes = axes.split(", ")
    if x.dim() != len(sizes) or any(size.isdigit() and int(size) != n for size, n in zip(sizes, x.shape, strict=True)):
        raise ValueError(f"{name} must have shape ({axes}), got {tuple(x.shape)}")


def check_sizes(**operands: tuple[Tensor, tuple[int, ...]]) -> None:
    """Refuse tensors whose shapes contradict the sizes that the caller passed beside them."""
    for name, (x, shape) in operands.items():
        expect_shape(name, x.shape, shape, "by the sizes that were passed")


def _check_fit(out: Tensor, values: Tensor) -> None:
    expect_shape("the output", out.shape, values.shape, "that of the result")
    if values.is_floating_point() and not out.is_floating_point():
        raise TypeError(f"the output is {out.dtype}, which cannot hold fractions")


def store(out: Tensor, values: Tensor) -> None:
    """Copy `values` into the caller's tensor of the same shape."""
    _check_fit(out, values)
    out.copy_(values)


def add(out: Tensor, values: Tensor) -> None:
    """Add `values` to the caller's tensor of the same shape."""
    _check_fit(out, values)
    out.add_(values)


def starts_of(counts: Tensor) -> Tensor:
    """Where runs of these lengths begin, if they lie one after another: int64."""
    return counts.cumsum(0) - counts


def places_in_runs(counts: Tensor, total: int) -> Tensor:
    """0, 1, 2, ... within each of the runs of these lengths, which add up to `total`: int64 [total]."""
    return torch.arange(total, device=counts.device) - starts_of(counts).repeat_interleave(counts, output_size=total)


def ranks_in_runs(keys: Tensor) -> Tensor:
    """0, 1, 2, ... within each run of equal `keys` [n]: int64 [n]."""
    return places_in_runs(keys.unique_consecutive(return_counts=True)[1], len(keys))
