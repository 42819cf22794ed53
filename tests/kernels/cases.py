"""Seeded, awkward problems for every convolution key: odd sizes, groups, strides and memory orders."""

import ctypes
import dataclasses
import mmap
import sys

import numpy as np

from oddconv.dispatch.plan import run
from oddconv.kernels import keys
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem
from oddconv.ops.memory import channels_to_end, channels_to_front
from oddconv.ops.rulebook import Rulebook, RulebookProblem
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.sparse_pool import SparsePoolProblem
from oddconv.ops.transposed import TransposedProblem
from oddconv.ops.window import Window
from tests.support import assert_close


def guarded(array):
    """A copy that ends at an unmapped page, so that reading past its end is a crash and not luck."""
    if sys.platform == "win32" or array.size == 0:
        return array
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    )
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def arranged(rng, array):
    """The same values in one of several memory orders."""
    order = rng.integers(6) if array.ndim > 1 else 0
    if order <= 1:
        return guarded(array)
    if order <= 3:
        return channels_to_front(guarded(channels_to_end(array)))
    if order == 4:
        return guarded(array.T).T
    return guarded(np.repeat(array[..., ::-1], 2, -1))[..., ::-2]


def _floats(rng, dtype, *shape, scale=1.0):
    return arranged(rng, (rng.standard_normal(shape) * scale).astype(dtype))


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _ints(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def _window(rng, rank):
    """A kernel, a size that it fits, and the other arguments of a window."""
    kernel, dilation = _ints(rng, 1, 3, rank), _ints(rng, 1, 2, rank)
    size = tuple(
        n + (k - 1) * d for n, k, d in zip(_ints(rng, 1, (0, 150, 15, 4)[rank], rank), kernel, dilation, strict=True)
    )
    return kernel, size, {"stride": _ints(rng, 1, 2, rank), "padding": _ints(rng, 0, 2, 2 * rank), "dilation": dilation}


def _maybe(rng, array):
    return array if rng.integers(2) else None


def _as_backward(rng, problem, operands, names):
    """The same problem for the gradient kernel, asked for all the gradients or for some."""
    operands = {name: value for name, value in operands.items() if name not in ("bias", "residual")}
    names = [name for name in names if name == "bias" or operands[name] is not None]
    wrt = frozenset(names if rng.integers(2) else rng.choice(names, 2).tolist())
    defaults = {name: value for name, value in {"relu": False, "border": "zeros"}.items() if hasattr(problem, name)}
    grad = _floats(rng, problem.dtype, *problem.out_shape)
    return dataclasses.replace(problem, **defaults), {**operands, "grad": grad, "wrt": wrt}


def deform(rng, dtype, rank=2):
    kernel, size, window = _window(rng, rank)
    channels, out_channels, groups, offset_groups = _pick(
        rng,
        *((3, 5, 1, 1), (14, 6, 2, 1), (12, 18, 3, 2), (32, 32, 1, 4), (70, 35, 1, 2), (150, 70, 2, 3), (4, 8, 4, 4)),
        *((1, 1, 1, 1), (6, 6, 6, 6), (38, 38, 38, 2), (80, 80, 80, 1)),
    )
    batch, out = _pick(rng, 0, 1, 1, 2, 3, 3), Window.of(rank, kernel, **window).output_size(size)
    points = offset_groups * np.prod(kernel)
    operands = {
        "x": _floats(rng, dtype, batch, channels, *size),
        "offset": _floats(rng, dtype, batch, points * rank, *out, scale=_pick(rng, 0, 2, 2, 2)),
        "weight": _floats(rng, dtype, out_channels, channels // groups, *kernel),
        "mask": _maybe(rng, _floats(rng, dtype, batch, points, *out)),
        "bias": _maybe(rng, _floats(rng, dtype, out_channels)),
        "residual": _maybe(rng, _floats(rng, dtype, batch, out_channels, *out)),
    }
    shapes = (operands[name].shape for name in ("x", "offset", "weight"))
    flags = {"channels_last": _pick(rng, False, True), "relu": _pick(rng, False, False, True)}
    border = _pick(rng, "zeros", "zeros", "edge")
    return DeformProblem.of(*shapes, **window, dtype=dtype, border=border, **flags), operands


def aggregate(rng, dtype):
    kernel, size, window = _window(rng, 2)
    (channels, groups), batch = _pick(rng, (3, 1), (6, 6), (64, 4), (70, 2)), _pick(rng, 0, 1, 2, 2, 3)
    taps, out = int(np.prod(kernel)), Window.of(2, kernel, **window).output_size(size)
    remove_center = taps in (3, 9) and _pick(rng, False, True)
    points = groups * (taps - remove_center)
    operands = {
        "x": _floats(rng, dtype, batch, channels, *size),
        "offset": _floats(rng, dtype, batch, points * 2, *out),
        "mask": _floats(rng, dtype, batch, points, *out),
    }
    problem = AggregateProblem.of(
        *(operand.shape for operand in operands.values()),
        kernel_size=kernel,
        **window,
        offset_scale=_pick(rng, 1.0, 2.0, 0.75),
        remove_center=remove_center,
        dtype=dtype,
        channels_last=_pick(rng, False, True),
    )
    return problem, operands


def transposed(rng, dtype):
    kernel, dilation = _ints(rng, 1, 6, 2), _pick(rng, (1, 1), (1, 1), (2, 3), (5, 2))
    stride = _pick(rng, (1, 1), (2, 2), (2, 2), (4, 4), (2, 3), (16, 1), (1, 8), (3, 9))
    size, padding = _pick(rng, _ints(rng, 7, 40, 2), (300, 7)), _ints(rng, 0, 3, 4)
    if rng.integers(4) == 0:
        size, padding = _ints(rng, 1, 2, 2), 0
    extra = tuple(int(rng.integers(max(s, d))) for s, d in zip(stride, dilation, strict=True))
    channels, multiplier = _pick(rng, (1, 1), (3, 2), (7, 1), (16, 1), (83, 1), (9, 3))
    operands = {
        "x": _floats(rng, dtype, _pick(rng, 0, 1, 1, 2, 2), channels, *size),
        "weight": _floats(rng, dtype, channels, multiplier, *kernel),
        "bias": _maybe(rng, _floats(rng, dtype, channels * multiplier)),
    }
    problem = TransposedProblem.of(
        operands["x"].shape,
        operands["weight"].shape,
        stride=stride,
        padding=padding,
        output_padding=extra,
        dilation=dilation,
        dtype=dtype,
        channels_last=_pick(rng, False, False, True),
        relu=_pick(rng, False, False, True),
    )
    return problem, {**operands, "residual": _maybe(rng, _floats(rng, dtype, *problem.out_shape))}


def rulebook(rng, dtype):
    rank, batch, lenient = int(rng.integers(1, 5)), int(rng.integers(1, 4)), _pick(rng, False, True)
    kind, dtype = _pick(rng, "submanifold", "strided", "transposed", "inverse"), _pick(rng, "int32", "int64")
    kernel, dilation, stride = _ints(rng, 1, 3, rank), _ints(rng, 1, 2, rank), _ints(rng, 1, 3, rank)
    window = {"stride": stride, "padding": _ints(rng, 0, 2, 2 * rank), "dilation": dilation}
    size = _ints(rng, 5, 7, rank)

    def sites(size):
        cells = batch * int(np.prod(size))
        chosen = rng.choice(cells, min(_pick(rng, 0, 1, 9, 30, 30), cells), replace=lenient)
        chosen = _pick(rng, chosen, np.sort(chosen))
        return arranged(rng, np.stack(np.unravel_index(chosen, (batch, *size)), 1).astype(dtype))

    operands, extra = {}, {}
    if kind == "inverse":
        operands["targets"], extra["target_size"] = sites(size), size
        size = Window.of(rank, kernel, **window).output_size(size)
    elif kind == "transposed":
        extra["output_padding"] = tuple(int(rng.integers(s)) for s in stride)
    operands["coords"] = sites(size)
    shape = operands["coords"].shape
    return RulebookProblem.of(
        kind, shape, batch, size, kernel, **window, **extra, dtype=dtype, lenient=lenient
    ), operands


def _table(rng):
    """Any table at all: several outputs may read one row through the same tap, as with duplicate sites."""
    rows, out_rows = _pick(rng, (0, 0), (5, 0), (0, 3), (1, 1), (63, 65), (700, 1100), (700, 300), (3, 9000))
    table = rng.integers(max(rows, 1), size=(_pick(rng, 1, 8, 27) if out_rows < 9000 else 2, out_rows), dtype=np.int32)
    table[rng.random(table.shape) >= _pick(rng, 0.05, 0.3, 1) * (rows > 0)] = -1
    return rows, arranged(rng, table)


def sparse_conv(rng, dtype):
    rows, table = _table(rng)
    channels, out_channels, groups = _pick(rng, (1, 1, 1), (5, 18, 1), (16, 16, 1), (20, 12, 4), (67, 70, 1), (6, 6, 6))
    operands = {
        "features": _floats(rng, dtype, rows, channels),
        "weight": _floats(rng, dtype, len(table), channels // groups, out_channels),
        "table": table,
        "bias": _maybe(rng, _floats(rng, dtype, out_channels)),
        "residual": _maybe(rng, _floats(rng, dtype, table.shape[1], out_channels)),
    }
    shapes = (operands[name].shape for name in ("features", "weight", "table"))
    return SparseConvProblem.of(*shapes, dtype=dtype, relu=_pick(rng, False, False, True)), operands


def sparse_pool(rng, dtype):
    rows, table = _table(rng)
    features = _floats(rng, dtype, rows, _pick(rng, 1, 5, 16, 35))
    features = _pick(rng, features, features.round())  # rounding makes ties
    problem = SparsePoolProblem.of(_pick(rng, "max", "average"), features.shape, table.shape, dtype=dtype)
    return problem, {"features": features, "table": table}


_FORWARD = {
    keys.DEFORM: (deform, keys.DEFORM_GRAD, ("x", "offset", "weight", "mask", "bias")),
    keys.AGGREGATE: (aggregate, keys.AGGREGATE_GRAD, ("x", "offset", "mask")),
    keys.TRANSPOSED: (transposed, keys.TRANSPOSED_GRAD, ("x", "weight", "bias")),
    keys.SPARSE_CONV: (sparse_conv, keys.SPARSE_CONV_GRAD, ("features", "weight", "bias")),
    keys.SPARSE_POOL: (sparse_pool, keys.SPARSE_POOL_GRAD, ("features",)),
    keys.RULEBOOK: (rulebook, None, ()),
}
KEYS = [key for forward, (_, backward, _) in _FORWARD.items() for key in (forward, backward) if key]


def case(key, seed, dtype="float32", **options):
    """A problem and its operands."""
    rng = np.random.default_rng(seed)
    make, backward, names = next(row for forward, row in _FORWARD.items() if key in (forward, row[1]))
    problem, operands = make(rng, dtype, **options)
    return _as_backward(rng, problem, operands, names) if key == backward else (problem, operands)


def answer(key, problem, operands):
    """The reference's result, in float64."""
    exact = problem if key == keys.RULEBOOK else dataclasses.replace(problem, dtype="float64")
    return run(key, exact, kernel="reference", **operands)


def parts(result):
    if isinstance(result, Rulebook):
        return result._asdict()
    return result if isinstance(result, dict) else {"out": result}


def assert_answers(key, problem, operands, actual):
    """`actual` holds the parts of a kernel's result, as arrays."""
    expected = parts(answer(key, problem, operands))
    assert actual.keys() == expected.keys(), problem
    for name, value in actual.items():
        if key == keys.RULEBOOK:
            np.testing.assert_array_equal(value, expected[name], str(problem), strict=True)
            continue
        terms = max(problem.work // max(value.size, 1), 16)
        assert_close(value, expected[name], terms, problem.dtype, f"{name} of {problem}")
        if name in ("out", "x", "features"):
            assert value.dtype == problem.dtype
