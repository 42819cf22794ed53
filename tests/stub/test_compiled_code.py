"""What the kernels compile to for the card."""

import os
import re
from typing import NamedTuple

import pytest
import torch

from tests.gpu import cases
from tests.gpu.declared import declared
from tests.stub.driver import SHARED_KIB

CPU = torch.device("cpu")
PRECISIONS = ("float16", "bfloat16", "tf32", "float32")
WITH_ATOMICS = {"sampling.sample_grads", "attention.backward"}
# These are on integers, where the order of arrival cannot matter.
WITH_ATOMICS |= {"rulebook.encode_sites", "rulebook.find_repeats", "rulebook.mark_cells"}


class Compiled(NamedTuple):
    name: str
    precision: str
    shared: int
    product: bool
    tensor_cores: bool
    atomics: bool


def compile_cases(card, chosen, precision):
    """The variants that these cases add."""
    known = len(card.compiled)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        for case in chosen:
            case.run("triton", CPU, "float32" if precision == "tf32" else precision)
    finally:
        torch.set_float32_matmul_precision("highest")
    return [
        Compiled(
            name=name,
            precision=precision,
            shared=code.metadata.shared,
            product="tt.dot" in code.asm["ttir"],
            tensor_cores=bool(re.search(r"\b(wg)?mma\.|\bv_mfma", code.asm["amdgcn" if card.is_amd else "ptx"])),
            atomics="tt.atomic" in code.asm["ttir"],
        )
        for name, code in list(card.compiled.values())[known:]
    ]


def assert_fit_for_the_card(card, kernels):
    assert [kernel for kernel in kernels if kernel.shared > SHARED_KIB[card.name] << 10] == []
    assert [kernel for kernel in kernels if kernel.atomics and kernel.name not in WITH_ATOMICS] == []
    for kernel in kernels:
        # Triton leaves the tensor cores of sm_75 unused, and those of AMD's cards multiply float32 exactly.
        expected = card.name != "sm_75" and (card.is_amd or kernel.precision != "float32")
        assert not kernel.product or kernel.tensor_cores == expected, kernel


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_widest_tiles_fit_and_serve_every_size(card, precision):
    if card.is_amd and precision == "tf32":
        pytest.skip("on AMD's cards this is the code for float32")
    kernels = compile_cases(card, cases.widest(16), precision)
    assert any(kernel.product for kernel in kernels)
    assert_fit_for_the_card(card, kernels)
    assert compile_cases(card, cases.widest(21), precision) == []


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_every_kernel_compiles(card, precision):
    chosen = [*cases.widest(16), *(cases.CASES[name] for name in cases.ONE_OF_EACH)]
    assert_fit_for_the_card(card, compile_cases(card, chosen, precision))
    assert {name for name, _ in card.compiled.values()} == declared().keys()


@pytest.mark.parametrize("name", ["farthest-samples", "nearest-samples", "within-shell"])
def test_distances_have_no_fused_multiply_add(card, name):
    """In NVIDIA's code, a product with no stated rounding is one that the assembler may still fuse."""
    case = cases.CASES[name]
    case.run("triton", CPU, "float32")
    codes = [code for kernel, code in card.compiled.values() if kernel.startswith(f"{case.call.operator.kernels}.")]
    assert codes
    for code in codes:
        if card.is_amd:
            assert not re.search(r"\bv_(pk_)?(fma|mad|mac)\w*_(f32|mix)|\bv_fma_mix", code.asm["amdgcn"])
        else:
            assert set(re.findall(r"\b(?:fma|mad|mul)[.a-z]*\.f32", code.asm["ptx"])) == {"mul.rn.f32"}


@pytest.mark.skipif(not os.environ.get("ODDCONV_TEST_EVERY_BRANCH"), reason="only the oldest and newest Triton do this")
def test_every_branch_compiles(card):
    kernels = compile_cases(card, cases.CASES.values(), "float16")
    assert kernels
    assert_fit_for_the_card(card, kernels)
