"""Each definition's awkward cases, on memory that is guarded, and the comparison with its reference."""

import ctypes
import mmap
import sys

import numpy as np

from oddconv.base.drawing import Draw
from oddconv.kernels.cases import Case
from tests.support import assert_close


class Guarded(Draw):
    def placed(self, array):
        """A copy that ends at an unmapped page, so that reading past its end is a crash and not luck."""
        if sys.platform == "win32" or array.size == 0:
            return array
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        last_page = ctypes.c_void_p(memory.ctypes.data + size)
        assert ctypes.CDLL(None).mprotect(last_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
        copy[...] = array
        copy.flags.writeable = False
        return copy


def case(operator, seed, dtype="float32", **options):
    draw = Guarded(seed, dtype)
    return Case.of(operator, operator.sample(draw, **options), draw)


def assert_answers(case, actual):
    """`actual` holds the parts of a kernel's result, as arrays."""
    expected, problem = case.answer(), case.problem
    assert actual.keys() == expected.keys(), problem
    for name, value in actual.items():
        if value.dtype.kind != "f":
            np.testing.assert_array_equal(value, expected[name], str(problem), strict=True)
            continue
        terms = max(problem.work // max(value.size, 1), 16)
        assert_close(value, expected[name], terms, problem.dtype, f"{name} of {problem}")
        if name in ("out", "x", "features"):
            assert value.dtype == problem.dtype
