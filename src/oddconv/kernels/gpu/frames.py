"""PyTorch's tensors as operands: their dtypes, their layouts, and the device that a GPU kernel runs on."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oddconv.dispatch.binding import Operands, Run, Unbound
from oddconv.dispatch.frame import Frame, Layout
from oddconv.kernels.gpu.device import Target, target_of

HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*HALVES, torch.float32, torch.float64)


def empty_image(shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    """An uninitialised [N, C, *size] tensor in either memory order."""
    order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)


class TensorFrame(Frame):
    address = staticmethod(Tensor.data_ptr)
    new_empty = staticmethod(Tensor.new_empty)  # type: ignore[assignment]

    def dtype(self, floats: Mapping[str, Tensor | None]) -> str:
        """The first operand's. The others share it, or are float32 beside a half type."""
        (first, x), *others = floats.items()
        if x is None or x.dtype not in _FLOATS:
            raise TypeError(f"{first} must be float16, bfloat16, float32 or float64, got {getattr(x, 'dtype', x)}")
        for name, other in others:
            if (
                other is not None
                and other.dtype != x.dtype
                and not (other.dtype == torch.float32 and x.dtype in HALVES)
            ):
                raise TypeError(f"{name} is {other.dtype} but {first} is {x.dtype}; use {name}.to({x.dtype})")
        return self.dtype_name(x)

    def dtype_name(self, x: Tensor) -> str:
        return str(x.dtype).removeprefix("torch.")

    def is_channels_last(self, x: Tensor) -> bool:
        """Whether channels are the innermost axis in memory. A tensor that is both counts as NCHW."""
        if x.dim() < 3 or x.is_contiguous() or x.shape[1] == 1:
            return False
        return all(0 < x.stride(1) < x.stride(axis) for axis in range(2, x.dim()) if x.shape[axis] > 1)

    def layout(self, x: Tensor) -> Layout:
        return Layout(tuple(x.shape), x.stride(), self.dtype_name(x))

    def dense(self, x: Tensor, dtype: str, channels_last: bool) -> Tensor:
        return empty_image(x.shape, getattr(torch, dtype), x.device, channels_last).copy_(x.detach())


class DeviceFrame(TensorFrame):
    device = "gpu"

    def __init__(self, place: torch.device) -> None:
        self.target: Target = target_of(place)

    def guarded(self, run: Run) -> Run:
        """With the device current, since Triton launches on the current one, and with no autograd or autocast."""
        place = self.target.device
        kind = place.type
        index = place.index
        # No bound kernel uses an op that autocast would lower.
        has_autocast = isinstance(run, Unbound) and torch.amp.is_autocast_available(kind)

        def guarded(operands: Operands) -> object:
            if kind == "cuda" and index != torch.cuda.current_device():
                with torch.cuda.device(place):
                    return guarded(operands)
            if has_autocast and torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):
                    return guarded(operands)
            if torch.is_grad_enabled():
                with torch.set_grad_enabled(False):
                    return run(operands)
            return run(operands)

        return guarded
