"""Initialising a convolution's `kernel`."""

import math

import torch
from torch import Tensor, nn


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Fill a convolution's `kernel` in place, by He's normal initialisation.

    The fans of [taps, in, out] count every tap. Those of [in, out] are swapped, as in the original.
    """
    if tensor.dim() < 2 or mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"the tensor needs two axes and a mode of fan_in or fan_out; got {tensor.shape} and {mode!r}")
    first, second, *rest = tensor.shape
    fan_in, fan_out = (first * second, first * rest[0]) if rest else (second, first)
    gain = nn.init.calculate_gain(nonlinearity, a)  # type: ignore[arg-type]
    with torch.no_grad():
        return tensor.normal_(0, gain / math.sqrt(fan_in if mode.lower() == "fan_in" else fan_out))
