"""The one vector type of the CPU kernels: an LLVM vector of `v.lanes` floats, integers or booleans.

LLVM lowers it to the registers of whatever processor compiles it. The usual operators work lane by lane on
two vectors of one type. Loads and stores need no alignment, and convert if their pointer is to a half
type. Arithmetic is never reordered, so NaN and
infinity behave as they do in NumPy.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models

from oddconv.kernels.cpu.compiler.deferred import emit_for_target
from oddconv.kernels.cpu.compiler.halves import emit_narrow, emit_pair, emit_widen, stored_type
from oddconv.kernels.cpu.compiler.native import I32, I64, Variant, call_llvm, emit_variable, intrinsic, llvm_type
from oddconv.kernels.cpu.compiler.translate import inline

_AVX_FLOATS = (ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.DoubleType(), 4))
_MASKING = frozenset({"avx", "avx2", "avx512f"})  # without one of these, LLVM makes a mask a branch for each lane


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"oddconv.Vector({dtype}, {lanes})")


@extending.register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


# Emitters: these take an IR builder and LLVM values.


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _constants(values: Any) -> Any:
    return ir.VectorType(I32, len(values))(list(values))


def emit_shuffle(builder: Any, a: Any, b: Any, picks: Any) -> Any:
    return builder.shuffle_vector(a, b, _constants(picks))


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, first, first, [0] * lanes)


def emit_load(builder: Any, pointer: Any, kind: Any) -> Any:
    stored = stored_type(pointer, kind)
    return emit_widen(builder, builder.load(builder.bitcast(pointer, stored.as_pointer()), align=2, typ=stored), kind)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    stored = stored_type(pointer, value.type)
    builder.store(emit_narrow(builder, value, stored), builder.bitcast(pointer, stored.as_pointer()), align=2)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{_suffix(a.type)}", a.type, a, b, c)


def _emit_join(builder: Any, values: list[Any]) -> Any:
    parts = values + values[-1:] * ((1 << (len(values) - 1).bit_length()) - len(values))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


def emit_interleave(builder: Any, values: list[Any]) -> Any:
    """One long vector: lane 0 of each value, then lane 1 of each, and so on."""
    kind = values[0].type
    count = len(values)
    if kind in _AVX_FLOATS and count in (2, 4, 8):
        return _emit_interleave_by_halves(builder, values)
    joined = _emit_join(builder, values)
    picks = [i * kind.count + lane for lane in range(kind.count) for i in range(count)]
    return emit_shuffle(builder, joined, joined, picks)


def _emit_interleave_by_halves(builder: Any, values: list[Any]) -> Any:
    """Interleave inside each 128 bits, then put those in order. For AVX, LLVM finds up to twice the instructions.

    The second step is on integers, so that LLVM does not merge the two.
    """
    kind = values[0].type
    zipped = [builder.bitcast(row, ir.VectorType(I64, 4)) for row in _emit_zip(builder, values, 1, kind.count // 2)]
    pairs = list(zip(zipped[::2], zipped[1::2], strict=True))
    ordered = [emit_shuffle(builder, a, b, picks) for picks in ([0, 1, 4, 5], [2, 3, 6, 7]) for a, b in pairs]
    return _emit_join(builder, [builder.bitcast(row, kind) for row in ordered])


def _emit_deal(builder: Any, values: list[Any], lanes: int) -> list[Any]:
    """An even number is halved into even and odd lanes, which takes one shuffle of two registers for each."""
    if (count := len(values)) % 2:
        joined = _emit_join(builder, values)
        return [emit_shuffle(builder, joined, joined, range(i, count * lanes, count)) for i in range(count)]
    pairs = list(zip(values[::2], values[1::2], strict=True))
    halves = ([emit_shuffle(builder, a, b, range(side, 2 * lanes, 2)) for a, b in pairs] for side in (0, 1))
    evens, odds = (_emit_deal(builder, half, lanes) for half in halves)
    return [value for both in zip(evens, odds, strict=True) for value in both]


def _emit_first(builder: Any, count: Any, lanes: int) -> Any:
    return builder.icmp_signed("<", _constants(range(lanes)), emit_splat(builder, builder.trunc(count, I32), lanes))


def _load_first(builder: Any, target: frozenset[str], kind: Any, source: Any, count: Any) -> Any:
    """A masked load. Without masks it is a whole vector if that fits, or else a piece for each set bit of `count`.

    The shortest piece is the last in memory. It is read first, and each longer one is put in front.
    """
    lanes = kind.count
    if target & _MASKING:
        mask = _emit_first(builder, count, lanes)
        whole = builder.bitcast(source, kind.as_pointer())
        return call_llvm(builder, f"llvm.masked.load.{_suffix(kind)}.p0", kind, whole, I32(2), mask, kind(None))
    value = emit_variable(builder, kind(None))
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes))) as (fits, falls_short):
        with fits:
            builder.store(emit_load(builder, source, kind), value)
        with falls_short:
            for size in _piece_sizes(lanes):
                with _piece(builder, source, count, size) as start:
                    piece = emit_load(builder, start, ir.VectorType(kind.element, size))
                    padded = emit_shuffle(builder, piece, piece, [lane % size for lane in range(lanes)])
                    picks = [*range(size), *range(lanes, 2 * lanes - size)]
                    builder.store(emit_shuffle(builder, padded, builder.load(value), picks), value)
    return builder.load(value)


def _store_first(builder: Any, target: frozenset[str], void: Any, pointer: Any, value: Any, count: Any) -> None:
    """A masked store. Without masks it is a whole vector if that fits, or else a piece for each set bit of `count`."""
    kind = value.type
    lanes = kind.count
    if target & _MASKING:
        mask = _emit_first(builder, count, lanes)
        whole = builder.bitcast(pointer, kind.as_pointer())
        call_llvm(builder, f"llvm.masked.store.{_suffix(kind)}.p0", void, value, whole, I32(2), mask)
        return
    left = emit_variable(builder, value)
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes))) as (fits, falls_short):
        with fits:
            emit_store(builder, pointer, value)
        with falls_short:
            for size in reversed(_piece_sizes(lanes)):
                with _piece(builder, pointer, count, size) as start:
                    rest = builder.load(left)
                    emit_store(builder, start, emit_shuffle(builder, rest, rest, range(size)))
                    builder.store(emit_shuffle(builder, rest, rest, range(size, size + lanes)), left)


def _piece_sizes(lanes: int) -> list[int]:
    """The powers of two below `lanes`."""
    return [1 << bit for bit in range((lanes - 1).bit_length())]


@contextmanager
def _piece(builder: Any, pointer: Any, count: Any, size: int) -> Iterator[Any]:
    """Emit a `with` block that runs if `count` has the bit `size`. Gives the address that follows all longer pieces."""
    length = builder.select(builder.icmp_signed(">", count, I64(0)), count, I64(0))
    with builder.if_then(builder.icmp_signed("!=", builder.and_(length, I64(size)), I64(0))):
        yield builder.gep(pointer, [builder.and_(length, I64(-2 * size))])


def _emit_convert(builder: Any, scalar: Any, target: Any) -> Any:
    if scalar.type == target:
        return scalar
    if isinstance(scalar.type, ir.IntType):
        return builder.trunc(scalar, target) if isinstance(target, ir.IntType) else builder.sitofp(scalar, target)
    return builder.fpext(scalar, target) if isinstance(target, ir.DoubleType) else builder.fptrunc(scalar, target)


# Operations: these are called from kernels.


@intrinsic
def load(v: Any, pointer: Any) -> Any:
    vector = Vector(pointer.dtype, v.variant.lanes)
    return vector, lambda builder, _, pointer: emit_load(builder, pointer, llvm_type(vector))


@intrinsic
def store(pointer: Any, value: Any) -> Any:
    return types.none, emit_store


@intrinsic
def load_first(v: Any, pointer: Any, count: Any) -> Any:
    """The first `count` lanes, and zeros after them. Memory past them is not touched."""
    vector = Vector(pointer.dtype, v.variant.lanes)
    kind = llvm_type(vector)

    def emit(builder: Any, _: Any, pointer: Any, count: Any) -> Any:
        value = emit_for_target(builder, _load_first, stored_type(pointer, kind), pointer, builder.sext(count, I64))
        return emit_widen(builder, value, kind)

    return vector, emit


@intrinsic
def store_first(pointer: Any, value: Any, count: Any) -> Any:
    """Store the first `count` lanes. Slow on some processors: keep it to tails."""

    def emit(builder: Any, pointer: Any, value: Any, count: Any) -> None:
        value = emit_narrow(builder, value, stored_type(pointer, value.type))
        emit_for_target(builder, _store_first, ir.VoidType(), pointer, value, builder.sext(count, I64))

    return types.none, emit


@inline
def load_part(v: Variant, pointer: Any, count: int) -> Any:
    """A whole vector, or its first `count` lanes if that is fewer."""
    return load(v, pointer) if count >= v.lanes else load_first(v, pointer, count)


@inline
def store_part(v: Variant, pointer: Any, value: Any, count: int) -> None:
    if count >= v.lanes:
        store(pointer, value)
    else:
        store_first(pointer, value, count)


@intrinsic
def store_interleaved(v: Any, pointer: Any, vectors: Any) -> Any:
    """Store lane 0 of each of `v.phases` vectors, then lane 1 of each, and so on."""

    def emit(builder: Any, _: Any, pointer: Any, vectors: Any) -> None:
        values = [builder.load(builder.gep(vectors, [I64(i)])) for i in range(v.variant.phases)]
        emit_store(builder, pointer, emit_interleave(builder, values))

    return types.none, emit


@intrinsic
def deinterleave(v: Any, vectors: Any) -> Any:
    """Deal the lanes of `v.phases` consecutive vectors out among them, in place: the reverse of interleaving."""
    count = v.variant.phases
    lanes = v.variant.lanes

    def emit(builder: Any, _: Any, vectors: Any) -> None:
        places = [builder.gep(vectors, [I64(i)]) for i in range(count)]
        values = [builder.load(place) for place in places]
        for place, value in zip(places, _emit_deal(builder, values, lanes), strict=True):
            builder.store(value, place)

    return types.none, emit


@intrinsic
def first_lanes(v: Any, count: Any) -> Any:
    """True in the first `count` lanes."""
    lanes = v.variant.lanes
    return Vector(types.boolean, lanes), lambda builder, _, count: _emit_first(builder, count, lanes)


def _splat(dtype: Any, lanes: int) -> Any:
    def emit(builder: Any, _: Any, scalar: Any) -> Any:
        return emit_splat(builder, _emit_convert(builder, scalar, llvm_type(dtype)), lanes)

    return Vector(dtype, lanes), emit


@intrinsic
def splat(v: Any, scalar: Any) -> Any:
    """A number in every lane, in the variant's dtype."""
    return _splat(v.dtype, v.variant.lanes)


