"""An operator's two GPU kernels, "triton" and "torch". Triton is imported only once it is known to start."""

import importlib
import importlib.util
from collections.abc import Hashable

from oddconv.dispatch.binding import Bindable, Bound, Call, Operands, Run
from oddconv.dispatch.kernel import Builtin, Declined, Score, Withdrawn
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels.gpu import device, failures
from oddconv.kernels.gpu.checking import check, variants
from oddconv.kernels.gpu.frames import DeviceFrame
from oddconv.ops.indices import bare
from oddconv.ops.operator import Operator, Problem

_TRITON_DTYPES = ("float16", "bfloat16", "float32", "int32", "int64")


class _Fallback(Builtin):
    name = "torch"

    def __init__(self, operator: Operator, module: str) -> None:
        self._function = getattr(importlib.import_module(module), "backward" if operator.forward else "forward")

    def score_spec(self, spec: Hashable, target: device.Target | None) -> float:
        return Score.FALLBACK

    def run(self, problem: Problem, state: None, /, **operands: object) -> object:
        return self._function(problem, **operands)


class _Triton(Bindable):
    def __init__(self, operator: Operator, module: str, fallback: _Fallback) -> None:
        def load() -> type[Bound]:
            kind: type[Bound] = getattr(importlib.import_module(module), "Backward" if operator.forward else "Forward")
            return kind

        def frame(operands: Operands) -> DeviceFrame:
            return DeviceFrame(bare(operands[operator.operands[0].name]).device)

        super().__init__(operator, "triton", load, frame)
        self._fallback = fallback

    def score_spec(self, spec: Hashable, target: device.Target | None) -> float | Declined:
        target = target or device.target_of(device.current())
        verdict = failures.verdict(target.device, self.operator.name, spec)
        reason = device.obstacle(target) or (verdict and verdict.reason)
        return super().score_spec(spec, target) if reason is None else Declined(reason)

    def reshape(self, call: Call) -> Run:
        reshape = super().reshape
        run = reshape(call)
        this_thread = variants.this_thread

        def run_or_withdraw(operands: Operands) -> object:
            if device.triton_is_off():
                raise Withdrawn(device.SWITCHED_OFF)
            try:
                result = run(operands)
                if this_thread.unchecked:
                    return check.checked(result, call, operands, reshape, self._fallback)
                return result
            except BaseException as error:
                if variants.take_unchecked():
                    check.forget_derived(operands)
                if isinstance(error, failures.KernelFailure):
                    failures.record(call.frame.target.device, self.operator.name, call.problem.spec, error)
                raise

        return run_or_withdraw


def register(operator: Operator) -> None:
    """The fallback, and the Triton kernels if the operator's folder has any."""
    folder = f"{__package__}.{operator.kernels}"
    fallback = _Fallback(operator, f"{folder}.fallback")
    register_kernel(operator.name, fallback, device="gpu", layout=operator.layout)
    if importlib.util.find_spec(f"{folder}.kernels"):
        kernel = _Triton(operator, f"{folder}.kernels", fallback)
        register_kernel(operator.name, kernel, device="gpu", layout=operator.layout, dtypes=_TRITON_DTYPES)
