"""What a kernel is to the dispatcher."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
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

    def __hash__(self) -> int: ...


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


class Constants(dict[str, Any]):
    """The operands of a plan that never change, by name."""

    _latest: tuple[Hashable, Any] | None = None

    def derived(self, tag: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` computes from these operands. It outlives a change of shape, as long as `tag` stays equal."""
        latest = self._latest
        if latest is None or latest[0] != tag:
            latest = self._latest = tag, make()
        return latest[1]


class Kernel(ABC):
    """One way to compute an operator. It trusts its problem, and keeps no state of its own."""

    name: str

    def score(self, problem: Any) -> float | Declined:
        return Score.TUNED

    def prepare(self, problem: Any, constants: Constants) -> Any:
        """Do the work that runs can share, and return it as the state.

        `constants` holds the operands that will never change; only those may be packed ahead.
        """
        return None

    @abstractmethod
    def run(self, problem: Any, state: Any, /, *args: Any, **operands: Any) -> Any:
        """Compute the result. Operands come by name, constants included. Threads may share a state."""

    def release(self, state: Any) -> None:  # noqa: B027
        """Free whatever the garbage collector would not."""
