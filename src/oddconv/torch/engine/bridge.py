"""From tensors to a kernel and back.

CPU kernels read the tensors' own memory, on PyTorch's own threads. All other tensors go to the GPU kernels.
"""

import sys
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor
from typing_extensions import TypeVar

import oddconv.kernels  # noqa: F401 (which lists the kernels)
from oddconv.base.checks import Array, AttributeValues
from oddconv.dispatch.binding import Call, Operands, Run, Unbound
from oddconv.dispatch.caller import Caller
from oddconv.dispatch.frame import Frame
from oddconv.kernels.gpu.frames import HALVES, DeviceFrame, TensorFrame
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import Operator
from oddconv.torch.engine import memory, private
from oddconv.torch.engine.fingerprints import Fingerprints

R = TypeVar("R", default=Tensor)  # a result: a tensor, a tuple if there are several outputs, or a dict of gradients
Tensors: TypeAlias = dict[str, Tensor | Indices | None]  # a call's operands by name; None is one that is left out


def on_host(tensor: Tensor) -> bool:
    """Whether the CPU kernels serve this tensor. Only then can its values be read without a synchronisation."""
    return tensor.is_cpu


class _HostFrame(TensorFrame):
    """The adapter from CPU tensors to the CPU kernels, which take NumPy arrays.

    NumPy has no bfloat16. So its problems and arrays are float32, and a kernel that writes it gives uint16.
    """

    direct_bytes = sys.maxsize
    new_empty = staticmethod(memory.new_empty)  # type: ignore[assignment]
    result_array = staticmethod(memory.result_array)

    def threads(self) -> int:
        return torch.get_num_threads()

    def dtype(self, floats: Mapping[str, Tensor | None]) -> str:
        name = super().dtype(floats)
        return "float32" if name == "bfloat16" else name

    def native(self, x: Tensor) -> Array:
        return memory.array_of(x.detach().float() if x.dtype == torch.bfloat16 else x)

    def own(self, x: Array | Tensor) -> Tensor:
        return x if isinstance(x, Tensor) else memory.tensor_of(x)


_HOST = _HostFrame()


class TensorCaller(Caller[R]):
    """Calls one operator on tensors, with no autograd. Float results have the first operand's dtype."""

    threads = staticmethod(torch.get_num_threads)

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator)
        self._fingerprints = Fingerprints(self._static)
        self.fingerprint = self._fingerprints.of  # type: ignore[method-assign]

    def bound(self, operands: Tensors, attributes: AttributeValues) -> tuple[Callable[..., bool], Run] | None:
        """The cached function for such a call, with a guard that tests whether other tensors may use it; or None."""
        run = self.remembered(operands, attributes)
        guard = run and self._fingerprints.guard(operands)
        return (guard, run) if run and guard else None

    def frame(self, operands: Tensors) -> Frame:
        (first, x), *others = ((name, bare(x)) for name, x in operands.items() if x is not None)
        for name, other in others:
            if other.device != x.device:
                raise ValueError(
                    f"{name} is on {other.device} but {first} is on {x.device}; move it with .to('{x.device}')"
                )
        return _HOST if on_host(x) else DeviceFrame(x.device)

    def adapted(self, run: Run, call: Call, operands: Operands) -> Run:
        frame = call.frame
        dtype = bare(operands[self.operator.operands[0].name]).dtype
        is_bound = not isinstance(run, Unbound)
        run = frame.guarded(run)

        def owned(result: Array | Tensor | Indices) -> Tensor | Indices:
            """Autograd forbids writing to an op's result that it knows to be a view."""
            if isinstance(result, Indices):
                return type(result)(frame.own(result.array), result.known)
            tensor: Tensor = frame.own(result)
            if tensor.dtype != dtype and tensor.is_floating_point():
                return tensor.to(dtype)
            return tensor.detach() if private.is_view(tensor) else tensor

        if call.wrt is not None:
            return lambda operands: {name: frame.own(grad) for name, grad in run(operands).items()}
        if is_bound and frame is not _HOST:
            return run
        if len(self.operator.outputs) > 1:
            return lambda operands: tuple(map(owned, run(operands)))
        if is_bound and dtype.is_floating_point and dtype not in HALVES:
            return lambda operands: out if type(out := run(operands)) is Tensor else memory.tensor_of(out)
        return lambda operands: owned(run(operands))
