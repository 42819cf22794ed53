"""Every forward CPU kernel, because it is registered, and the demo's model, in an Arm Python."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from oddconv.kernels.cases import tuned_kernels
from oddconv.ops.operator import Role
from tests.arm import bfloat16, inside
from tests.arm.conftest import EMULATED, arm_python
from tests.kernels.cases import assert_answers, case

FORWARD = [
    pytest.param(op, kernel, id=f"{op.name}-{kernel.name}") for op, kernel in tuned_kernels("cpu") if op.forward is None
]


def test_the_processor_is_seen_as_it_is(arm):
    has_bfloat16 = not EMULATED and "bf16" in Path("/proc/cpuinfo").read_text().split()
    assert arm(inside.processor) == ("aarch64", "NEON", has_bfloat16)


@pytest.mark.parametrize(("op", "kernel"), FORWARD)
def test_matches_the_reference_with_any_threads(arm, op, kernel):
    """Kernels on floats get few cases, since nearly every one needs other code."""
    count = 3 if op.named(Role.DIFFERENTIABLE) else 20
    cases = ((seed, case(op, seed)) for seed in range(40 * count))
    cases = list(
        itertools.islice(((seed, each) for seed, each in cases if each.suits(kernel) and each.problem.work), count)
    )
    assert len(cases) == count
    for seed, each in cases:
        alone = arm(inside.run_kernel, op.name, kernel.name, seed, 1)
        assert_answers(each, alone)
        np.testing.assert_equal(arm(inside.run_kernel, op.name, kernel.name, seed, 3), alone)


def test_a_neoverse_v1_multiplies_bfloat16_with_bfdot():
    """This kernel is compiled by the Arm Python itself."""
    if not EMULATED and "bf16" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("this processor has no bfloat16")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((11, 14), (14, 16)))
    with arm_python(**{"QEMU_CPU": "max", "NUMBA_CPU_NAME": "neoverse-v1"} if EMULATED else {}) as call:
        product, code = call(bfloat16.product, a, b)
    np.testing.assert_array_equal(product, a @ b)
    assert bfloat16.count_bfdot(code) > 0
