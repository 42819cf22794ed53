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
    """A decorator that registers a function as the converter of some Paddle ops.

    Args:
        types: Op types, separated by spaces. "a" is an op of both formats, "a/b" is legacy `a` and PIR `b`, and "a/"
            and "/b" are of one format only. A PIR type is in Paddle's own dialect, "1.", unless it names another.
        operands: Names for the PIR op's operands, in order, so that the function reads both formats alike.
        outputs: The legacy output slots, in the order in which the function returns them.
    """

    def register(function: Function) -> Function:
        for spelling in types.split():
            legacy, pir = spelling.split("/") if "/" in spelling else (spelling, spelling)
            for name in filter(None, (legacy, pir and (pir if "." in pir else f"1.{pir}"))):
                assert name not in CONVERTERS, name
                CONVERTERS[name] = Converter(function, tuple(operands.split()), tuple(outputs.split()))
        return function

    return register
