"""The table of converters, by the op type that a file spells."""

from collections.abc import Callable
from dataclasses import dataclass

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.values import Item

# One item for each output slot. None stands for an output that we do not make.
Result = Item | tuple[Item | None, ...]
Function = Callable[[OpCall], Result]


@dataclass(frozen=True)
class Converter:
    function: Function
    operands: tuple[str, ...]  # names for PIR's operands, in their order
    outputs: tuple[str, ...]  # the legacy output slots, in the order of PIR's results; "a|b" is either


CONVERTERS: dict[str, Converter] = {}


def converts(types: str, operands: str = "X", outputs: str = "Out") -> Callable[[Function], Function]:
    """Register a function for each of `types`: "both", "legacy/pir", "legacy/" or "/pir".

    A PIR type is of Paddle's own dialect, "1.", unless it names another.
    """

    def register(function: Function) -> Function:
        for spelling in types.split():
            legacy, pir = spelling.split("/") if "/" in spelling else (spelling, spelling)
            for name in filter(None, (legacy, pir and (pir if "." in pir else f"1.{pir}"))):
                assert name not in CONVERTERS, name
                CONVERTERS[name] = Converter(function, tuple(operands.split()), tuple(outputs.split()))
        return function

    return register
