"""What Arm boards have and a PC seldom does: cores of two sizes, shared caches, and other OpenMP runtimes."""

import ctypes
import subprocess

import pytest

from oddconv.kernels.cpu.runtime import openmp
from oddconv.kernels.cpu.runtime.machine import INSTRUCTION_SETS, with_caches

NEON = INSTRUCTION_SETS["NEON"]


def describe(root, number, l1, l2, sharing, capacity=None, siblings=None):
    """Write one processor as Linux does. Sizes are in KiB, and sets of processors are masks."""
    own = siblings or f"{1 << number:x}"
    files = {"topology/thread_siblings": own, "cpu_capacity": capacity}
    caches = [(1, "Data", l1, own), (1, "Instruction", 48, own), (2, "Unified", l2, sharing)]
    for index, (level, kind, size, shared) in enumerate(caches):
        fields = {"level": level, "type": kind, "size": size and f"{size}K", "shared_cpu_map": shared}
        files |= {f"cache/index{index}/{name}": value for name, value in fields.items()}
    for name, value in files.items():
        if value is not None:
            path = root / f"cpu{number}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")


def caches(root, processors):
    found = with_caches(NEON, processors, root)
    return found.l1_bytes >> 10, found.l2_bytes >> 10


def test_tiles_are_for_the_biggest_core_that_the_process_may_use(tmp_path):
    for number in range(4):
        describe(tmp_path, number, 32, 128, f"{1 << number:x}", capacity=414)
        describe(tmp_path, 4 + number, 64, 1024, f"{16 << number:x}", capacity=1024)
    assert caches(tmp_path, range(8)) == (64, 1024)
    assert caches(tmp_path, {1, 2}) == (32, 128)


def test_a_shared_cache_is_divided_among_its_cores(tmp_path):
    describe(tmp_path, 0, 32, 1024, "0f")
    assert caches(tmp_path, {0}) == (32, 256)


def test_hyper_threads_are_one_core(tmp_path):
    describe(tmp_path, 0, 48, 2048, "00000001,00000001", siblings="00000001,00000001")
    assert caches(tmp_path, {0}) == (48, 2048)


def test_sizes_that_linux_does_not_know_keep_their_defaults(tmp_path):
    assert with_caches(NEON, {0}, tmp_path) == NEON
    describe(tmp_path, 0, None, None, "0f")
    assert with_caches(NEON, {0}, tmp_path) == NEON


GNU = "void GOMP_parallel(void) {} int omp_get_thread_num(void) { return 7; }"
LLVM = GNU + " void __kmpc_fork_call(void) {}"


def library(folder, name, code, *linked):
    path = folder / f"lib{name}.so"
    command = ["gcc", "-shared", "-fPIC", "-o", path, "-Wl,--no-as-needed", *linked, "-x", "c", "-"]
    subprocess.run(command, input=code, text=True, check=True)
    return str(path)


def test_openmp_is_found_by_its_functions_and_thread_numbers_come_from_the_same_runtime(tmp_path):
    other = library(tmp_path, "other", "int omp_get_thread_num(void) { return 1; }")
    user = library(tmp_path, "user", "", other, library(tmp_path, "renamed-1a2b", GNU))
    assert ctypes.CFUNCTYPE(ctypes.c_int)(openmp.linked_to(user).thread_number)() == 7
    assert openmp.linked_to(other) is None


@pytest.mark.parametrize(("code", "usable"), [(GNU, False), (LLVM, True)], ids=["GNU", "LLVM"])
def test_without_proc_only_a_runtime_that_survives_a_fork_is_used(tmp_path, monkeypatch, code, usable):
    monkeypatch.setattr(openmp, "_STATUS", tmp_path / "absent")
    assert (openmp.linked_to(library(tmp_path, "runtime", code)) is not None) == usable
