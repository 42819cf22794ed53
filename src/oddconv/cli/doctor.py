"""`oddconv doctor`: what this machine offers, and whether every kernel is right on it."""

import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import oddconv
from oddconv.base.checks import Array
from oddconv.cli.terminal import describe, print_table
from oddconv.dispatch.options import container_quota, thread_count
from oddconv.kernels import disk
from oddconv.kernels.cases import Case, tuned_kernels, usual_cases

_TOLERANCE = 1e-4  # of the largest value: far above float32's rounding here, and far below any wrong term
_CORE = ("numpy", "numba", "onnx", "onnx-ir", "onnxruntime")
_EXTRAS = {
    "torch": ("torch", "triton"),
    "clouds": ("laspy", "lazrs", "python-neo-lzf"),
    "plot": ("matplotlib",),
    "ray": ("ray",),
}


def doctor(
    warm: Annotated[
        bool, typer.Option("--warm", help="Compile the float32 kernels, narrow and wide, as for an image.")
    ] = False,
) -> None:
    """Describe this machine, and check every kernel against its reference."""
    from oddconv.kernels.cpu.runtime import machine

    host = machine.host()
    folder = disk.folder()
    gpu, usable = _gpu()
    writable = folder is not None and _can_write(folder)
    facts = {
        "oddconv": f"{oddconv.__version__} on Python {platform.python_version()}, {platform.platform()}",
        "processor": machine.processor(),
        "vectors": f"{machine.instruction_set()}, {host.vector_bytes * 8} bits, {host.registers} registers",
        "caches": f"L1 {host.l1_bytes >> 10} KiB, L2 {host.l2_bytes >> 10} KiB",
        "threads": _threads(),
        "GPU": gpu,
        "cache folder": f"{folder}{'' if writable else ' (not writable: each process compiles what it lacks)'}",
        "core": _versions(_CORE),
        **{f"extra {name}": _versions(packages) for name, packages in _EXTRAS.items()},
    }
    print(*(f"{name:<14}{value}" for name, value in facts.items()), "", sep="\n", flush=True)
    if warm and not writable:
        raise ValueError(f"--warm needs a cache folder that it can write, not {folder}; set ODDCONV_CACHE_DIR")
    lanes = host.vector_bytes // 4
    widths = [4 << n for n in range((lanes * host.registers // 32).bit_length())] if warm else [4 * lanes]
    rows = [*_checked("cpu", widths), *(_checked("gpu", [32]) if usable else ())]
    print_table(["operator", "device", "kernel", "result"], rows)
    if any(row[-1].startswith("FAILED") for row in rows):
        raise typer.Exit(1)


def _versions(packages: Iterable[str]) -> str:
    def version(package: str) -> str:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return "not installed"

    return ", ".join(f"{package} {version(package)}" for package in packages)


def _threads() -> str:
    """The report's line on thread counts. It warns if PyTorch's count exceeds the container's quota."""
    if importlib.util.find_spec("torch") is None:
        return str(thread_count())
    import torch

    team = torch.get_num_threads()
    quota = container_quota()
    counts = f"{thread_count()} for arrays, {thread_count(team)} for tensors"
    if team <= quota:
        return counts
    return (
        f"{counts} (warning: PyTorch runs {team} threads, but the container's quota is {quota}, so they will be "
        f"throttled; set OMP_NUM_THREADS={quota})"
    )


def _can_write(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK)


def _gpu() -> tuple[str, bool]:
    """A description, and whether there is a device to check."""
    if importlib.util.find_spec("torch") is None:
        return "not looked for: GPUs are reached through PyTorch, which is not installed", False
    import torch

    if not torch.cuda.is_available():
        return "none that PyTorch can use, so Triton is not needed", False
    from oddconv.kernels.gpu import device

    obstacle = device.obstacle(device.target_of(device.current()))
    verdict = "Triton starts" if obstacle is None else f"plain PyTorch runs instead of Triton: {obstacle}"
    return f"{torch.cuda.get_device_name()}; {verdict}", True


def _checked(device: str, widths: list[int]) -> Iterator[list[str]]:
    """A row for each kernel that accepts some usual case."""
    for operator, kernel in tuned_kernels(device):
        cases = [case for case in usual_cases(operator, widths) if case.suits(kernel)]
        verdicts = [_verdict(case, kernel.name, device) for case in cases]
        if verdicts:
            yield [operator.name, device, kernel.name, next((text for text in verdicts if text != "ok"), "ok")]


def _verdict(case: Case, kernel: str, device: str) -> str:
    """Run one case on one kernel, and return "ok" or the failure's text."""
    try:
        result = case.run(kernel) if device == "cpu" else _on_gpu(case, kernel)
    except Exception as error:  # a compiler may fail in any way, and the other kernels still get their turn
        return (kernel == "triton" and _gave_way(case)) or f"FAILED: {describe(error)}"
    agree = all(_agrees(result[name], expected) for name, expected in case.answer().items())
    return "ok" if agree else "FAILED: differs from the reference"


def _agrees(result: Array, expected: Array) -> bool:
    if expected.dtype.kind != "f":
        return bool(np.array_equal(result, expected))
    allowed = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(result.shape == expected.shape and np.allclose(result, expected, rtol=0, atol=allowed))


def _gave_way(case: Case) -> str | None:
    """The verdict on a Triton kernel that was replaced by the fallback, or None. Only a wrong result is a failure."""
    from oddconv.kernels.gpu import device, failures

    verdict = failures.verdict(device.current(), case.operator.name, case.problem.spec)
    return verdict and f"{'FAILED, so ' if verdict.wrong else ''}plain PyTorch runs instead: {verdict.reason}"


def _on_gpu(case: Case, kernel: str) -> dict[str, Array]:
    import torch

    from oddconv.kernels.gpu import device
    from oddconv.torch.engine.bridge import TensorCaller

    place = device.current()
    tensors = {name: torch.tensor(x.copy("K"), device=place) for name, x in case.operands.items() if x is not None}
    return {name: x.numpy(force=True) for name, x in case._replace(operands=tensors).run(kernel, TensorCaller).items()}
