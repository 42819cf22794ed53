"""The square root, sine and cosine of a float64, for kernels, which may not call the C library's.

An angle is reduced to whole quarter turns and a rest of at most pi / 4. That is done in wide integers, with as many
bits of 2 / pi as the largest float needs (Payne and Hanek's method), so it is as exact for 1e300 as for 1. Taylor
series do the rest. The results are within one unit in the last place.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types

from oddconv.kernels.cpu.compiler.native import I64, call_llvm, intrinsic
from oddconv.kernels.cpu.compiler.translate import inline, routine

_PI_BITS = 1280  # after the point
_INVERSE_BITS = 1216  # of 2 / pi, after the point
_DOUBLE = ir.DoubleType()
_I128, _I192, _I256 = map(ir.IntType, (128, 192, 256))


def _arctan_of_inverse(n: int) -> int:
    """arctan(1 / n), times 2 ** _PI_BITS."""
    powers = range(1, _PI_BITS // (n.bit_length() - 1), 2)
    return sum((1 << _PI_BITS) // (power * n**power) * (1 if power % 4 == 1 else -1) for power in powers)


def _emit_quarter_turns(builder: Any, angle: Any, pi: int) -> Any:
    """The quarter turns of an angle of at least 0.5, modulo 4, with 190 bits after the point."""
    inverse = (2 << (_PI_BITS + _INVERSE_BITS)) // pi
    content = bytearray(inverse.to_bytes(_INVERSE_BITS // 8 + 32, "little"))
    kind = ir.ArrayType(ir.IntType(8), len(content))
    table = ir.GlobalVariable(builder.module, kind, builder.module.get_unique_name("two_over_pi"))
    table.linkage = "internal"
    table.global_constant = True
    table.initializer = kind(content)
    word = builder.bitcast(angle, I64)
    mantissa = builder.or_(builder.and_(word, I64(2**52 - 1)), I64(2**52))
    exponent = builder.sub(builder.lshr(word, I64(52)), I64(1075))  # angle = mantissa * 2 ** exponent
    skipped = builder.sub(I64(_INVERSE_BITS - 190), exponent)
    byte = builder.gep(table, [I64(0), builder.lshr(skipped, I64(3))])
    window = builder.load(builder.bitcast(byte, _I256.as_pointer()), align=1, typ=_I256)
    window = builder.lshr(window, builder.zext(builder.and_(skipped, I64(7)), _I256))
    return builder.mul(builder.trunc(window, _I192), builder.zext(mantissa, _I192))


@intrinsic
def _reduce(angle: Any) -> Any:
    """A finite angle of at least 0.5 as whole quarter turns, modulo 4, and three ever smaller parts of the rest."""

    def emit(builder: Any, angle: Any) -> Any:
        pi = 16 * _arctan_of_inverse(5) - 4 * _arctan_of_inverse(239)  # Machin's formula
        turns = _emit_quarter_turns(builder, angle, pi)
        whole = builder.trunc(builder.lshr(builder.add(turns, _I192(1 << 189)), _I192(190)), I64)
        fraction = builder.sext(builder.trunc(builder.lshr(turns, _I192(62)), _I128), _I256)
        rest = builder.mul(fraction, _I256(pi >> (_PI_BITS - 125)))  # in radians, with 254 bits after the point
        parts: list[ir.Value] = []
        for shift in (202, 150, 98):
            digits = builder.trunc(builder.ashr(rest, _I256(shift)), I64)
            digits = builder.and_(digits, I64(2**52 - 1)) if parts else digits
            parts.append(builder.fmul(builder.sitofp(digits, _DOUBLE), _DOUBLE(2.0 ** (shift - 254))))
        result = ir.LiteralStructType([I64, *[_DOUBLE] * len(parts)])(None)
        for place, value in enumerate([whole, *parts]):
            result = builder.insert_value(result, value, place)
        return result

    return types.Tuple([types.int64, *[types.float64] * 3]), emit


@intrinsic
def square_root(x: Any) -> Any:
    return types.float64, lambda builder, x: call_llvm(builder, "llvm.sqrt.f64", _DOUBLE, x)


_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(17, 1, -2))  # from x^17 down to x^3
_COSINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(18, 2, -2))  # from x^18 down to x^4


@inline
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@routine
def cos_and_sin(angle: float) -> tuple[float, float]:
    """The cosine and the sine of an angle in radians. Both are NaN if it is not finite."""
    x = abs(angle)
    if not x < math.inf:
        return math.nan, math.nan
    quarters = 0
    error = 0.0  # of x, once that is reduced
    if x > math.pi / 4:
        quarters, high, middle, low = _reduce(x)
        x = high + middle + low
        error = high - x + middle + low
    square = x * x
    sin = x + (x * square * _polynomial(_SINE, square) + error * (1 - square / 2))
    head = 1 - square / 2
    cos = head + ((1 - head - square / 2) + (square * square * _polynomial(_COSINE, square) - x * error))
    if quarters & 1:
        cos, sin = -sin, cos
    if quarters & 2:
        cos, sin = -cos, -sin
    return cos, -sin if angle < 0 else sin
