"""Clearing memory with `memset`, which has the best way for each processor and length."""

from typing import Any

from llvmlite import ir
from numba import types

from oddconv.kernels.cpu.compiler.native import I64, call_llvm, intrinsic


@intrinsic
def clear(pointer: Any, count: Any) -> Any:
    """Set `count` elements to zero."""

    def emit(builder: Any, start: Any, count: Any) -> None:
        byte = ir.IntType(8)
        target = builder.bitcast(start, byte.as_pointer())
        size = builder.mul(count, I64(pointer.dtype.bitwidth // 8))
        call_llvm(builder, "llvm.memset.p0.i64", ir.VoidType(), target, byte(0), size, ir.IntType(1)(0))

    return types.none, emit
