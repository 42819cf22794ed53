"""Refusing values that only the device holds."""

import torch
from torch import Tensor

CAN_ASSERT = ("cuda", "cpu", "meta")


def require(condition: Tensor, message: str) -> None:
    """Fail unless the one value of `condition` is true. A device that can assert so itself is not waited for.

    Some builds of PyTorch leave out a device's assertions, so no access to memory may rely on this.
    """
    if (condition.device.type in CAN_ASSERT or torch.compiler.is_compiling()) and hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
