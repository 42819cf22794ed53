"""Declaring a Triton kernel, fixing what is compiled into it, and putting it on a stream.

Tiles follow from channel counts and dtypes alone, so nothing is tuned at run time. In every kernel, capitals
mark what is compiled in, and a parameter of type `Size` is never specialised: a new point count, batch or
image size reuses the compiled code. Grids have one axis, the only one that CUDA lets grow to 2**31.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor, version
from triton.runtime.errors import InterpreterError

from oddconv.dispatch import registry
from oddconv.kernels.gpu.failures import KernelFailure

Tile: TypeAlias = tl.tensor  # a pointer, a scalar or a block of either
Tiles: TypeAlias = tl.tuple
Size: TypeAlias = tl.int32
Long: TypeAlias = tl.int64

_ALIGNMENT = 16  # bytes; Triton compiles other code for a pointer that is a multiple of it


class TritonKernel:
    def __init__(self, function: Callable[..., None], unaligned: tuple[str, ...]) -> None:
        sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is Size or kind is Long]
        self.name = f"{function.__module__.split('.')[-2]}.{function.__name__.lstrip('_')}"
        self.jitted = triton.jit(function, do_not_specialize=[*sizes, *unaligned])
        self.sizes, self.in_order = frozenset(sizes), operator.itemgetter(*inspect.signature(function).parameters)
        self._configured: dict[Hashable, Configured] = {}

    def configure(self, *, warps: int = 4, stages: int = 1, **constants: Hashable) -> "Configured":
        """Fix the parameters that stay the same for every call of a layer."""
        key = (warps, stages, *constants.items())
        if key not in self._configured:
            # Triton 3.9 warns that the default of the last is about to change.
            options: dict[str, object] = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
            self._configured[key] = Configured(self, options).fixing(**constants)
        return self._configured[key]


class Configured:
    """Triton examines every argument of every launch to find its compiled code, which takes longer than a small layer.

    So the code is kept here by what Triton could tell apart among the arguments that are not fixed. On ROCm it also
    looks at the size of a tensor's storage, and is left to do so.
    """

    def __init__(self, kernel: TritonKernel, fixed: dict[str, object]) -> None:
        self.kernel, self.fixed = kernel, fixed
        self._compiled: dict[Hashable, Any] = registry.cache()

    def fixing(self, *groups: Mapping[str, object], **values: object) -> "Configured":
        """With further arguments given. `groups` hold arguments that several kernels share."""
        fixed = {name: _compiled_in(value) if isinstance(value, tuple) else value for name, value in values.items()}
        for group in groups:
            fixed.update(group)
        return Configured(self.kernel, self.fixed | fixed)

    def enqueue(self, programs: int, *groups: Mapping[str, object], **arguments: object) -> None:
        """Run on the current stream, with the remaining arguments."""
        if programs == 0:
            return
        for group in groups:
            arguments.update(group)
        sizes = self.kernel.sizes
        marks = [
            (x.dtype, x.data_ptr() % _ALIGNMENT) if isinstance(x, Tensor) else x
            for name, x in arguments.items()
            if name not in sizes
        ]
        device = next(x.get_device() for x in arguments.values() if isinstance(x, Tensor))
        key, arguments = (device, *arguments, *marks), self.fixed | arguments
        try:
            if (compiled := self._compiled.get(key)) is not None:
                compiled[programs, 1, 1](*self.kernel.in_order(arguments))
            else:
                compiled = self.kernel.jitted.run(grid=(programs,), warmup=False, **arguments)
                if compiled is not None and not version.hip:  # the interpreter compiles nothing
                    registry.remember(self._compiled, key, compiled)
        except InterpreterError:  # it stands for a fault while running, which no fallback should hide
            raise
        except Exception as error:  # the front end, MLIR, ptxas, the C compiler and the driver each have their own
            raise KernelFailure(self.kernel.name, error) from error


class _Record:
    """A named tuple in the form that every Triton from 3.4 can read.

    Before 3.8, a tuple's fields reach the compiler as plain numbers, on which its arithmetic fails, and a nested
    tuple loses its names. An object is passed through whole. Triton keys its compiled code by the `repr`.
    """

    def __init__(self, values: NamedTuple) -> None:
        self._text = repr(values)
        for name, value in values._asdict().items():
            setattr(self, name, _member(value))

    def __repr__(self) -> str:
        return self._text


@functools.lru_cache(maxsize=None, typed=True)
def _compiled_in(value: Any) -> object:
    if hasattr(value, "_fields"):
        return _Record(value)
    return tuple(map(_member, value)) if isinstance(value, tuple) else value


def _member(value: object) -> object:
    """The compiler needs the members of a constant marked as constants. The interpreter takes them bare."""
    return _compiled_in(value) if triton.knobs.runtime.interpret else tl.constexpr(_compiled_in(value))


def kernel(*unaligned: str) -> Callable[[Callable[..., None]], TritonKernel]:
    """Compile for any value of the `Size` and `Long` parameters, and any alignment of the pointers named."""
    return functools.partial(TritonKernel, unaligned=unaligned)


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function that kernels call."""
    declared: Callable[..., Any] = triton.jit(function)
    return declared


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def tile(count: int, smallest: int, largest: int) -> int:
    """The power of two that covers `count`, within limits."""
    return min(max(1 << (count - 1).bit_length(), smallest), largest)


@device_function
def split(index: Tile, count: Tile) -> tuple[Tile, Tile]:
    """Peel the fastest axis, of length `count`, off a flat index: (its index, the rest)."""
    return index % count, index // count
