"""The interface that kernels implement, and the scores by which the dispatcher chooses among them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from oddconv.ops.operator import Problem


class Score(IntEnum):
    """The scores of the built-in kernels. Any number will do: the highest wins."""

    REFERENCE = 0
    FALLBACK = 10
    TUNED = 50
    SPECIALISED = 80


@dataclass(frozen=True)
class Declined:
    """A kernel's answer to a problem that it cannot run.

    `Kernel.score` returns it in place of a number, and `explain` shows the reason.

    >>> import oddconv
    >>> oddconv.Declined("needs a stride of 2").reason
    'needs a stride of 2'
    """

    reason: str


class Withdrawn(Exception):
    """Raised by a kernel that finds it cannot run a call after all. The dispatcher then chooses again.

    The kernel must decline the call when it is next asked.
    """


class Constants(dict[str, Any]):
    """The operands of a loaded model's node that never change, by name."""

    _latest: tuple[Hashable, Any] | None = None

    def derived(self, tag: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` computes from these operands. It outlives a change of shape, as long as `tag` stays equal."""
        latest = self._latest
        if latest is None or latest[0] != tag:
            latest = self._latest = tag, make()
        return latest[1]


class Kernel(ABC):
    """The base class of kernels: one implementation of an operator, to pass to `register_kernel`.

    A subclass has a `name` and `run`, and may override `score`, `prepare` and `release`. The *problem* that they
    receive holds the call's shapes and attributes, already validated. A kernel keeps no state of its own.

    >>> import numpy as np
    >>> import oddconv
    >>> class Clip(oddconv.Kernel):
    ...     name = "clip"
    ...
    ...     def score(self, problem):
    ...         return 100 if problem.dtype == "float32" else oddconv.Declined("needs float32")
    ...
    ...     def run(self, problem, state, features):
    ...         return features.clip(min=0)
    >>> Clip().run(None, None, features=np.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    name: str

    def score(self, problem: Any) -> float | Declined:
        """How well this kernel suits a problem, or `Declined`. The highest score wins; ours are listed in `Score`."""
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


class Builtin(Kernel):
    """A kernel of ours. Its score depends on the problem's spec and the target alone, so one choice serves all sizes.

    It takes the whole epilogue, and index arrays in their holders, where it may keep what it derives from them.
    """

    def score_spec(self, spec: Hashable, target: Any) -> float | Declined:
        """`target` is None on a CPU, and for whichever GPU is current."""
        return Score.TUNED

    def score(self, problem: Problem) -> float | Declined:
        return self.score_spec(problem.spec, None)
