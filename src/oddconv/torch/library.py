"""Turns an operator's problem and kernel keys into `torch.library` custom ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oddconv.kernels.keys import Key
from oddconv.torch import bridge
from oddconv.torch.registration import CustomOp

FLOAT_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32", torch.float64: "float64"}
_HALVES = (torch.float16, torch.bfloat16)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("oddconv's operators have no second derivative; they cannot be differentiated twice")


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are the innermost axis in memory. A tensor that is both counts as NCHW."""
    if x.dim() < 3 or x.is_contiguous() or x.shape[1] == 1:
        return False
    return all(0 < x.stride(1) < x.stride(axis) for axis in range(2, x.dim()) if x.shape[axis] > 1)


def _empty(like: Tensor, shape: Sequence[int], problem: Any) -> Tensor:
    """An uninitialised tensor in the memory order of the problem's result."""
    axes = (0, *range(2, len(shape)), 1) if getattr(problem, "channels_last", False) else range(len(shape))
    return torch.empty_permuted(shape, tuple(axes), dtype=like.dtype, device=like.device)


def _owned(result: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel's result in `dtype`. Autograd forbids writing to an op's result that it knows to be a view."""
    if result.dtype != dtype:
        return result.to(dtype)
    return result.detach() if result._is_view() else result


class Operator:
    """A custom op and its `_backward`, with autograd, fake tensors and autocast.

    `operands` and `attributes` are the two halves of the schema; their names are those that `describe`, the
    problem's constructor, takes. The result has the dtype and memory order of the first operand. Autocast
    lowers that operand if `lowers` is set, and leaves float32 weights to be read as they are.
    """

    def __init__(
        self, name: str, operands: str, attributes: str, describe: Callable[..., Any], keys: Sequence[Key], lowers: bool
    ) -> None:
        self._operands, self._attributes = (
            [argument.split()[1] for argument in text.split(",") if argument] for text in (operands, attributes)
        )
        self._count, self._describe, self._lowers = len(self._operands), describe, lowers
        self._key, self._grad_key = keys
        self._remembered = functools.lru_cache(256)(self._problem_of)
        arguments = ", ".join(filter(None, (operands, attributes)))
        self._call = CustomOp(name, f"({arguments}) -> Tensor", self._forward, self._fake_forward)
        grads = ", ".join(["Tensor"] * self._count)
        signature = f"(Tensor grad, bool[] wanted, {arguments}) -> ({grads})"
        self._call_grad = CustomOp(f"{name}_backward", signature, self._gradients, self._fake_gradients)
        self._call.register_autograd(self._save, self._backward)
        self._call.register_autocast(self.autocast)
        self._call_grad.register_autograd(lambda ctx, inputs, output: None, _refuse_second_derivative)

    def __call__(self, *args: Any) -> Tensor:
        for name, operand in zip(self._operands, args, strict=False):
            if operand is not None and not isinstance(operand, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
        out: Tensor = self._call(*args)
        return out

    def problem(self, args: Sequence[Any], traced: bool = False) -> Any:
        """The validated problem of a call. The sizes of `traced` tensors may be symbols, which have no hash."""
        shapes = tuple([None if operand is None else tuple(operand.shape) for operand in args[: self._count]])
        attributes = tuple([tuple(value) if isinstance(value, list) else value for value in args[self._count :]])
        make = self._problem_of if traced else self._remembered
        return make(shapes, attributes, args[0].dtype, is_channels_last(args[0]))

    def _problem_of(self, shapes: Any, attributes: Any, dtype: torch.dtype, channels_last: bool) -> Any:
        if dtype not in FLOAT_NAMES:
            raise TypeError(f"{self._operands[0]} must be float16, bfloat16, float32 or float64, got {dtype}")
        named = dict(zip(self._operands + self._attributes, shapes + attributes, strict=True))
        return self._describe(**named, dtype=FLOAT_NAMES[dtype], **({"channels_last": True} if channels_last else {}))

    def operands(self, args: Sequence[Any]) -> dict[str, Tensor | None]:
        """A call's operands by name. They share the first one's dtype, or are float32 beside a half type."""
        named, dtype = dict(zip(self._operands, args, strict=False)), args[0].dtype
        for name, operand in named.items():
            if operand is None or operand.dtype == dtype or (operand.dtype == torch.float32 and dtype in _HALVES):
                continue
            expected = torch.int32 if name == "table" else dtype
            if operand.dtype != expected:
                raise TypeError(
                    f"{name} is {operand.dtype} but {self._operands[0]} is {dtype}; use {name}.to({expected})"
                )
        return named

    def _forward(self, *args: Any) -> Tensor:
        return _owned(bridge.run(self._key, self.problem(args), **self.operands(args)), args[0].dtype)

    def _fake_forward(self, *args: Any) -> Tensor:
        problem = self.problem(args, traced=True)
        self.operands(args)
        return _empty(args[0], problem.out_shape, problem)

    def _gradients(self, grad: Tensor, wanted: Sequence[bool], *args: Any) -> tuple[Tensor, ...]:
        """A gradient for each operand; an op cannot return None, so those not wanted are empty."""
        named = dict(zip(self._operands, args, strict=False))
        inputs = {name: operand for name, operand in named.items() if name != "bias"}
        wrt = frozenset(name for name, needed in zip(named, wanted, strict=True) if needed)
        grads = bridge.run(self._grad_key, self.problem(args), grad=grad, wrt=wrt, **inputs)
        for name in wrt:
            value = grads[name] if name == self._operands[0] else grads[name].contiguous()
            grads[name] = _owned(value, named[name].dtype)
        return tuple(grads[name] if name in wrt else grad.new_empty(0) for name in named)

    def _fake_gradients(self, grad: Tensor, wanted: Sequence[bool], *args: Any) -> tuple[Tensor, ...]:
        grads = [x.new_empty(x.shape) if needed else grad.new_empty(0) for x, needed in zip(args, wanted, strict=False)]
        if wanted[0]:
            grads[0] = _empty(args[0], args[0].shape, self.problem(args, traced=True))
        return tuple(grads)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[: self._count])
        ctx.attributes = inputs[self._count :]

    def _backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[: self._count])
        grads = self._call_grad(grad, wanted, *ctx.saved_tensors, *ctx.attributes)
        kept = [value if needed else None for value, needed in zip(grads, wanted, strict=True)]
        return (*kept, *[None] * len(ctx.attributes))

    def autocast(self, dtype: torch.dtype, first: Tensor, *rest: Any) -> tuple[Any, ...]:
        """A call's arguments where autocast asks for `dtype`."""
        if self._lowers and first.dtype in (torch.float32, *_HALVES):
            first = first.to(dtype)
        clashing = [half for half in _HALVES if half != first.dtype]
        return first, *(x.float() if isinstance(x, Tensor) and x.dtype in clashing else x for x in rest)
