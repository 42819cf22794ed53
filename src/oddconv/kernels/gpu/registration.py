"""Two kernels for every key, "triton" and "torch". Their modules, and so Triton, load on first use."""

import importlib
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

from oddconv.dispatch.kernel import Declined, Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.gpu import device, failures
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem
from oddconv.ops.transposed import TransposedProblem

# The folder of each operator, and the function that both its `kernels` and its `fallback` have.
_FUNCTIONS = {
    keys.DEFORM: ("deform", "forward"),
    keys.DEFORM_GRAD: ("deform", "backward"),
    keys.AGGREGATE: ("aggregate", "forward"),
    keys.AGGREGATE_GRAD: ("aggregate", "backward"),
    keys.TRANSPOSED: ("transposed", "forward"),
    keys.TRANSPOSED_GRAD: ("transposed", "backward"),
    keys.RULEBOOK: ("rulebook", "build"),
    keys.SPARSE_CONV: ("sparse_conv", "forward"),
    keys.SPARSE_CONV_GRAD: ("sparse_conv", "backward"),
    keys.SPARSE_POOL: ("sparse_pool", "forward"),
    keys.SPARSE_POOL_GRAD: ("sparse_pool", "backward"),
}
_LARGEST_IMAGE = 2**30


class _Lazy(Kernel):
    module: str

    def __init__(self, op: str, folder: str, function: str) -> None:
        self._op, self._module, self._name = op, f"{__package__}.{folder}.{self.module}", function

    @cached_property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(importlib.import_module(self._module), self._name)
        return function

    def run(self, problem: Any, state: None, /, **operands: Any) -> Any:
        return self._function(problem, **operands)


class _Fallback(_Lazy):
    name, module = "torch", "fallback"

    def score(self, problem: Any) -> float:
        return Score.FALLBACK


class _Triton(_Lazy):
    name, module = "triton", "kernels"

    def score(self, problem: Any) -> float | Declined:
        place = device.current()
        reason = device.obstacle(place) or failures.reason(place, self._op, problem)
        if reason is None and isinstance(problem, DeformProblem | AggregateProblem | TransposedProblem):
            reason = _image_obstacle(problem)
        return Score.TUNED if reason is None else Declined(reason)


def _image_obstacle(p: DeformProblem | AggregateProblem | TransposedProblem) -> str | None:
    if p.window.rank != 2:
        return f"needs 2 spatial axes, got {p.window.rank}"
    if isinstance(p, DeformProblem) and p.border != "zeros":
        return f"needs the border rule 'zeros', got {p.border!r}"
    # A batch is addressed in 64 bits, but the inside of one image in 32, which saves registers.
    reach = max(p.window.pad_begin) + max(p.window.span) + max(p.window.stride)
    largest = max(p.channels * math.prod(p.size), math.prod(p.out_shape[1:]), p.channels * p.window.taps, reach)
    return f"needs images of fewer than 2**30 elements, got {largest}" if largest >= _LARGEST_IMAGE else None


def register_all() -> None:
    for key, (folder, function) in _FUNCTIONS.items():
        dtypes = None if key == keys.RULEBOOK else ("float16", "bfloat16", "float32")
        register_kernel(key.op, _Fallback(key.op, folder, function), device="gpu", layout=key.layout)
        register_kernel(key.op, _Triton(key.op, folder, function), device="gpu", layout=key.layout, dtypes=dtypes)
