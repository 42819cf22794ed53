"""Numba types for kernels: raw pointers, and the constants for which a kernel is compiled.

Kernels see no arrays. A pointer has no layout, read-only flag or reference count, so a kernel compiles once
whatever it is given.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias, cast

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.datamodel import default_manager, models
from numba.core.typing import templates

from oddconv.kernels.cpu.compiler.translate import numba_intrinsic

# A job's fields. In Python they hold arrays (or None, for a null pointer); in a kernel, pointers.
Floats: TypeAlias = Annotated[Any, "float"]  # of the variant's dtype, or of a half type if the array is
Float32s: TypeAlias = Annotated[Any, "float32"]
Flags: TypeAlias = Annotated[Any, "uint8"]
Int32s: TypeAlias = Annotated[Any, "int32"]
Int64s: TypeAlias = Annotated[Any, "int64"]

I32, I64 = ir.IntType(32), ir.IntType(64)
emit_loop = cgutils.for_range
emit_variable = cgutils.alloca_once_value


class Variant(NamedTuple):
    """What a kernel is compiled for. Kernels call it `v`, and its fields are constants there."""

    dtype: str = "float32"
    lanes: int = 1  # elements in a register
    vectors: int = 1  # registers across the tile product
    rows: int = 1  # rows of the tile product
    rank: int = 0  # spatial axes
    depthwise: int = 0
    phases: int = 0
    row_lanes: int = 0  # of the vectors that read a short row; 0 if those are whole registers
    weighs: int = 0  # whether a backward kernel also sums the weights' gradient
    paired: int = 0  # whether the tile product's factors are pairs of bfloat16, each in the place of one float32
    skips: int = 0  # whether the product leaves out factors that are zero
    window: tuple[Any, ...] = ()  # for kernels that unroll their taps

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def corners(self) -> int:
        return 1 << self.rank

    @property
    def itemsize(self) -> int:
        return 8 if self.dtype in ("float64", "int64") else 4

    @property
    def line(self) -> int:
        """Elements in a cache line."""
        return 64 // self.itemsize

    @property
    def square(self) -> int:
        """The side of the block that is transposed in registers."""
        return min(self.lanes, 8)


def intrinsic(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Build an operation from LLVM instructions.

    `define` takes the arguments' types. It returns the result's type and `emit(builder, *values)`.
    """

    def typer(context: Any, *arguments: Any) -> Any:
        result, emit = define(*arguments)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else value

        return result(*arguments), generate

    return cast(Callable[..., Any], numba_intrinsic(typer, define))


def llvm_type(numba_type: Any) -> Any:
    return default_manager[numba_type].get_value_type()


class VariantType(types.Dummy):  # type: ignore[misc]
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.dtype = getattr(types, variant.dtype)
        super().__init__(f"oddconv.{variant}")


extending.register_model(VariantType)(models.OpaqueModel)


@templates.infer_getattr
class _Constants(templates.AttributeTemplate):  # type: ignore[misc]
    key = VariantType

    def generic_resolve(self, variant: VariantType, name: str) -> Any:
        return types.int64 if isinstance(getattr(variant.variant, name, None), int) else None


extending.lower_getattr_generic(VariantType)(lambda context, builder, v, value, name: I64(getattr(v.variant, name)))


@intrinsic
def for_rows(v: Any) -> Any:
    """The same variant, with vectors of `v.row_lanes`."""
    narrow = v.variant._replace(lanes=v.variant.row_lanes or v.variant.lanes)
    return VariantType(narrow), lambda builder, value: value


class Pointer(types.CPointer):  # type: ignore[misc]
    """Numba's pointer, with `pointer + elements`."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"oddconv.{dtype}*"


extending.register_model(Pointer)(models.PointerModel)


def _type_advance(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, Pointer) and isinstance(b, types.Integer) else None


def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


for _symbol in (operator.add, operator.iadd):
    extending.type_callable(_symbol)(_type_advance)
    extending.lower_builtin(_symbol, Pointer, types.Integer)(_advance)


@intrinsic
def address(pointer: Any) -> Any:
    """A pointer as an integer. An operand that was left out is 0."""
    return types.int64, lambda builder, pointer: builder.ptrtoint(pointer, I64)


def _pointer_to(dtype: Any) -> Any:
    return Pointer(dtype), lambda builder, *values: builder.inttoptr(values[-1], llvm_type(dtype).as_pointer())


@intrinsic
def floats_at(v: Any, address: Any) -> Any:
    return _pointer_to(v.dtype)


@intrinsic
def int32s_at(address: Any) -> Any:
    return _pointer_to(types.int32)


@intrinsic
def int64s_at(address: Any) -> Any:
    return _pointer_to(types.int64)


@intrinsic
def registers(example: Any) -> Any:
    """Room for 16 values of the example's type, until the function returns. Unrolled loops keep them in registers."""
    kind = types.unliteral(example)
    return Pointer(kind), lambda builder, _: cgutils.alloca_once(builder, llvm_type(kind), size=16)


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call of one of LLVM's own intrinsics."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_prefetch(builder: Any, pointer: Any, writing: bool = False, level: int = 1) -> None:
    """Ask for a line in the cache of this level."""
    byte = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(int(writing)), I32(4 - level), I32(1))


@intrinsic
def prefetch(pointer: Any) -> Any:
    return types.none, emit_prefetch


@intrinsic
def prefetch_to_write(pointer: Any) -> Any:
    return types.none, lambda builder, pointer: emit_prefetch(builder, pointer, writing=True)


@intrinsic
def prefetch_for_later(pointer: Any) -> Any:
    """Into the second-level cache, so that the first keeps what is in use."""
    return types.none, lambda builder, pointer: emit_prefetch(builder, pointer, level=2)


@intrinsic
def lowest_bit(bits: Any) -> Any:
    """The position of the lowest set bit."""
    return types.int64, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1))


@intrinsic
def bit_count(bits: Any) -> Any:
    return types.int64, lambda builder, bits: builder.ctpop(bits)


@intrinsic
def call_c(function: Any, first: Any, second: Any) -> Any:
    """Call a C function of up to two integers. The result means something only if it returns an `int`."""
    kind = ir.FunctionType(I32, [I64, I64]).as_pointer()

    def emit(builder: Any, function: Any, *arguments: Any) -> Any:
        return builder.sext(builder.call(builder.inttoptr(function, kind), arguments), I64)

    return types.int64, emit


@intrinsic
def fetch_add(pointer: Any, amount: Any) -> Any:
    """Add atomically, and return the value from before."""
    return types.int64, lambda builder, pointer, amount: builder.atomic_rmw("add", pointer, amount, "seq_cst")


@intrinsic
def peek(pointer: Any) -> Any:
    """Load atomically."""
    return types.int64, lambda builder, pointer: builder.load_atomic(pointer, "seq_cst", 8)


@intrinsic
def exchange(pointer: Any, old: Any, new: Any) -> Any:
    """Store `new` if the value is still `old`, and tell whether it was."""

    def emit(builder: Any, pointer: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(pointer, old, new, "seq_cst"), 1)

    return types.boolean, emit
