"""Convolution and pooling as ops that also take the input's sites, and so count every row of a site that repeats.

A compiled graph cannot ask whether a site repeats, so these ops ask when they run. Where none does, they are the
plain ops. Those stay as they are, since exported programs name them.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from oddconv.base.checks import AttributeValues
from oddconv.dispatch.binding import Operands
from oddconv.ops.indices import Indices
from oddconv.ops.operator import Operator, Problem
from oddconv.ops.sparse_conv import SPARSE_CONV
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.torch.engine.library import Op
from oddconv.torch.sparse_core import custom_ops, repeats
from oddconv.torch.sparse_core.repeats import Repeats


class _EveryRow(Op):
    """An operator with the `coords` that its table was built on, and the table's `centre` tap or `NO_CENTRE`."""

    def __init__(self, name: str, operator: Operator, schema: str, lowers: bool = False) -> None:
        super().__init__(name, operator, lowers=lowers, schema=schema)
        self._holders["coords"] = Indices

    def __call__(self, operands: Operands, attributes: AttributeValues) -> Tensor:
        return self._dispatched(operands, attributes)

    def problem(self, operands: Operands, attributes: AttributeValues) -> Problem:
        return super().problem(*_plain(operands, attributes))

    def run(self, operands: Operands, attributes: Mapping[str, Any], fingerprint: Hashable = None) -> Tensor:
        found = repeats.of_sites(operands["table"], operands["coords"], attributes["centre"])
        plain = _plain(operands, attributes)
        return super().run(*plain) if found is None else found.run(super().run, *plain)

    def differentiate(
        self,
        kernel: Callable[..., dict[str, Tensor]],
        operands: Operands,
        attributes: Mapping[str, Any],
        wrt: frozenset[str],
    ) -> dict[str, Tensor]:
        found = repeats.of_sites(operands["table"], operands["coords"], attributes["centre"])
        plain = _plain(operands, attributes)
        differentiate = functools.partial(super().differentiate, kernel, wrt=wrt)
        return differentiate(*plain) if found is None else found.gradients(differentiate, *plain)


def _plain(operands: Operands, attributes: AttributeValues) -> tuple[Operands, AttributeValues]:
    """A call without the sites."""
    return (
        {name: x for name, x in operands.items() if name != "coords"},
        {name: value for name, value in attributes.items() if name != "centre"},
    )


_conv = _EveryRow(
    "sparse_conv_every_row",
    SPARSE_CONV,
    "Tensor features, Tensor weight, Tensor table, Tensor? bias, Tensor coords, int centre",
    lowers=True,
)
_pool = _EveryRow(
    "sparse_pool_every_row", SPARSE_POOL, "Tensor features, Tensor table, Tensor coords, str mode, int centre"
)


class MayRepeat(NamedTuple):
    """The sites that a table reads, where they are not known to be distinct."""

    sites: Indices
    centre: int


Duplicates: TypeAlias = MayRepeat | Repeats | None  # None where the sites are known to be distinct


def call(op: Op, operands: Operands, attributes: AttributeValues, sources: Duplicates) -> Tensor:
    """Run one of `custom_ops`' convolutions, or its pooling, with all the rows of any site that repeats."""
    if isinstance(sources, MayRepeat) and op is custom_ops.sparse_conv_inference:  # nothing records a fused layer
        sources = repeats.of_sites(operands["table"], *sources)
    if isinstance(sources, Repeats):
        operands = op.as_autocast_asks(operands)
        with torch.autocast(operands["features"].device.type, enabled=False):
            return sources.run(op, operands, attributes)
    if sources is not None:
        op = _conv if op is custom_ops.sparse_conv else _pool
        operands = {**operands, "coords": sources.sites}
        attributes = {**attributes, "centre": sources.centre}
    return op(operands, attributes)
