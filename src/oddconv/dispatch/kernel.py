"""What a kernel is to the dispatcher."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol


class Problem(Protocol):
    """A frozen, validated description of one call. Equal problems share a plan."""

    @property
    def dtype(self) -> str: ...

    @property
    def work(self) -> int:
        """Roughly the number of multiply-adds."""


class Score(IntEnum):
    """The scores of the built-in kernels. Any number will do: the highest wins."""

    REFERENCE = 0
    FALLBACK = 10
    TUNED = 50
    SPECIALISED = 80


@dataclass(frozen=True)
class Declined:
    """A kernel's answer to a problem that it cannot run."""

    reason: str


class Kernel(ABC):
    """One way to compute an operator. It trusts its problem, and keeps no state of its own."""

    name: str

    def score(self, problem: Any) -> float | Declined:
        return Score.TUNED

    def prepare(self, problem: Any, constants: Mapping[str, Any]) -> Any:
        """Do the work that runs can share, and return it as the state.

        `constants` holds the operands that will never change; only those may be packed ahead.
        """
        return None

    @abstractmethod
    def run(self, problem: Any, state: Any, /, *args: Any, **operands: Any) -> Any:
        """Compute the result. Operands come by name, constants included. Threads may share a state."""

    def release(self, state: Any) -> None:  # noqa: B027
        """Free whatever the garbage collector would not."""
