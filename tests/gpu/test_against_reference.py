"""Both families of GPU kernels against the float64 reference."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from oddconv.dispatch import registry
from oddconv.kernels import keys
from tests.gpu.cases import CASES, Case
from tests.kernels import cases as awkward

ON_FLOATS = [name for name, case in CASES.items() if case.key != keys.RULEBOOK]


def as_array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def for_the_reference(case, dtype):
    """The operands as the kernel sees them, with a batch norm folded into the weight and the bias."""
    tensors = case.tensors("cpu", dtype)
    operands = {name: as_array(x) if isinstance(x, torch.Tensor) else x for name, x in tensors.items()}
    if norm := operands.pop("norm", None):
        mean, variance, scale, shift = (x.double().numpy() for x in norm[:4])
        factor = scale / np.sqrt(variance + norm[4])
        operands.update(weight=operands["weight"] * factor, bias=(operands["bias"] - mean) * factor + shift)
    return operands


def check(case, kernel, device, dtype="float32"):
    tensors = awkward.parts(case.run(kernel, device, dtype))
    actual, operands = {name: as_array(x) for name, x in tensors.items()}, for_the_reference(case, dtype)
    if dtype == "bfloat16":
        expected = awkward.parts(awkward.answer(case.key, case.problem, operands))
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            tolerance = torch.finfo(torch.bfloat16).eps * np.abs(value).max(initial=0)
            np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, err_msg=name)
    else:
        awkward.assert_answers(case.key, case.problem_in(dtype), operands, actual)
    for name in tensors.keys() & {"out", "x", "features"}:
        tensor = tensors[name]
        assert (tensor.movedim(1, -1) if getattr(case.problem, "channels_last", False) else tensor).is_contiguous()


@pytest.mark.parametrize("name", CASES)
def test_float32(name, family, device):
    check(CASES[name], family, device)


@pytest.mark.parametrize("name", ON_FLOATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype, name, family, device):
    if family == "triton" and device.type == "cpu" and dtype == "bfloat16":
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    check(CASES[name], family, device, dtype)


def sampled(key, dtype="float32", **options):
    """The CPU kernels' random problems, with their odd strides. Empty ones, which prove little, are left out."""
    for seed in itertools.count():
        problem, operands = awkward.case(key, seed, dtype, **options)
        if problem.work > 0 and getattr(problem, "border", "zeros") == "zeros":
            yield Case(key, problem, operands)


@pytest.mark.parametrize("key", awkward.KEYS, ids=lambda key: key.op)
def test_random_problems(key, family, device):
    problems, count = sampled(key), 6 if family == "triton" else 20
    if device.type == "cpu":  # the interpreter takes milliseconds for each step of each program
        most, count = (5000, 2) if family == "triton" else (400_000, 20)
        problems = (case for case in problems if case.problem.work < most)
    for case in itertools.islice(problems, count):
        check(case, family, device)


@pytest.mark.parametrize(("dtype", "rank"), [("float64", 2), ("float32", 1), ("float32", 3)])
@pytest.mark.parametrize("key", [keys.DEFORM, keys.DEFORM_GRAD], ids=lambda key: key.op)
def test_the_fallback_takes_what_triton_declines(key, dtype, rank, device):
    for case in itertools.islice(sampled(key, dtype, rank=rank), 4):
        assert registry.choose(key._replace(device="gpu"), case.problem).kernel.name == "torch"
        check(case, None, device, dtype)


def test_the_fallback_takes_the_edge_rule(device):
    case = CASES["deform-depthwise"]
    check(case._replace(problem=dataclasses.replace(case.problem, border="edge")), None, device)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.deterministic])
def test_deterministic_mode_repeats_its_bits(name, family, device):
    first, second = (CASES[name].run(family, device) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_schedule_puts_rows_with_the_same_taps_together(device):
    """Any order gives the right sums, so only this notices a poor one."""
    tables = pytest.importorskip("oddconv.kernels.gpu.rulebook.tables")
    table = torch.full((5, 5 * tables.TILE), -1, dtype=torch.int32)
    outputs = torch.arange(table.shape[1])
    table[outputs % 5, outputs] = 0
    assert tables.schedule(table.to(device), 1).counts.tolist() == [1] * 5
