"""Kernels on PyTorch tensors: Triton's in `jit`, and plain PyTorch in `fallback`. `run` is the way in."""

from typing import Any

import torch

from oddconv.dispatch import plan
from oddconv.dispatch.kernel import Problem
from oddconv.kernels.gpu import device, registration
from oddconv.kernels.keys import Key

registration.register_all()


def run(key: Key, problem: Problem, /, *, kernel: str | None = None, **operands: Any) -> Any:
    """Run the operator of `key` on the device of its tensors, in that device's current stream."""
    with device.using(device.shared_by(operands)), torch.no_grad():
        return plan.run(Key(key.op, "gpu", key.layout), problem, kernel=kernel, **operands)
