"""What the cases of `test_against_float64` are written with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class Numbers:
    """Seeded operands whose values `dtype` holds exactly, in that dtype or, for the answer, in float64."""

    def __init__(self, dtype: torch.dtype, as_float64: bool) -> None:
        self.dtype = dtype
        self.stored = torch.float64 if as_float64 else dtype
        self.leaves: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def of(self, values) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64).to(self.dtype).to(self.stored)

    def uniform(self, low, high, *shape: int) -> Tensor:
        """`low` and `high` may have a value for each column."""
        low, high = (torch.as_tensor(end, dtype=torch.float64) for end in (low, high))
        return self.of(low + (high - low) * torch.rand(shape, generator=self._generator, dtype=torch.float64))

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self._generator, dtype=torch.int32)

    def leaf(self, low, high, *shape: int) -> Tensor:
        """An operand whose gradient is compared too."""
        self.leaves.append(self.uniform(low, high, *shape).requires_grad_())
        return self.leaves[-1]

    def module(self, module: torch.nn.Module, scale: float = 0.1) -> torch.nn.Module:
        for parameter in module.to(self.stored).parameters():
            parameter.data = self.uniform(0, scale, *parameter.shape)
            self.leaves.append(parameter)
        return module

    def empty(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.stored)


class Case(NamedTuple):
    run: Callable[[Numbers], object]
    covers: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    roundings: int = 1  # how many times a result is rounded to the dtype, one layer after another
    terms: int = 64  # in the longest sum that is taken one term after another
    cancels: bool = False  # whether gradients of one sign would cancel to nothing, as they do in a norm
    narrows: bool = False  # whether the original, too, gives float32 for float64


CASES: dict[str, Case] = {}


def case(namespace: str, names: str, dtypes=FLOATS, **settings):
    """Register a function of `Numbers` that runs these names, and returns arrays, tensors or nested lists of them."""

    def register(run):
        covers = tuple(f"{namespace}.{name}" for name in names.split())
        assert covers[0] not in CASES
        CASES[covers[0]] = Case(run, covers, dtypes, **settings)
        return run

    return register


def each(namespace: str, names, **settings):
    """A case for each of `names`, of a function that also takes the name."""

    def register(run):
        for name in names.split() if isinstance(names, str) else names:
            case(namespace, name, **settings)(lambda numbers, name=name: run(numbers, name))
        return run

    return register
