"""A short way to an op, without gradients. Calls with equal attributes are mostly alike, so their kernel is kept."""

from collections.abc import Mapping
from typing import Any

import torch

from oddconv.dispatch import registry
from oddconv.dispatch.binding import Operands
from oddconv.dispatch.explain import watchers
from oddconv.dispatch.kernel import Withdrawn
from oddconv.dispatch.options import current
from oddconv.torch.engine import private
from oddconv.torch.engine.library import Op


class Shortcut:
    """For eager calls with no operand that is None, on an op whose operands share no row count."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._latest: registry.Cache[Any] = registry.cache()

    def __call__(self, operands: Operands, tensors: list[torch.Tensor], attributes: Mapping[str, Any]) -> Any:
        """`tensors` are the operands, out of their holders."""
        if private.watched() or private.any_autocast() or private.dynamo_may_watch() or watchers():
            return self._op(operands, attributes)
        key = (*operands, *attributes.values(), torch.get_num_threads(), current())
        latest = self._latest.get(key)
        if latest is not None and latest[0](*tensors):
            try:
                return latest[1](operands)
            except Withdrawn:
                registry.forget()
        result = self._op(operands, attributes)
        if (found := self._op.caller.bound(operands, {**attributes, **self._op.fixed})) is not None:
            registry.remember(self._latest, key, found)
        return result
