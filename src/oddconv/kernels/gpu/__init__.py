"""Kernels on PyTorch tensors. `run` is the way in.

An operator's folder has its Triton `kernels`, and a `fallback` in plain PyTorch that never imports Triton. In
`kernels`, a `plan_...` function reads no size from its problem, so its result holds for every call of a layer.
A fallback takes any device, dtype and number of axes. It sums in at least float32, and works tap by tap, so that
memory stays a small multiple of the operands'.
"""

from typing import Any

from oddconv.dispatch import plan
from oddconv.dispatch.kernel import Problem
from oddconv.kernels.gpu import device, failures, registration
from oddconv.kernels.keys import Key

registration.register_all()


def run(key: Key, problem: Problem, /, *, kernel: str | None = None, **operands: Any) -> Any:
    """Run the operator of `key` on the device of its tensors, in that device's current stream."""
    key, place = Key(key.op, "gpu", key.layout), device.shared_by(operands)

    def choose_and_run() -> Any:
        return plan.run(key, problem, kernel=kernel, **operands)

    try:
        return device.run_on(place, choose_and_run)
    except failures.KernelFailure as failure:  # no kernel writes to an operand, so the call can start again
        failures.record(place, key.op, problem, failure)
    return device.run_on(place, choose_and_run)