@intrinsic
def splat_int(v: Any, scalar: Any) -> Any:
    """An integer in every lane, as int32."""
    return _splat(types.int32, v.variant.lanes)


@intrinsic
def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return a, emit_fma


@intrinsic
def as_factor(v: Any, first: Any, second: Any) -> Any:
    """If the variant is paired, both as bfloat16 in the bits of one vector. Otherwise the first."""
    return first, lambda builder, _, first, second: emit_pair(builder, first, second) if v.variant.paired else first


@intrinsic
def where(condition: Any, a: Any, b: Any) -> Any:
    return a, lambda builder, condition, a, b: builder.select(condition, a, b)


@inline
def rectify(v: Variant, a: Any) -> Any:
    """ReLU. NaN stays NaN."""
    return where(a < splat(v, 0), splat(v, 0), a)


@intrinsic
def floor(a: Any) -> Any:
    return a, lambda builder, a: call_llvm(builder, f"llvm.floor.{_suffix(a.type)}", a.type, a)


@intrinsic
def to_int(a: Any) -> Any:
    """Floats as int32. They must be in its range."""
    vector = Vector(types.int32, a.lanes)
    return vector, lambda builder, a: builder.fptosi(a, llvm_type(vector))


@intrinsic
def to_float(v: Any, a: Any) -> Any:
    """Integers as floats of the variant's dtype."""
    vector = Vector(v.dtype, a.lanes)
    return vector, lambda builder, _, a: builder.sitofp(a, llvm_type(vector))


