"""An operator's definition as a `torch.library` custom op, with its gradient, fake tensors, autocast and ONNX export.

Unless a compiler, tracer, profiler, mode or tensor subclass needs to see the op, a call skips PyTorch's dispatcher: it
goes straight to the kernel, or to a plain autograd function around it.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import Attribute, AttributeValues
from oddconv.dispatch import scope
from oddconv.dispatch.binding import Operands
from oddconv.dispatch.scope import Scope
from oddconv.kernels.gpu.frames import HALVES, TensorFrame, empty_image
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import Operator, Problem, Role
from oddconv.torch import export
from oddconv.torch.engine import flops, holders, private
from oddconv.torch.engine.backward_scope import inheriting
from oddconv.torch.engine.bridge import R, TensorCaller, Tensors

_library = torch.library.Library("oddconv", "DEF")
_UNSAFE = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_TRACED = TensorFrame()
_current_scope = inheriting(scope.here)


def _schema(operator: Operator) -> str:
    operands = [f"Tensor{'?' * o.optional} {o.name}" for o in operator.operands if o.role is not Role.FUSED]
    return ", ".join([*operands, *(f"{kind} {name}" for name, kind in operator.attributes.items())])


def register(
    name: str,
    schema: str,
    results: int,
    kernel: Callable[..., object],
    fake: Callable[..., object],
    needs_host: bool = False,
) -> Any:
    """Define `torch.ops.oddconv.<name>`. If it `needs_host`, Inductor leaves it out of CUDA graphs."""
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    _library.define(
        f"{name}({schema}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag, *(_UNSAFE if needs_host else ()))
    )
    _library.impl(name, private.untraced(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"oddconv::{name}", fake, lib=_library)
    return getattr(torch.ops.oddconv, name).default


def _function(name: str, vmap: bool = False, **methods: Callable[..., object]) -> Any:
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": vmap})


def _result(parts: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _parts(result: object) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class Op(Generic[R]):
    """`torch.ops.oddconv.<name>`, and `<name>_backward` if the operator has a gradient. Call it with dicts by name.

    `R` is the type of its result: a tensor, or a tuple if there are several outputs.

    `fixed` holds attributes that the schema lacks. Autocast lowers the first operand if `lowers` is set, and leaves
    float32 weights to be read as they are. `exported(problem, **operands)` writes the ONNX node. A `schema` of one's
    own, with `renamed` from its names to the definition's, makes an op with no gradient if it has an epilogue.
    """

    def __init__(
        self,
        name: str,
        operator: Operator,
        *,
        fixed: AttributeValues | None = None,
        lowers: bool = False,
        exported: Callable[..., R] | None = None,
        schema: str | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        self.operator = operator
        self.fixed = dict(fixed or {})
        self._lowers = lowers
        self._exported = exported
        self.schema = schema or _schema(operator)
        arguments = [argument.split() for argument in self.schema.split(", ")]
        self._names = [(renamed or {}).get(name, name) for _, name in arguments]
        self._tensors = [name for name, (kind, _) in zip(self._names, arguments, strict=True) if "Tensor" in kind]
        self._holders = {operand.name: operand.holder for operand in operator.operands if operand.holder}
        self.caller = TensorCaller[R](operator)
        self._inheriting = inheriting(self.caller)
        self._untraced = private.untraced(self._inheriting)
        self._op = register(name, self.schema, len(operator.outputs), self._kernel, self._fake, operator.reads_device)
        for device, key in private.autocast_keys().items():
            _library.impl(self._op, functools.partial(self._under_autocast, device), key)
        has_epilogue = any(name in self._names for name in operator.named(Role.FUSED))
        self._gradient = _Gradient(name, self) if operator.gradients and not has_epilogue else None
        flops.register(name, self, backward=self._gradient is not None)

    def __call__(self, operands: Tensors, attributes: AttributeValues) -> R:
        """Run the op, with autograd and autocast. An integer result may come as `Indices`, with a kernel's cache."""
        if is_compiling() or private.watched() or not (fingerprint := self.caller.fingerprint(operands)):
            return self._dispatched(operands, attributes)
        if private.any_autocast() and (cast := self.as_autocast_asks(operands)) is not operands:
            operands = cast
            fingerprint = None
        if self._gradient is not None and torch.is_grad_enabled():
            for x in operands.values():
                if isinstance(x, Tensor) and x.requires_grad:
                    return self._gradient.record(operands, attributes)
        return self.run(operands, attributes, fingerprint)

    def as_autocast_asks(self, operands: Operands) -> Operands:
        """The operands as autocast would cast them now; the same dict if autocast is off."""
        if private.any_autocast() and torch.is_autocast_enabled(device := bare(operands[self._names[0]]).device.type):
            return self._cast(torch.get_autocast_dtype(device), operands)
        return operands

    def run(self, operands: Tensors, attributes: AttributeValues, fingerprint: Hashable = None) -> R:
        """The kernel alone, on plain tensors."""
        if private.dynamo_may_watch():
            caller = self._untraced
        else:
            caller = self._inheriting if private.has_backward_context() else self.caller
        return caller(operands, {**attributes, **self.fixed} if self.fixed else attributes, None, fingerprint)

    def differentiate(
        self,
        kernel: Callable[..., dict[str, Tensor]],
        operands: Tensors,
        attributes: AttributeValues,
        wrt: frozenset[str],
    ) -> dict[str, Tensor]:
        """The gradient's `kernel` alone, on plain tensors. A subclass that changes `run` changes this too."""
        return kernel(operands, {**attributes, **self.fixed}, wrt)

    def gradients(self, grad: Tensor, operands: Tensors, attributes: AttributeValues) -> dict[str, Tensor]:
        """The gradient of every operand that has one, for another library's autograd function to return."""
        assert self._gradient is not None
        differentiable = self._gradient._differentiable
        wanted = [name in differentiable and operands.get(name) is not None for name in self._tensors]
        if is_compiling() or private.watched():
            results = _parts(self._gradient._backward_op(grad, wanted, *self.flattened(operands, attributes)))
        else:
            results = self._gradient._run({"grad": grad}, wanted, operands, attributes)
        return {name: x for name, x, needed in zip(self._tensors, results, wanted, strict=True) if needed}

    def problem(self, operands: Tensors, attributes: AttributeValues) -> Problem:
        """Validate a call whose sizes may be symbolic, and return its problem."""
        return self.caller.problem(operands, {**attributes, **self.fixed}, _TRACED, traced=True)

    def flattened(self, operands: Tensors, attributes: AttributeValues) -> list[Any]:
        """A call's arguments in the schema's order."""
        args = []
        for name in self._names:  # PyTorch 2.4's compiler fails on a comprehension here
            x = operands.get(name) if name in self._tensors else attributes[name]
            args.append(holders.release(x) if isinstance(x, Indices) and not is_compiling() else bare(x))
        return args

    def named(self, args: Sequence[Any], held: bool = False) -> tuple[Operands, dict[str, Attribute]]:
        """Arguments in the schema's order as dicts of operands and attributes: the inverse of `flattened`."""
        operands = {}
        attributes = {}
        for name, value in zip(self._names, args, strict=True):
            if name not in self._tensors:
                attributes[name] = tuple(value) if isinstance(value, list) else value
            elif held and name in self._holders and value is not None:
                operands[name] = holders.hold(self._holders[name], value)
            else:
                operands[name] = value
        return operands, attributes

    def _dispatched(self, operands: Tensors, attributes: AttributeValues) -> R:
        for name, x in operands.items():
            if x is not None and not isinstance(x, (Tensor, Indices, torch.fx.Proxy)):
                raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if self._exported is not None and export.active():
            return self._exported(self.problem(operands, attributes), **operands)
        args = self.flattened(operands, attributes)
        # A bare op would refuse `torch.func`, and would drop a forward-mode tangent without a word.
        if self._gradient is not None and not is_compiling() and private.transformed():
            result: R = self._gradient.transformable.apply(*args)
        else:
            result = self._op(*args)
        return result

    def _kernel(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        parts = _parts(self.run(*self.named(args, held=True)))
        return _result([holders.release(x, by_kernel=True) if isinstance(x, Indices) else x for x in parts])

    def _fake(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        """The op's fake (meta) implementation: empty results of the right shapes.

        Sizes that depend on the data share one symbol. It is at least 2, since BatchNorm1d asks if it is 0 or 1.
        """
        export.check_version()
        problem = self.problem(*self.named(args))
        first = args[0]
        results = []
        found = functools.cache(lambda: torch.library.get_ctx().new_dynamic_size(min=2))
        for output in self.operator.outputs:
            shape: list[Any] = [found() if size is None else size for size in output.shape(problem)]
            dtype = first.dtype if output.dtype is None else getattr(torch, output.dtype)
            last = output.dtype is None and getattr(problem, "channels_last", False)
            results.append(empty_image(shape, dtype, first.device, last))
        return _result(results)

    def _cast(self, dtype: torch.dtype, operands: Operands) -> Operands:
        """A call's operands where autocast asks for `dtype`."""
        first = operands[self._names[0]]
        if self._lowers and first.dtype in (torch.float32, *HALVES):
            first = first.to(dtype)
        clashing = [half for half in HALVES if half != bare(first).dtype]
        others = {name: x for name, x in operands.items() if name != self._names[0]}
        widened = {name: x.float() for name, x in others.items() if isinstance(x, Tensor) and x.dtype in clashing}
        return {self._names[0]: first, **others, **widened}

    def _under_autocast(self, device: str, *args: object) -> object:
        operands, attributes = self.named(args)
        with torch.autocast(device, enabled=False):
            return self._op(*self.flattened(self._cast(torch.get_autocast_dtype(device), operands), attributes))


class _Context(Protocol):
    """Autograd's record of one call, with the three fields that we add to it."""

    attributes: AttributeValues
    holders: dict[str, Indices]
    scope: Scope | None
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def _save_nothing(ctx: _Context, inputs: Sequence[object], output: object) -> None:
    pass


def _refuse_second_derivative(ctx: _Context, *grads: Tensor) -> None:
    raise RuntimeError("oddconv's operators have no second derivative; they cannot be differentiated twice")


class _Gradient(Generic[R]):
    """An op's backward op, and the three ways in which autograd can come to call it."""

    def __init__(self, name: str, op: Op[R]) -> None:
        operator = op.operator.gradient
        self._op = op
        self._tensors = op._tensors
        self._grads = list(operator.output_grads)
        self._graded = [op.operator.outputs.index(output) for output in operator.output_grads.values()]
        self._differentiable = op.operator.named(Role.DIFFERENTIABLE, Role.ADDEND)
        self._caller = inheriting(TensorCaller[dict[str, Tensor]](operator))
        self._untraced = private.untraced(self._caller)
        schema = ", ".join([*(f"Tensor {grad}" for grad in self._grads), "bool[] wanted", op.schema])
        self._backward_op = register(
            f"{name}_backward", schema, len(self._tensors), self._kernel, self._fake, operator.reads_device
        )
        differentiate = functools.partial(torch.library.register_autograd, lib=_library)
        differentiate(op._op, self._backward, setup_context=self._save)
        differentiate(self._backward_op, _refuse_second_derivative, setup_context=_save_nothing)
        self._transformable_backward = _function(
            f"{name}_backward",
            vmap=True,
            forward=lambda *args: self._backward_op(*args),
            setup_context=_save_nothing,
            backward=_refuse_second_derivative,
        )
        self.transformable = _function(
            name, vmap=True, forward=lambda *args: op._op(*args), setup_context=self._save, backward=self._backward
        )
        self._recorded = _function(name, forward=self._run_and_save, backward=self._backward)

    def record(self, operands: Tensors, attributes: AttributeValues) -> R:
        result: R = self._recorded.apply(*[operands.get(name) for name in self._tensors], attributes)
        return result

    def _run_and_save(self, ctx: _Context, *args: Any) -> R:
        """The forward pass of the autograd function that skips the dispatcher.

        Holders are no tensors to autograd, so they are kept beside the saved ones.
        """
        *tensors, ctx.attributes = args
        operands = dict(zip(self._tensors, tensors, strict=True))
        ctx.holders = {name: x for name, x in operands.items() if isinstance(x, Indices)}
        ctx.scope = _current_scope()
        ctx.save_for_backward(*map(bare, tensors))
        return self._op.run(operands, ctx.attributes)

    def _save(self, ctx: _Context, inputs: Sequence[Any], output: object) -> None:
        operands, ctx.attributes = self._op.named(inputs)
        ctx.holders = {}
        ctx.scope = _current_scope()
        ctx.save_for_backward(*operands.values())

    def _backward(self, ctx: _Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """The backward pass.

        In the forward pass's scope, since autograd may be on a thread of its own.
        """
        if ctx.scope is None:
            return self._input_grads(ctx, output_grads)
        with scope.resumed(ctx.scope):
            return self._input_grads(ctx, output_grads)

    def _input_grads(self, ctx: _Context, output_grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        operands: Operands = dict(zip(self._tensors, ctx.saved_tensors, strict=True)) | ctx.holders
        grads = {name: output_grads[place] for name, place in zip(self._grads, self._graded, strict=True)}
        needed = zip(self._tensors, ctx.needs_input_grad, strict=False)
        wanted = [bool(needs) and name in self._differentiable for name, needs in needed]
        if torch.is_grad_enabled() or private.watched() or not private.are_plain([*operands.values(), *grads.values()]):
            backward = self._transformable_backward.apply if private.transformed() else self._backward_op
            results = _parts(backward(*grads.values(), wanted, *self._op.flattened(operands, ctx.attributes)))
        else:
            for name, kind in self._op._holders.items():
                if isinstance(operands.get(name), Tensor):  # it was saved after going through the dispatcher
                    operands[name] = holders.hold(kind, operands[name])
            results = self._run(grads, wanted, operands, ctx.attributes)
        kept = [grad if needs else None for grad, needs in zip(results, wanted, strict=True)]
        return (*kept, *[None] * (len(ctx.needs_input_grad) - len(kept)))

    def _run(
        self, grads: Operands, wanted: Sequence[bool], operands: Operands, attributes: AttributeValues
    ) -> tuple[Tensor | None, ...]:
        """Run the gradient's kernel, and return a gradient or None for each tensor operand.

        Only the first operand's gradient keeps its memory order.
        """
        wrt = frozenset(name for name, needs in zip(self._tensors, wanted, strict=True) if needs)
        caller = self._untraced if private.dynamo_may_watch() else self._caller
        found = self._op.differentiate(caller, operands | grads, attributes, wrt)
        for name, grad in found.items():
            grad = (grad if name == self._tensors[0] else grad.contiguous()).to(operands[name].dtype)
            found[name] = grad.detach() if private.is_view(grad) else grad
        return tuple(found.get(name) for name in self._tensors)

    def _split(self, args: Sequence[Any]) -> tuple[Operands, Sequence[bool], Sequence[Any]]:
        count = len(self._grads)
        return dict(zip(self._grads, args, strict=False)), args[count], args[count + 1 :]

    def _kernel(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        """The backward op's implementation.

        An op cannot return None, so the gradients that are not wanted are empty.
        """
        grads, wanted, rest = self._split(args)
        results = self._run(grads, wanted, *self._op.named(rest, held=True))
        return _result([args[0].new_empty(0) if grad is None else grad for grad in results])

    def _fake(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        _, wanted, rest = self._split(args)
        operands = zip(rest, wanted, strict=False)
        results = [x.new_empty(x.shape) if needs else args[0].new_empty(0) for x, needs in operands]
        if wanted[0] and getattr(self._op.problem(*self._op.named(rest)), "channels_last", False):
            results[0] = empty_image(rest[0].shape, rest[0].dtype, rest[0].device, channels_last=True)
        return _result(results)
