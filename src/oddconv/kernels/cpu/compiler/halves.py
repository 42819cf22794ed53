"""Pointers to float16 and bfloat16. Kernels read them as float32, and what they write is rounded to nearest even.

So one source serves every dtype: a job's field gets this type when it is given a half-precision array.
"""

import operator
from typing import Any

from llvmlite import binding, ir
from numba import extending
from numba.core import types
from numba.core.datamodel import models

from oddconv.kernels.cpu.compiler.deferred import emit_for_target
from oddconv.kernels.cpu.compiler.native import I32, call_llvm, intrinsic, llvm_type
from oddconv.kernels.cpu.compiler.target import features

_BITS = ir.IntType(16)
_STORED = {"float16": ir.HalfType(), "bfloat16": _BITS}


def readable_halves() -> tuple[str, ...]:
    """The 16-bit float types that kernels can load directly on this processor.

    Without an instruction for float16, LLVM would call a library that we do not have.
    """
    return ("bfloat16", "float16") if features() & {"f16c", "neon"} else ("bfloat16",)


class HalfPointer(types.Type):  # type: ignore[misc]
    dtype = types.float32

    def __init__(self, stored: str) -> None:
        self.stored = stored
        super().__init__(f"oddconv.{stored}*")


@extending.register_model(HalfPointer)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: HalfPointer) -> None:
        super().__init__(manager, pointer, _STORED[pointer.stored].as_pointer())


def _shaped(element: Any, like: Any) -> Any:
    """A vector type or a scalar one, whichever `like` is."""
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def _word(number: int, like: Any) -> Any:
    return _shaped(I32, like)([number] * like.count if isinstance(like, ir.VectorType) else number)


def stored_type(pointer: Any, kind: Any) -> Any:
    """The type in memory of a value of type `kind` behind an LLVM pointer."""
    return _shaped(pointer.type.pointee, kind) if pointer.type.pointee in _STORED.values() else kind


def emit_widen(builder: Any, value: Any, kind: Any) -> Any:
    if value.type == kind:
        return value
    if value.type != _shaped(_BITS, kind):
        return builder.fpext(value, kind)
    return builder.bitcast(builder.shl(builder.zext(value, _shaped(I32, kind)), _word(16, kind)), kind)


def _emit_round(builder: Any, value: Any) -> Any:
    """A float32's bits, with its nearest bfloat16 in the upper half."""
    kind = value.type
    word = builder.bitcast(value, _shaped(I32, kind))
    odd = builder.and_(builder.lshr(word, _word(16, kind)), _word(1, kind))
    rounded = builder.add(builder.add(word, _word(0x7FFF, kind)), odd)
    return builder.select(builder.fcmp_unordered("uno", value, value), _word(0x7FC00000, kind), rounded)


def emit_narrow(builder: Any, value: Any, stored: Any) -> Any:
    if value.type == stored:
        return value
    if stored != _shaped(_BITS, stored):
        return builder.fptrunc(value, stored)
    return builder.trunc(builder.lshr(_emit_round(builder, value), _word(16, stored)), stored)


def emit_pair(builder: Any, first: Any, second: Any) -> Any:
    """Two vectors as bfloat16, interleaved: each lane's 32 bits hold a pair."""
    kind = first.type
    low = builder.lshr(_emit_round(builder, first), _word(16, kind))
    return builder.bitcast(builder.or_(low, builder.and_(_emit_round(builder, second), _word(-1 << 16, kind))), kind)


class _BfloatType(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BfloatType()


def emit_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Add to each float32 lane the dot product of the bfloat16 pairs in that lane of `a` and `b`."""
    return emit_for_target(builder, _dot, sums.type, a, b, sums)


def _dot(builder: Any, target: frozenset[str], kind: Any, a: Any, b: Any, sums: Any) -> Any:
    lanes = kind.count
    instruction = None
    pairs_type = ir.VectorType(_BFLOAT, 2 * lanes)
    if "avx512bf16" in target:
        instruction = f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
        if binding.llvm_version_info < (16,):  # Numba 0.61's LLVM takes each pair as an integer
            pairs_type = _shaped(I32, kind)
    elif target >= {"neon", "bf16"} and lanes == 4:
        instruction = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    if instruction is not None:
        pairs = [builder.bitcast(x, pairs_type) for x in (a, b)]
        return call_llvm(builder, instruction, kind, sums, *pairs)
    words = [builder.bitcast(x, _shaped(I32, kind)) for x in (a, b)]
    seconds = [builder.and_(word, _word(-1 << 16, kind)) for word in words]
    firsts = [builder.shl(word, _word(16, kind)) for word in words]
    for factors in (seconds, firsts):
        sums = builder.fadd(sums, builder.fmul(*(builder.bitcast(factor, kind) for factor in factors)))
    return sums


@intrinsic
def is_half(pointer: Any) -> Any:
    return types.boolean, lambda builder, _: ir.IntType(1)(isinstance(pointer, HalfPointer))


@intrinsic
def typed_like(example: Any, pointer: Any) -> Any:
    """The same address, as a pointer of the example's type."""
    return example, lambda builder, _, pointer: builder.bitcast(pointer, llvm_type(example))


@intrinsic
def as_factors(v: Any, pointer: Any) -> Any:
    """A buffer, as a pointer to what the variant's tile product multiplies."""
    kind = HalfPointer("bfloat16") if v.variant.paired else pointer
    return kind, lambda builder, _, pointer: builder.bitcast(pointer, llvm_type(kind))


def _is_indexed(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, HalfPointer) and isinstance(index, types.Integer)


def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return emit_widen(builder, builder.load(_advance(context, builder, signature, values)), ir.FloatType())


def _set(context: Any, builder: Any, signature: Any, values: Any) -> None:
    target = _advance(context, builder, signature, values)
    value = context.cast(builder, values[2], signature.args[2], types.float32)
    builder.store(emit_narrow(builder, value, target.type.pointee), target)


for _symbol in (operator.add, operator.iadd):
    extending.type_callable(_symbol)(lambda context: lambda a, i: a if _is_indexed(a, i) else None)
    extending.lower_builtin(_symbol, HalfPointer, types.Integer)(_advance)
extending.type_callable(operator.getitem)(lambda context: lambda a, i: types.float32 if _is_indexed(a, i) else None)
extending.lower_builtin(operator.getitem, HalfPointer, types.Integer)(_get)
extending.type_callable(operator.setitem)(lambda context: lambda a, i, x: types.none if _is_indexed(a, i) else None)
extending.lower_builtin(operator.setitem, HalfPointer, types.Integer, types.Number)(_set)