@intrinsic
def total(a: Any) -> Any:
    """The sum of the lanes, by halves."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            low, high = (emit_shuffle(builder, value, value, range(i, i + half)) for i in (0, half))
            value = builder.fadd(low, high)
        return builder.extract_element(value, I32(0))

    return a.dtype, emit


@intrinsic
def bits(condition: Any) -> Any:
    """Booleans as an integer, lane 0 in the lowest bit."""
    return types.int64, lambda builder, value: builder.zext(builder.bitcast(value, ir.IntType(condition.lanes)), I64)


def _emit_zip(builder: Any, rows: list[Any], unit: int, span: int) -> list[Any]:
    """Transpose the runs of `unit` lanes inside each `span` lanes, by as many perfect shuffles as that takes."""
    lanes = rows[0].type.count
    half = len(rows) // 2

    def picks(start: int) -> list[int]:
        runs = [base + start + run for base in range(0, lanes, span) for run in range(0, span // 2, unit)]
        return [source + run + lane for run in runs for source in (0, lanes) for lane in range(unit)]

    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [emit_shuffle(builder, a, b, picks(start)) for a, b in pairs for start in (0, span // 2)]
    return rows


@intrinsic
def transpose_square(v: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Any:
    """Transpose a block of `v.square` rows: first inside 128-bit lanes, where shuffles are cheapest."""
    side = v.variant.square
    kind = llvm_type(Vector(v.dtype, side))
    inner = min(16 // v.variant.itemsize, side)

    def emit(builder: Any, _: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> None:
        rows = [emit_load(builder, builder.gep(source, [builder.mul(source_step, I64(i))]), kind) for i in range(side)]
        for i in range(0, side, inner):
            rows[i : i + inner] = _emit_zip(builder, rows[i : i + inner], 1, inner)
        for i in range(inner):
            rows[i::inner] = _emit_zip(builder, rows[i::inner], inner, side)
        for i, row in enumerate(rows):
            emit_store(builder, builder.gep(target, [builder.mul(target_step, I64(i))]), row)

    return types.none, emit


def _define(symbol: Any, emit: Callable[[Any, Vector, Any, Any], Any], compares: bool = False) -> None:
    def typer(a: Any, b: Any) -> Vector | None:
        if not isinstance(a, Vector) or a != b:
            return None
        return Vector(types.boolean, a.lanes) if compares else a

    extending.type_callable(symbol)(lambda context: typer)
    extending.lower_builtin(symbol, Vector, Vector)(
        lambda context, builder, signature, values: emit(builder, signature.args[0], *values)
    )


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, kind, a, b: getattr(builder, "f" * kind.is_float + name)(a, b)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, kind, a, b: (builder.fcmp_ordered if kind.is_float else builder.icmp_signed)(sign, a, b)


for _name in ("add", "sub", "mul", "and_", "or_"):
    _define(getattr(operator, _name), _arithmetic(_name))
_define(operator.truediv, _arithmetic("div"))
_define(operator.ne, lambda builder, kind, a, b: builder.fcmp_unordered("!=", a, b), compares=True)
for _symbol, _sign in ((operator.lt, "<"), (operator.ge, ">="), (operator.eq, "==")):
    _define(_symbol, _comparison(_sign), compares=True)
