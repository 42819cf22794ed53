"""The code that is emitted for NEON, which has no masks: no lane of a vector gets a branch of its own."""

import re
from typing import NamedTuple

import pytest

from oddconv.kernels.cpu.compiler import tasks
from oddconv.kernels.cpu.compiler.native import Floats, Variant
from oddconv.kernels.cpu.simd.vector import load, load_first, store, store_first
from tests.arm.loops import LOOPS, code_of, compiled

BRANCH = re.compile(r"^\t(?:b\.\w+|[ct]bn?z)\t", re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "useful", "most"),
    [
        ("tile product", 24, 36),
        ("deformable blend", 16, 32),
        ("depthwise blend", 20, 42),
        ("sparse listing", 32, 110),
        ("transposed", 64, 210),
        ("attention", 16, 58),
    ],
)
def test_an_inner_loop_is_short_and_has_no_branch_inside(name, useful, most):
    loop = LOOPS[name]
    block = loop.instructions()
    assert loop.count(block) == useful
    assert len(block) <= most
    assert not any(BRANCH.match(f"\t{line}") for line in block[:-1])
    assert not [line for line in block if re.search(r"\bq\d+, \[sp", line)], "a vector is spilled"


@pytest.mark.parametrize("kernel", sorted({loop.kernel for loop in LOOPS.values()}))
def test_no_kernel_asks_llvm_for_a_mask(kernel):
    """LLVM would make each masked load, store or gather a branch for each lane."""
    assert "llvm.masked" not in compiled(kernel).llvm


class Copy(NamedTuple):
    source: Floats
    target: Floats
    length: int


def copy_whole(v, job, index):
    store(job.target, load(v, job.source))


def read_part(v, job, index):
    store(job.target, load_first(v, job.source, job.length))


def write_part(v, job, index):
    store_first(job.target, load(v, job.source), job.length)


def branches(task, lanes):
    source = tasks.source(tasks.Entry(task, Variant(lanes=lanes), Copy, None, ()))
    return len(BRANCH.findall(code_of(source).assembly))


@pytest.mark.parametrize("task", [read_part, write_part])
def test_part_of_a_vector_does_not_take_a_branch_for_each_lane(task):
    """It takes one for each bit of the length. With 32 lanes the two are far apart, however LLVM lays them out."""
    assert 0 < branches(task, 32) - branches(copy_whole, 32) < 16
