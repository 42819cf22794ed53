"""Every convolution kernel is tested here because it is registered."""

import numpy as np
import pytest

import oddconv
from oddconv.dispatch import registry
from oddconv.dispatch.kernel import Declined
from oddconv.dispatch.plan import run
from oddconv.kernels import buffers, keys
from oddconv.kernels.cpu import machine, threads, transposed_planar
from oddconv.ops.memory import channels_to_end
from tests.kernels.cases import KEYS, assert_answers, case, parts

KERNELS = [
    pytest.param(key, entry.kernel, id=f"{key.op}-{name}")
    for key in KEYS
    for name, entry in registry.registered()[key].items()
    if name != "reference"
]
DEFORMABLE = [row for row in KERNELS if row.values[0] in (keys.DEFORM, keys.DEFORM_GRAD)]
ON_FLOATS = [row for row in KERNELS if row.values[0] != keys.RULEBOOK]


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fresh arrays and scratch memory start as NaN, so that an element that is never written shows."""
    empty = np.empty

    def filled(*args, **kwargs):
        array = empty(*args, **kwargs)
        array.reshape(-1).view(np.uint8).fill(255)
        return array

    monkeypatch.setattr(np, "empty", filled)
    monkeypatch.setattr(buffers, "_SMALLEST", 2**62)
    monkeypatch.setattr(threads, "_KEPT_SCRATCH", 0)
    monkeypatch.setattr(threads._local, "scratch", None, raising=False)
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)


def accepted(key, kernel, count, dtype="float32", **options):
    cases = (case(key, seed, dtype, **options) for seed in range(20 * count))
    cases = (pair for pair in cases if not isinstance(kernel.score(pair[0]), Declined))
    return [next(cases) for _ in range(count)]


def check(key, kernel, cases):
    for problem, operands in cases:
        actual = parts(run(key, problem, kernel=kernel.name, **operands))
        assert_answers(key, problem, operands, actual)
        for name in actual.keys() & {"out", "x", "features"}:
            value = actual[name]
            assert (channels_to_end(value) if getattr(problem, "channels_last", 0) else value).flags.c_contiguous


@pytest.mark.parametrize(("key", "kernel"), KERNELS)
def test_matches_the_reference(key, kernel):
    check(key, kernel, accepted(key, kernel, 150 if key == keys.RULEBOOK else 40))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(("key", "kernel"), ON_FLOATS)
def test_other_dtypes(key, kernel, dtype):
    check(key, kernel, accepted(key, kernel, 8, dtype))


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(("key", "kernel"), DEFORMABLE)
def test_other_ranks(key, kernel, rank):
    check(key, kernel, accepted(key, kernel, 8, rank=rank))


@pytest.mark.parametrize("instructions", ["AVX-512", "AVX2", "NEON"])
@pytest.mark.parametrize(("key", "kernel"), ON_FLOATS)
def test_other_vector_widths(key, kernel, instructions):
    with machine.forced(machine.INSTRUCTION_SETS[instructions]._replace(l1_bytes=4096, l2_bytes=32768)):
        check(key, kernel, accepted(key, kernel, 10))


@pytest.mark.parametrize("instructions", ["AVX-512", "AVX2"])
def test_unrolled_transposed_windows(instructions, monkeypatch):
    monkeypatch.setattr(transposed_planar, "_UNROLLED_WORK", 0)
    monkeypatch.setattr(transposed_planar, "_layout", transposed_planar._layout.__wrapped__)
    with machine.forced(machine.INSTRUCTION_SETS[instructions]):
        kernel = transposed_planar.Phased()
        check(keys.TRANSPOSED, kernel, accepted(keys.TRANSPOSED, kernel, 12))


@pytest.mark.parametrize(("key", "kernel"), KERNELS)
def test_thread_count_changes_no_bit(key, kernel):
    for problem, operands in accepted(key, kernel, 20):
        results = []
        for count in (1, 2, 5):
            with oddconv.options(threads=count):
                result = parts(run(key, problem, kernel=kernel.name, **operands))
            results.append({name: value.tobytes() for name, value in result.items()})
        assert results[0] == results[1] == results[2], problem


@pytest.mark.parametrize(("key", "kernel"), KERNELS)
def test_wins_some_problem(key, kernel):
    assert any(registry.choose(key, problem).kernel is kernel for problem, _ in accepted(key, kernel, 10))
