"""What a layer keeps from its last call without gradients, so that the next one starts quickly."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from oddconv.base.checks import AttributeValues
from oddconv.dispatch import registry
from oddconv.dispatch.binding import Run
from oddconv.dispatch.explain import watchers
from oddconv.dispatch.kernel import Withdrawn
from oddconv.dispatch.options import current
from oddconv.torch.engine import private
from oddconv.torch.engine.bridge import R, Tensors
from oddconv.torch.engine.library import Op

Module = TypeVar("Module")
Settings = TypeVar("Settings")


class Binding:
    """A layer's bound kernels, its parsed settings, and a view of its weight in the kernels' layout.

    Clients may assign to a layer between any two calls, so each is checked before it is reused. A copied or pickled
    layer has None in the place of its binding.
    """

    def __init__(self) -> None:
        self._kernels: registry.Cache[tuple[Callable[..., bool], Run]] = registry.cache()
        self._settings: tuple[tuple[object, ...], Any] | None = None
        self._view: tuple[Hashable, Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def settings(self, attributes: tuple[object, ...], parse: Callable[[Module], Settings], module: Module) -> Settings:
        """`parse(module)`, which is kept until the `attributes` that it reads change, in place or by assignment."""
        kept = self._settings
        if kept is None or kept[0] != attributes:
            snapshot = tuple(value if isinstance(value, Hashable) else copy.copy(value) for value in attributes)
            kept = self._settings = snapshot, parse(module)
        parsed: Settings = kept[1]
        return parsed

    def view(self, weight: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
        """`make(weight)`, which must be a view if the weight is contiguous.

        A kept view would keep the memory of a weight that has moved, so none is kept of a GPU's.
        """
        if type(weight) is not nn.Parameter or not weight.is_cpu or not weight.is_contiguous():
            self._view = None
            return make(weight)
        memory = weight.data_ptr(), weight.shape, weight.dtype
        kept = self._view
        if kept is None or kept[0] != memory:
            kept = self._view = memory, make(weight.detach())
        return kept[1]

    def run(self, op: Op[R], operands: Tensors, tensors: list[Tensor], attributes: AttributeValues) -> R:
        """Call `op` eagerly, through the last call's kernel if PyTorch's guard finds the tensors alike.

        Args:
            op: An op. Calls that name the same operands must name the same op.
            operands: By name, with none that is None. The caller checks any row counts that must be equal.
            tensors: The same in order, with plain tensors in the place of `Indices`.
            attributes: The op's other arguments.
        """
        if private.watched() or private.any_autocast() or private.dynamo_may_watch() or watchers():
            return op(operands, attributes)
        key = (*operands, *attributes.values(), torch.get_num_threads(), current())
        latest = self._kernels.get(key)
        if latest is not None and latest[0](*tensors):
            try:
                result: R = latest[1](operands)
                return result
            except Withdrawn:
                registry.forget()
        result = op(operands, attributes)
        if (found := op.caller.bound(operands, {**attributes, **op.fixed})) is not None:
            registry.remember(self._kernels, key, found)
        return result
