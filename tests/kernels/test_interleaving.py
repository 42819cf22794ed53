"""Interleaving vectors, which AVX's widths do in their own way, whatever this processor's width is."""

import numpy as np
import pytest
from llvmlite import ir
from numba import types

from oddconv.kernels.cpu.compiler import jit
from oddconv.kernels.cpu.compiler.native import I64, intrinsic
from oddconv.kernels.cpu.simd.vector import emit_interleave, emit_store

ELEMENTS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


@pytest.mark.parametrize("count", [2, 3, 4, 8])
@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 4), ("float32", 8), ("float64", 4)])
def test_it_is_a_transposition(dtype, lanes, count, monkeypatch, tmp_path):
    monkeypatch.setenv("ODDCONV_CACHE_DIR", str(tmp_path))

    def emit(builder, address):
        vectors = builder.inttoptr(address, ir.VectorType(ELEMENTS[dtype], lanes).as_pointer())
        values = [builder.load(builder.gep(vectors, [I64(i)]), align=4) for i in range(count)]
        emit_store(builder, vectors, emit_interleave(builder, values))

    @intrinsic
    def interleave(address):
        return types.none, emit

    rows = np.arange(count * lanes, dtype=dtype).reshape(count, lanes)
    memory = rows.flatten()
    jit.c_function(lambda address: interleave(address), "interleave", (dtype, lanes, count)).call(memory.ctypes.data)
    np.testing.assert_array_equal(memory, rows.T.ravel())
