"""Declaring a Triton kernel, fixing what is compiled into it, and putting it on a stream.

Tiles follow from channel counts and dtypes alone, so nothing is tuned at run time. In every kernel, capitals
mark what is compiled in, and a parameter of type `Size` is never specialised: a new point count, batch or
image size reuses the compiled code. Grids have one axis, the only one that CUDA lets grow to 2**31.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol, TypeAlias

import triton
import triton.language as tl
from torch import Tensor, version
from triton.runtime.errors import InterpreterError

from oddconv.dispatch import registry
from oddconv.kernels.gpu.checking import variants
from oddconv.kernels.gpu.device import ALIGNMENT, card_name
from oddconv.kernels.gpu.failures import NotBuilt, is_driver_error

Tile: TypeAlias = tl.tensor  # a pointer, a scalar or a block of either
Tiles: TypeAlias = tl.tuple
Size: TypeAlias = tl.int32
Long: TypeAlias = tl.int64

_SMALL_STORAGE = 2**31 - 1  # bytes; on ROCm, Triton compiles other code for a tensor in no more than this


class Code(Protocol):
    """What Triton compiles: `code[grid](*arguments)` launches it."""

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]: ...


class TritonKernel:
    """A kernel's function, for any arguments. `configure` gives the form that can be launched."""

    def __init__(self, function: Callable[..., None], unaligned: tuple[str, ...]) -> None:
        kinds = inspect.get_annotations(function)
        sizes = [name for name, kind in kinds.items() if kind is Size or kind is Long]
        self.name = f"{function.__module__.split('.')[-2]}.{function.__name__.lstrip('_')}"
        self.jitted = triton.jit(function, do_not_specialize=[*sizes, *unaligned])
        self.sizes = frozenset(sizes)
        self.in_order = operator.itemgetter(*inspect.signature(function).parameters)
        self._unaligned = frozenset(unaligned)
        self._constants = frozenset(name for name, kind in kinds.items() if kind is tl.constexpr)
        self._configured: dict[Hashable, Configured] = {}

    def configure(self, *, warps: int = 4, stages: int = 1, fused: bool = True, **constants: Hashable) -> "Configured":
        """Fix the parameters that stay the same for every call of a layer. `fused` allows fused multiply-adds."""
        key = (warps, stages, fused, *constants.items())
        if key not in self._configured:
            # Triton 3.9 warns that the default of the last is about to change.
            options: dict[str, object] = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": fused}
            self._configured[key] = Configured(self, options).fixing(**constants)
        return self._configured[key]

    def launch(self, programs: int, arguments: dict[str, object]) -> Code | None:
        """Have Triton find or compile the code, and run it. Returns that code, or None in the interpreter."""
        try:
            code: Code | None = self.jitted.run(grid=(programs,), warmup=False, **arguments)
            return code
        except InterpreterError:  # it stands for a fault while running, which no fallback should hide
            raise
        except Exception as error:  # the front end, MLIR, ptxas, the C compiler and the driver each have their own
            if is_driver_error(error):
                raise
            raise NotBuilt(self.name, error) from error

    def variant(self, arguments: Mapping[str, object], device: int) -> variants.Variant:
        """All that Triton compiles into the code for these arguments."""
        marks = [f"{name}={self._mark(name, arguments[name])}" for name in sorted(arguments.keys() - self.sizes)]
        return variants.Variant(self.name, ", ".join(marks), card_name(device))

    def _mark(self, name: str, value: object) -> str:
        if isinstance(value, Tensor):
            unaligned = " unaligned" if value.data_ptr() % ALIGNMENT and name not in self._unaligned else ""
            large = " large" if version.hip and _is_large(value) else ""
            return f"{value.dtype}{unaligned}{large}"
        return "float" if isinstance(value, float) and name not in self._constants else repr(value)


def _is_large(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > _SMALL_STORAGE


class Configured:
    """A kernel with some arguments fixed.

    Triton examines every argument of every launch to find its compiled code, which takes longer than a small layer. So
    once a variant is trusted, its code is kept here by what Triton could tell apart among the other arguments, and is
    launched directly. On ROCm and in the interpreter, Triton still makes every launch.
    """

    def __init__(self, kernel: TritonKernel, fixed: dict[str, object]) -> None:
        self.kernel = kernel
        self.fixed = fixed
        self._trusted: registry.Cache[Code | None] = (
            registry.cache()
        )  # the code, or None where it is Triton's to launch

    def fixing(self, *groups: Mapping[str, object], **values: object) -> "Configured":
        """A copy with further arguments fixed. `groups` hold arguments that several kernels share."""
        fixed = {name: _compiled_in(value) if isinstance(value, tuple) else value for name, value in values.items()}
        for group in groups:
            fixed.update(group)
        return Configured(self.kernel, self.fixed | fixed)

    def enqueue(self, programs: int, *groups: Mapping[str, object], **arguments: object) -> Code | None:
        """Run on the current stream, with the remaining arguments. Returns the code if it was launched directly."""
        if programs == 0:
            return None
        for group in groups:
            arguments.update(group)
        sizes = self.kernel.sizes
        marks: list[object] = [*arguments]
        for name, x in arguments.items():
            if name in sizes:
                continue
            if x is not None and isinstance(x, Tensor):
                tensor = x
                marks += x.dtype, x.data_ptr() % ALIGNMENT
            else:
                marks.append(x)
        if version.hip:
            marks += [_is_large(x) for x in arguments.values() if isinstance(x, Tensor)]
        device = tensor.get_device()
        key = (device, *marks)
        arguments = self.fixed | arguments
        if (compiled := self._trusted.get(key)) is not None:
            compiled[programs, 1, 1](*self.kernel.in_order(arguments))
            return compiled
        if key in self._trusted:
            self.kernel.launch(programs, arguments)
        else:
            variant = self.kernel.variant(arguments, device)
            variants.allow(variant)
            compiled = self.kernel.launch(programs, arguments)
            if variants.note_launch(variant, f"{triton.__version__} {getattr(compiled, 'hash', None)}"):
                registry.remember(self._trusted, key, None if version.hip else compiled)
        return None


class _Record(str):
    """A tuple, named or not, in the form that every Triton from 3.4 can read.

    Before 3.8, a tuple's fields reach the compiler as plain numbers, on which its arithmetic fails, and a nested
    tuple loses its names. An object is passed through whole. Triton keys its compiled code by the `repr`, and gives a
    program's compile hooks the constants as JSON, which is why this is a string.
    """

    _members: tuple[object, ...]

    def __new__(cls, values: tuple[object, ...]) -> "_Record":
        record = super().__new__(cls, repr(values))
        record._members = tuple(map(_member, values))
        vars(record).update(zip(getattr(values, "_fields", ()), record._members, strict=False))
        return record

    def __repr__(self) -> str:
        return str.__str__(self)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: Any) -> Any:
        return self._members[index]


@functools.lru_cache(maxsize=None, typed=True)
def _compiled_in(value: Any) -> object:
    return _Record(value) if isinstance(value, tuple) else value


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
