"""An operator's two GPU kernels, "triton" and "torch". Triton is imported only once it is known to start."""

import importlib
import importlib.util
from typing import Any

from oddconv.dispatch.binding import Bindable, Bound, Call, Operands, Run
from oddconv.dispatch.kernel import Builtin, Declined, Score, Withdrawn
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels.gpu import device, failures
from oddconv.kernels.gpu.frames import DeviceFrame
from oddconv.ops.indices import bare
from oddconv.ops.operator import Operator

_TRITON_DTYPES = ("float16", "bfloat16", "float32", "int32", "int64")


class _Fallback(Builtin):
    name = "torch"

    def __init__(self, operator: Operator, module: str) -> None:
        self._function = getattr(importlib.import_module(module), "backward" if operator.forward else "forward")

    def score_spec(self, spec: Any, target: device.Target | None) -> float:
        return Score.FALLBACK

    def run(self, problem: Any, state: None, /, **operands: Any) -> Any:
        return self._function(problem, **operands)


class _Triton(Bindable):
    def __init__(self, operator: Operator, module: str) -> None:
        def load() -> type[Bound]:
            kind: type[Bound] = getattr(importlib.import_module(module), "Backward" if operator.forward else "Forward")
            return kind

        def frame(operands: Operands) -> DeviceFrame:
            return DeviceFrame(bare(operands[operator.operands[0].name]).device)

        super().__init__(operator, "triton", load, frame)

    def score_spec(self, spec: Any, target: device.Target | None) -> float | Declined:
        target = target or device.target_of(device.current())
        reason = device.obstacle(target) or failures.reason(target.device, self.operator.name, spec)
        return super().score_spec(spec, target) if reason is None else Declined(reason)

    def reshape(self, call: Call) -> Run:
        run, place, spec = super().reshape(call), call.frame.target.device, call.problem.spec

        def run_or_withdraw(operands: Operands) -> Any:
            if device.triton_is_off():
                raise Withdrawn(device.SWITCHED_OFF)
            try:
                return run(operands)
            except failures.KernelFailure as failure:
                failures.record(place, self.operator.name, spec, failure)
                raise

        return run_or_withdraw


def register(operator: Operator) -> None:
    """Whichever of the two the operator's folder has."""
    folder, name, layout = f"{__package__}.{operator.kernels}", operator.name, operator.layout
    if importlib.util.find_spec(f"{folder}.fallback"):
        register_kernel(name, _Fallback(operator, f"{folder}.fallback"), device="gpu", layout=layout)
    if importlib.util.find_spec(f"{folder}.kernels"):
        kernel = _Triton(operator, f"{folder}.kernels")
        register_kernel(name, kernel, device="gpu", layout=layout, dtypes=_TRITON_DTYPES)
