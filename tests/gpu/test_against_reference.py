"""Both families of GPU kernels against the float64 reference."""

import itertools

import numpy as np
import pytest
import torch

import oddconv
from oddconv.dispatch import binding
from oddconv.kernels.cases import tuned_kernels
from oddconv.ops.deform import DEFORM
from oddconv.ops.neighbours import NEIGHBOURS
from oddconv.ops.rulebook import RULEBOOK
from tests.gpu import cases
from tests.gpu.cases import CASES, Case
from tests.kernels import cases as awkward
from tests.support import slow_in_the_interpreter

ON_FLOATS = [name for name, case in CASES.items() if case.call.operator not in (RULEBOOK, NEIGHBOURS)]
KERNELS = [pytest.param(op, kernel.name, id=f"{op.name}-{kernel.name}") for op, kernel in tuned_kernels("gpu")]


def as_array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def check(case, kernel, device, dtype=None):
    tensors, seen = case.run(kernel, device, dtype), case.on("cpu", dtype)
    actual = {name: as_array(x) for name, x in tensors.items()}
    call = seen._replace(operands={name: as_array(x) for name, x in seen.operands.items()})
    if dtype == "bfloat16":
        expected = call.answer()
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            tolerance = torch.finfo(torch.bfloat16).eps * np.abs(value[np.isfinite(value)]).max(initial=0)
            tolerance *= value.dtype.kind == "f"
            np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, err_msg=name)
    else:
        awkward.assert_answers(call, actual)
    for name in tensors.keys() & {"out", "x", "features"}:
        last = getattr(call.problem, "channels_last", False)
        assert (tensors[name].movedim(1, -1) if last else tensors[name]).is_contiguous()


@pytest.mark.parametrize("name", CASES)
def test_float32(name, family, device):
    check(CASES[name], family, device)


@pytest.mark.parametrize("name", ON_FLOATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@slow_in_the_interpreter
def test_half_precision(dtype, name, family, device):
    if family == "triton" and device.type == "cpu" and dtype == "bfloat16":
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    check(CASES[name], family, device, dtype)


def sampled(operator, dtype="float32", **options):
    """The definition's random problems, with their odd strides. Empty ones, which prove little, are left out."""
    calls = (awkward.case(operator, seed, dtype, **options) for seed in itertools.count())
    return (Case(call) for call in calls if call.problem.work > 0)


@pytest.mark.parametrize(("operator", "kernel"), KERNELS)
def test_random_problems(operator, kernel, device):
    problems, count = sampled(operator), 20
    if kernel == "triton":
        pytest.importorskip("triton")
        problems, count = (case for case in problems if case.call.attributes.get("border") != "edge"), 6
    if device.type == "cpu":  # the interpreter takes milliseconds for each step of each program
        most, count = (5000, 2) if kernel == "triton" else (500_000, 20)
        problems = (case for case in problems if case.call.problem.work < most)
    for case in itertools.islice(problems, count):
        check(case, kernel, device)


@pytest.mark.parametrize(("dtype", "rank"), [("float64", 2), ("float32", 1), ("float32", 3)])
@pytest.mark.parametrize("operator", [DEFORM, DEFORM.gradient], ids=lambda operator: operator.name)
def test_the_fallback_takes_what_triton_declines(operator, dtype, rank, device):
    for case in itertools.islice(sampled(operator, dtype, rank=rank), 4):
        assert [choice.kernel.name for choice in oddconv.explain(case.run, None, device)] == ["torch"]
        check(case, None, device)


def test_the_fallback_takes_the_edge_rule(device):
    check(cases.deform((2, 6, 4, 7), 12, (2, 3), padding=1, border="edge"), None, device)


@pytest.mark.parametrize(
    "name", ["deform-depthwise", "aggregate-groups-grad", "conv-wide", "pool-max-grad", "rulebook-strided"]
)
def test_a_caller_reuses_nothing_that_depends_on_a_size_or_a_stride(name, family, device):
    call = CASES[name].on(device)
    caller, images = cases.DeviceCaller(call.operator), not any(operand.rows for operand in call.operator.operands)
    expected = call.run(family, lambda operator: caller)
    if images:
        turned = {name: x.mT.contiguous().mT if x.dim() > 1 else x for name, x in call.operands.items()}
        torch.testing.assert_close(call._replace(operands=turned).run(family, lambda operator: caller), expected)
    else:
        fewer = {
            each.name: each.rows_axis for each in call.operator.operands if each.rows and each.name in call.operands
        }
        operands = call.operands | {
            name: call.operands[name].narrow(axis, 0, 9).clone() for name, axis in fewer.items()
        }
        if "table" in operands:
            operands["table"].clamp_(max=8)
        smaller = call._replace(operands=operands)
        for each in (smaller, call):
            held = each._replace(operands=binding.held(call.operator, each.operands))
            torch.testing.assert_close(held.run(family, lambda operator: caller), each.run(family, cases.DeviceCaller))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.deterministic])
def test_deterministic_mode_repeats_its_bits(name, family, device):
    first, second = (CASES[name].run(family, device) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
