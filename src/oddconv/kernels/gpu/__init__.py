"""Kernels on PyTorch tensors: Triton's in `jit`, and plain PyTorch in `fallback`. `run` is the way in."""

from typing import Any

from oddconv.dispatch import plan
from oddconv.dispatch.kernel import Problem
from oddconv.kernels.gpu import device, registration
from oddconv.kernels.keys import Key

registration.register_all()


def run(key: Key, problem: Problem, /, *, kernel: str | None = None, **operands: Any) -> Any:
    """Run the operator of `key` on the device of its tensors, in that device's current stream."""
    key = Key(key.op, "gpu", key.layout)
    return device.run_on(device.shared_by(operands), lambda: plan.run(key, problem, kernel=kernel, **operands))
