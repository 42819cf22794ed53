"""Run the benchmarks and print their tables."""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import (
    attention,
    avx2,
    boxes,
    cores,
    deformable,
    detector,
    gpu,
    gpu_host,
    gpu_runner,
    halves,
    limits,
    minkowski,
    native,
    peak,
    points,
    report,
    second,
    sparse,
    tiny,
    transposed,
    workloads,
)
from benchmarks.tables import Facts, Table, summary
from oddconv.dispatch.options import thread_count
from oddconv.kernels.cpu.runtime import machine

_PACKAGES = ["oddconv", "numpy", "numba", "torch", "torchvision", "onnxruntime", "openvino", "spconv", "spconv-triton"]


def _setting(on_gpu: bool) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES + ["triton", "deformops"] * on_gpu:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    instructions = "all but onnxruntime held to AVX2" if avx2.is_held() else machine.instruction_set()
    cpu = f"{machine.processor()}, {instructions}, {thread_count()} threads, float32"
    return f"Measured on {torch.cuda.get_device_name() if on_gpu else cpu}. {', '.join(versions)}."


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="groups of tables, such as deformable, sparse or cores")
    parser.add_argument("--scan", type=Path, help="a street scan in the sensor's frame; by default a simulated one")
    parser.add_argument(
        "--room", type=Path, action="append", default=[], help="an indoor scan; by default a simulated one"
    )
    parser.add_argument("--smart-tree", type=Path, help="a folder with Smart-Tree's weights.npz and inputs.npz")
    parser.add_argument("--avx2", action="store_true", help="hold oddconv and its peers to AVX2")
    parser.add_argument("--gpu", action="store_true", help="time the GPU kernels instead")
    parser.add_argument("--write", action="store_true", help="also write the figures and the chart into docs/")
    arguments = parser.parse_args()
    if arguments.avx2:
        avx2.hold()
    street = workloads.street(arguments.scan)
    rooms = [workloads.room(path) for path in arguments.room]
    groups: dict[str, Callable[[], Iterable[Table | Facts | gpu.Row]]] = {
        "deformable": deformable.run,
        "sparse": lambda: sparse.layers(street, rooms),
        "networks": lambda: sparse.networks(street, rooms, arguments.smart_tree),
        "minkowski": lambda: minkowski.run(rooms or [workloads.simulated_room()]),
        "transposed": transposed.run,
        "attention": attention.run,
        "boxes": boxes.run,
        "points": lambda: points.run(arguments.scan),
        "tiny": tiny.run,
        "detector": detector.run,
        "native": lambda: native.run(street),
        "second": lambda: second.run(arguments.scan),
        "bfloat16": lambda: halves.run(street),
        "cores": lambda: cores.run(street),
        "gpu-host": lambda: gpu_host.run(street),
        "limits": lambda: limits.run(street),
        "peak": lambda: peak.run(street),
    }
    if arguments.gpu:
        if not torch.cuda.is_available():
            parser.error("--gpu needs a CUDA device, and PyTorch sees none")
        groups = {
            "deformable": gpu.deform,
            "sparse": lambda: gpu.sparse_layers(street),
            "transposed": gpu.upsample,
            "minkowski": lambda: gpu.gridless(rooms[0] if rooms else workloads.simulated_room()),
            "attention": gpu.attend,
            "points": gpu.point_operators,
        }
    if unknown := set(arguments.only) - set(groups):
        parser.error(f"choose from {list(groups)}, got {sorted(unknown)}")
    if arguments.write and (arguments.only or arguments.gpu):
        parser.error("--write takes a whole CPU run")
    warnings.filterwarnings("ignore", "oddconv.compat.install")  # the detector turns it on and off
    torch.set_num_threads(thread_count())

    print(setting := _setting(arguments.gpu))
    results: list[Table | Facts] = []
    chosen = (item for name in arguments.only or groups for item in groups[name]())
    for result in gpu_runner.run(list(chosen)) if arguments.gpu else chosen:
        print(f"\n{result}", flush=True)
        results.append(result)
    tables = [result for result in results if isinstance(result, Table)]
    print(f"\n{summary(tables)}")
    if arguments.write:
        report.write(machine.instruction_set(), setting, [summary(tables), *results], tables)


if __name__ == "__main__":
    main()
