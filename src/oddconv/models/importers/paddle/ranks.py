"""Tensors whose number of axes is known only while the model runs.

`squeeze` removes a free axis only if its length turns out to be 1, so the rank that a file declares for its result is
a guess. Most ops work at any rank, and take the true result. Once a converter builds on the guess, the result is
replaced by one that fails, naming the cause, in any run where the guess is wrong.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

_KEY = "paddle.open_ranks"


@dataclass(eq=False)
class OpenRank:
    """The result of a `squeeze` whose rank is uncertain, and whether any converter has relied on the declared one."""

    actual: ir.Value
    checked: ir.Value  # the same, but of the declared rank or else an error
    relied_on: bool = False

    def __post_init__(self) -> None:
        self.actual.meta[_KEY] = {self}


def inherit(value: ir.Value, sources: Iterable[ir.Value]) -> None:
    """Make a result's rank depend on every uncertain rank that its sources depend on."""
    value.meta.setdefault(_KEY, {rank for source in sources for rank in source.meta.get(_KEY, ())})


def closed(value: ir.Value) -> ir.Value:
    """Mark a result whose rank does not follow from those of its sources."""
    inherit(value, [])
    return value


def rely_on(value: ir.Value) -> None:
    """Record that a converter has used the declared rank of `value`."""
    for rank in value.meta.get(_KEY, ()):
        rank.relied_on = True


def settle(ranks: Iterable[OpenRank]) -> None:
    """Put the checked result in place of each one whose declared rank was relied on. Call it after the last op."""
    for rank in ranks:
        if rank.relied_on:
            rank.actual.replace_all_uses_with(rank.checked)
