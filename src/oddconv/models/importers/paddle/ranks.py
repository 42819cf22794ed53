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
    actual: ir.Value
    checked: ir.Value  # the same, but of the declared rank or else an error
    relied_on: bool = False

    def __post_init__(self) -> None:
        self.actual.meta[_KEY] = {self}


def inherit(value: ir.Value, sources: Iterable[ir.Value]) -> None:
    """The rank of a result is as open as those of its sources."""
    value.meta.setdefault(_KEY, {rank for source in sources for rank in source.meta.get(_KEY, ())})


def closed(value: ir.Value) -> ir.Value:
    """Mark a result whose rank does not follow from those of its sources."""
    inherit(value, [])
    return value


def rely_on(value: ir.Value) -> None:
    for rank in value.meta.get(_KEY, ()):
        rank.relied_on = True


def settle(ranks: Iterable[OpenRank]) -> None:
    """To be called once every op is converted."""
    for rank in ranks:
        if rank.relied_on:
            rank.actual.replace_all_uses_with(rank.checked)
