"""Compile the kernels for a GPU that is not there, and check what they compile to.

    python -m tests.gpu.ahead_of_time sm_90

Triton's own launcher specialises the arguments, as it would on a device. Only the launch itself is left out.
"""

import argparse
import re
import sys
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from oddconv.kernels.gpu import device
from tests.gpu import cases
from tests.gpu.declared import declared

# The most shared memory that one block may have: from the table of compute capabilities in NVIDIA's CUDA guide,
# and the size of the local data share in AMD's.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_120": 99, "gfx90a": 64, "gfx942": 64}
# The rulebook's are on integers, where the order of arrival cannot matter.
WITH_ATOMICS = ("sampling.sample_grads", "attention.backward")
WITH_ATOMICS += ("rulebook.encode_sites", "rulebook.find_repeats", "rulebook.mark_cells")
CPU = torch.device("cpu")


class Compiled(NamedTuple):
    name: str
    precision: str
    shared: int
    product: bool
    tensor_cores: bool
    atomics: bool


class Launchable:
    """Stands in for compiled code. A launch of it must have arguments for which Triton would have chosen it too."""

    def __init__(self, hash, look_up, parameters, compiler):
        self.hash, self._look_up, self._parameters, self._compiler = hash, look_up, parameters, compiler

    def __getitem__(self, grid):
        def launch(*values):
            assert len(grid) == 3
            assert self._look_up(dict(zip(self._parameters, values, strict=True))).hash == self.hash
            self._compiler.relaunches += 1

        return launch


class Compiler:
    """Stands in for the card. `found` has each variant of each kernel once."""

    def __init__(self, card):
        self.found, self.precision, self.relaunches = {}, None, 0
        if card.startswith("gfx"):
            target, torch.version.hip = GPUTarget("hip", card, 64), "ahead of time"
        else:
            target = GPUTarget("cuda", int(card.removeprefix("sm_")), 32)
        driver = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
        triton.runtime.driver.set_active(driver)
        device.obstacle = lambda target: None
        for name, kernel in declared().items():
            kernel.jitted.run = self._compiling(name, kernel.jitted.run, kernel.jitted.arg_names)

    def _compiling(self, name, run, parameters):
        def compile_only(warmup, **arguments):
            kernel = run(warmup=True, **arguments)
            if name == "rulebook.reach_keys":  # the host reads these, to learn how many sites there are
                torch.arange(len(arguments["keys"]), out=arguments["keys"])
            if name == "rulebook.mark_cells":
                arguments["counts"][0] = arguments["rows"]
            if kernel.hash not in self.found:
                assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
                self.found[kernel.hash] = Compiled(
                    name=name,
                    precision=self.precision,
                    shared=kernel.metadata.shared,
                    product="tt.dot" in kernel.asm["ttir"],
                    tensor_cores=bool(re.search(r"\b(wg)?mma\.|\bv_mfma", assembly)),
                    atomics="tt.atomic" in kernel.asm["ttir"],
                )
            return Launchable(kernel.hash, lambda values: compile_only(True, **arguments | values), parameters, self)

        return compile_only

    def compile(self, chosen, precision):
        """The variants that these cases add."""
        self.precision, known = precision, len(self.found)
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        for case in chosen:
            case.run("triton", CPU, "float32" if precision == "tf32" else precision)
        return list(self.found.values())[known:]


def faults(compiler, card, every_branch):
    for precision in ("float16", "bfloat16", "tf32", "float32"):
        compiler.compile(cases.widest(16), precision)
        yield from (f"a new size compiles {kernel}" for kernel in compiler.compile(cases.widest(21), precision))
    chosen = cases.CASES.values() if every_branch else [cases.CASES[name] for name in cases.ONE_OF_EACH]
    compiler.compile(chosen, "float16")
    compiler.compile([cases.CASES[name] for name in cases.ONE_OF_EACH], "bfloat16")

    if not card.startswith("gfx") and not compiler.relaunches:
        yield "no launch went straight to its compiled code"
    kernels = compiler.found.values()
    yield from (f"nothing launches {name}" for name in declared().keys() - {kernel.name for kernel in kernels})
    for kernel in kernels:
        if kernel.shared > SHARED_KIB[card] << 10:
            yield f"{kernel} needs more than {SHARED_KIB[card]} KiB of shared memory"
        if kernel.atomics and kernel.name not in WITH_ATOMICS:
            yield f"{kernel} uses atomics"
        # Triton leaves the tensor cores of sm_75 unused, and those of AMD's cards multiply float32 exactly.
        expected = card != "sm_75" and (card.startswith("gfx") or kernel.precision != "float32")
        if kernel.product and kernel.tensor_cores != expected:
            yield f"{kernel} should {'' if expected else 'not '}use tensor cores"


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu.ahead_of_time", description=__doc__)
    parser.add_argument("card", choices=SHARED_KIB)
    parser.add_argument("--every-branch", action="store_true", help="compile all the cases of the other tests too")
    arguments = parser.parse_args()
    compiler = Compiler(arguments.card)
    if found := list(faults(compiler, arguments.card, arguments.every_branch)):
        sys.exit("\n".join(found))
    most = max(kernel.shared for kernel in compiler.found.values())
    print(f"{len(compiler.found)} variants, at most {most >> 10} of {SHARED_KIB[arguments.card]} KiB")


if __name__ == "__main__":
    main()
