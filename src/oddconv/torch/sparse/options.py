"""The enumerations that spconv's layers take, and that its pickled models name."""

from enum import Enum
from typing import ClassVar

from torch import Tensor
from torch.nn import functional


class ConvAlgo(Enum):
    """Accepted for spconv's sake. Every value gives the same result, from the kernel that scores best."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class AlgoHint(Enum):
    NoHint = 0
    Fowrard = 1  # spconv's spelling
    BackwardInput = 2
    BackwardWeight = 4


class Activation:
    """cumm's `gemm.Activation`. It is no `Enum`, since cumm pickles a member as an empty object and its state."""

    None_: ClassVar["Activation"]
    ReLU: ClassVar["Activation"]
    Sigmoid: ClassVar["Activation"]
    LeakyReLU: ClassVar["Activation"]

    def __init__(self, value: int) -> None:
        self.name = _ACTIVATIONS[value]

    def __setstate__(self, value: int) -> None:
        self.name = _ACTIVATIONS[value]

    @property
    def value(self) -> int:
        return _ACTIVATIONS.index(self.name)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Activation, (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Activation.{self.name}"


_ACTIVATIONS = ("None_", "ReLU", "Sigmoid", "LeakyReLU")
for _value, _name in enumerate(_ACTIVATIONS):
    setattr(Activation, _name, Activation(_value))


def activated(x: Tensor, act_type: Activation, act_alpha: float) -> Tensor:
    """`act_type` may also be cumm's own."""
    match act_type.name:
        case "ReLU":
            return x.relu()
        case "Sigmoid":
            return x.sigmoid()
        case "LeakyReLU":
            return functional.leaky_relu(x, act_alpha)
    return x
