"""Every CPU kernel is tested here because it is registered, on the cases of its operator's definition."""

import os

import numpy as np
import pytest

import oddconv
from oddconv.base.memory import channels_to_end
from oddconv.dispatch import registry
from oddconv.dispatch.caller import Caller
from oddconv.dispatch.options import requesting
from oddconv.kernels.cases import tuned_kernels
from oddconv.kernels.cpu.runtime import buffers, machine, threads
from oddconv.kernels.cpu.transposed import planar
from oddconv.ops.deform import DEFORM
from oddconv.ops.operator import Role
from oddconv.ops.transposed import TRANSPOSED
from tests.kernels.cases import assert_answers, case
from tests.support import variant

KERNELS = [pytest.param(op, kernel, id=f"{op.name}-{kernel.name}") for op, kernel in tuned_kernels("cpu")]
DEFORMABLE = [row for row in KERNELS if row.values[0] in (DEFORM, DEFORM.gradient)]
ON_FLOATS = [row for row in KERNELS if row.values[0].named(Role.DIFFERENTIABLE)]
WITH_WEIGHTS = [row for row in KERNELS if row.values[0].named(Role.FUSED)]
# Cases for each test whose time goes on compiling: nearly every one needs other code.
FEW = int(os.environ.get("ODDCONV_TEST_VARIANTS", 3))


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fresh arrays and scratch memory start as NaN, so that an element that is never written shows."""
    empty = np.empty

    def filled(*args, **kwargs):
        array = empty(*args, **kwargs)
        array.reshape(-1).view(np.uint8).fill(255)
        return array

    monkeypatch.setattr(np, "empty", filled)
    monkeypatch.setattr(buffers, "SMALLEST_KEPT", 2**62)
    monkeypatch.setattr(buffers, "borrow", buffers.take)
    monkeypatch.setattr(buffers, "give_back", lambda memory: None)
    monkeypatch.setattr(threads, "THREAD_WORK", 1)


def accepted(op, kernel, count, dtype="float32", **options):
    """Where there are few, none is empty."""
    cases = (case(op, seed, dtype, **options) for seed in range(40 * count))
    cases = (each for each in cases if each.suits(kernel) and (count > FEW or each.problem.work))
    return [next(cases) for _ in range(count)]


def check(kernel, cases):
    for each in cases:
        actual = each.run(kernel.name)
        assert_answers(each, actual)
        for name in actual.keys() & {"out", "x", "features"}:
            value = actual[name]
            assert (channels_to_end(value) if getattr(each.problem, "channels_last", 0) else value).flags.c_contiguous


@pytest.mark.parametrize(("op", "kernel"), KERNELS)
def test_matches_the_reference(op, kernel):
    check(kernel, accepted(op, kernel, 40 if op.named(Role.DIFFERENTIABLE) else 150))


@pytest.mark.variants
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(("op", "kernel"), ON_FLOATS)
def test_other_dtypes(op, kernel, dtype):
    check(kernel, accepted(op, kernel, FEW, dtype))


@pytest.mark.variants
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(("op", "kernel"), DEFORMABLE)
def test_other_ranks(op, kernel, rank):
    check(kernel, accepted(op, kernel, FEW, rank=rank))


@pytest.mark.variants
@pytest.mark.parametrize("instructions", ["AVX-512", "AVX2", "NEON"])
@pytest.mark.parametrize(("op", "kernel"), ON_FLOATS)
def test_other_vector_widths(op, kernel, instructions):
    with machine.forced(machine.INSTRUCTION_SETS[instructions]._replace(l1_bytes=4096, l2_bytes=32768)):
        check(kernel, accepted(op, kernel, FEW))


@pytest.mark.parametrize("instructions", ["AVX-512", variant("AVX2")])
def test_unrolled_transposed_windows(instructions, monkeypatch):
    monkeypatch.setattr(planar, "_UNROLLED_WORK", 0)
    kernel = registry.registered(registry.Key(TRANSPOSED.name))["phased"].kernel
    with machine.forced(machine.INSTRUCTION_SETS[instructions]):
        check(kernel, accepted(TRANSPOSED, kernel, FEW))


@pytest.mark.parametrize(("op", "kernel"), KERNELS)
def test_thread_count_changes_no_bit(op, kernel):
    for each in accepted(op, kernel, 20):
        results = []
        for count in (1, 2, 5):
            with oddconv.options(threads=count):
                results.append({name: value.tobytes() for name, value in each.run(kernel.name).items()})
        assert results[0] == results[1] == results[2], each.problem


@pytest.mark.parametrize(("op", "kernel"), ON_FLOATS)
def test_one_caller_serves_every_case_in_any_order(op, kernel):
    """What it remembers from one call must never be applied to another that differs in a size or a stride."""
    caller, cases = Caller(op), accepted(op, kernel, 40)
    with requesting(op.name, kernel.name):
        for each in (*cases, *reversed(cases)):
            result = caller(each.operands, each.attributes, each.wrt)
            np.testing.assert_equal(result if each.wrt else {"out": result}, each.run(kernel.name))


@pytest.mark.parametrize(("op", "kernel"), WITH_WEIGHTS)
def test_packed_weights_give_the_same_bits(op, kernel):
    for each in accepted(op, kernel, 10):
        caller = Caller(op, constants={"weight": each.operands["weight"]})
        with requesting(op.name, kernel.name):
            for _ in range(2):
                np.testing.assert_array_equal(caller(each.operands, each.attributes), each.run(kernel.name)["out"])


@pytest.mark.parametrize(("op", "kernel"), KERNELS)
def test_wins_some_problem(op, kernel):
    key = registry.Key(op.name, "cpu", op.layout)
    assert any(registry.choose(key, each.problem).kernel is kernel for each in accepted(op, kernel, 10))
