"""Every registered GPU kernel on the CPU kernels' awkward problems."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from oddconv.dispatch import registry
from oddconv.dispatch.kernel import Declined
from oddconv.kernels import gpu, keys
from oddconv.ops.transposed import TransposedProblem
from tests.kernels.cases import answer, assert_answers, case, parts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
KERNELS = [
    pytest.param(key._replace(device="cpu"), entry.kernel, id=f"{key.op}-{name}")
    for key, entries in registry.registered("gpu").items()
    for name, entry in entries.items()
]
ON_FLOATS = [row for row in KERNELS if row.values[0] != keys.RULEBOOK]


def cases(key, kernel, device, count, dtype="float32", first=0, **options):
    """The interpreter takes milliseconds for each step of each program, so it gets only the small problems."""
    if kernel.name == "triton":
        pytest.importorskip("triton")
    interpreted = kernel.name == "triton" and device.type == "cpu"

    def suitable(problem, operands):
        largest = max(operand.size for operand in operands.values() if isinstance(operand, np.ndarray))
        small = largest < 12_000 and problem.work < 400_000
        if isinstance(problem, TransposedProblem) and not problem.channels_last:  # a program for each plane and phase
            small &= problem.batch * problem.out_shape[1] * problem.window.stride[0] * problem.window.taps < 400
        return not isinstance(kernel.score(problem), Declined) and (small or not interpreted)

    found = (case(key, seed, dtype, **options) for seed in range(first, first + 2000))
    chosen = list(itertools.islice((pair for pair in found if suitable(*pair)), count if interpreted else 2 * count))
    assert len(chosen) >= count
    return chosen


def as_tensor(array, device):
    """With the array's memory order, as far as a tensor can have it."""
    return torch.from_numpy(array.copy("K")).to(device) if isinstance(array, np.ndarray) else array


def run(key, kernel, problem, operands, device):
    tensors = {name: as_tensor(operand, device) for name, operand in operands.items()}
    return parts(gpu.run(key, problem, kernel=kernel.name, **tensors))


def check(key, kernel, device, chosen):
    for problem, operands in chosen:
        tensors = run(key, kernel, problem, operands, device)
        assert_answers(key, problem, operands, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})
        for name in tensors.keys() & {"out", "x", "features"}:
            tensor = tensors[name]
            assert (tensor.movedim(1, -1) if getattr(problem, "channels_last", 0) else tensor).is_contiguous()


@pytest.mark.parametrize(("key", "kernel"), KERNELS)
def test_matches_the_reference(key, kernel, device):
    check(key, kernel, device, cases(key, kernel, device, 60 if key == keys.RULEBOOK else 20))


@pytest.mark.parametrize(("key", "kernel"), ON_FLOATS)
def test_float16(key, kernel, device):
    check(key, kernel, device, cases(key, kernel, device, 6, "float16", first=2000))


@pytest.mark.parametrize(("key", "kernel"), ON_FLOATS)
def test_bfloat16(key, kernel, device):
    if kernel.name == "triton" and device.type == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    for problem, operands in cases(key, kernel, device, 4, first=4000):
        tensors = {name: as_tensor(operand, device) for name, operand in operands.items()}
        floats = [name for name, x in tensors.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
        tensors |= {name: tensors[name].bfloat16() for name in floats}
        expected = parts(
            answer(key, problem, operands | {name: tensors[name].float().cpu().numpy() for name in floats})
        )
        actual = parts(gpu.run(key, dataclasses.replace(problem, dtype="bfloat16"), kernel=kernel.name, **tensors))
        for name, value in actual.items():
            tolerance = torch.finfo(torch.bfloat16).eps * np.abs(expected[name]).max(initial=0)
            np.testing.assert_allclose(value.double().cpu().numpy(), expected[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize(("dtype", "rank"), [("float64", 2), ("float32", 1), ("float32", 3)])
@pytest.mark.parametrize("key", [keys.DEFORM, keys.DEFORM_GRAD])
def test_the_fallback_takes_what_triton_declines(key, dtype, rank, device):
    gpu_key = key._replace(device="gpu")
    kernel = registry.registered("gpu")[gpu_key]["torch"].kernel
    chosen = cases(key, kernel, device, 4, dtype, rank=rank)
    assert registry.choose(gpu_key, chosen[0][0]).kernel is kernel
    check(key, kernel, device, chosen)


@pytest.mark.parametrize(("key", "kernel"), [row for row in KERNELS if row.values[0].op.endswith("_grad")])
def test_deterministic_mode_repeats_its_bits(key, kernel, device):
    chosen = cases(key, kernel, device, 5, first=6000)
    torch.use_deterministic_algorithms(True)
    try:
        check(key, kernel, device, chosen)
        for problem, operands in chosen:
            first, second = (run(key, kernel, problem, operands, device) for _ in range(2))
            assert all(torch.equal(first[name], second[name]) for name in first)
    finally:
        torch.use_deterministic_algorithms(False)
