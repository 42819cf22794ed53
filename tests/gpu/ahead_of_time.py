"""Compile what real layers would launch, for a GPU that is not there, and print a JSON report.

    python -m tests.gpu.ahead_of_time 90

Triton's own launcher specialises the arguments, as it would on a device. Only the launch itself is left out.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from oddconv import torch as ours
from oddconv.kernels.gpu import device
from oddconv.torch import bridge, sparse


def layers(dtype, size):
    """Forward and backward through a layer of each kind, narrow and wide."""

    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    for channels, outputs, groups, offset_groups in ((64, 64, 1, 1), (256, 256, 1, 4), (64, 64, 64, 1), (3, 20, 1, 1)):
        x, weight = leaf(2, channels, size, size), leaf(outputs, channels // groups, 3, 3)
        offset, mask = (leaf(2, offset_groups * points, size, size) for points in (18, 9))
        yield ours.deform_conv2d(x, offset, weight, leaf(outputs), padding=1, mask=mask)
    yield ours.deform_aggregate2d(
        leaf(2, 64, size, size), leaf(2, 72, size, size), leaf(2, 36, size, size), 3, padding=1
    )
    for order in (torch.contiguous_format, torch.channels_last):
        x = leaf(2, 64, size, size).contiguous(memory_format=order)
        yield ours.depthwise_conv_transpose2d(x, leaf(64, 1, 4, 4), leaf(64), stride=2, padding=1)
    indices = torch.ones(1, size, size, 2).nonzero().int()
    for channels, outputs in ((4, 16), (128, 256)):
        x = sparse.SparseConvTensor(leaf(len(indices), channels), indices, [size, size, 2], 1)
        yield sparse.SubMConv3d(channels, outputs, 3, dtype=dtype)(x).features
    yield sparse.SparseConv3d(128, 32, 3, 2, 1, dtype=dtype)(x).features
    yield sparse.SparseMaxPool3d(2)(x).features
    yield sparse.SparseAvgPool3d(2)(x).features


def train(dtype, size):
    for out in layers(dtype, size):
        out.backward(torch.zeros_like(out))


def main(capability):
    target, compiled, launch = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = launch(function, *args, **{**options, "warmup": True})
        compiled[kernel.hash] = (f"{function.__module__.rpartition('.')[2]}.{function.__name__}", kernel)

    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run, device.obstacle, bridge.on_host = compile_only, lambda device: None, lambda tensor: False
    report = []
    for name, dtype, precision in (
        ("float16", torch.float16, "ieee"),
        ("bfloat16", torch.bfloat16, "ieee"),
        ("tf32", torch.float32, "tf32"),
        ("float32", torch.float32, "ieee"),
    ):
        torch.backends.cuda.matmul.fp32_precision, known = precision, len(compiled)
        train(dtype, 16)
        torch.use_deterministic_algorithms(dtype == torch.float16)
        train(dtype, 16)
        torch.use_deterministic_algorithms(False)
        first = len(compiled)
        train(dtype, 21)
        report += [
            {
                "kernel": label,
                "dtype": name,
                "shared": kernel.metadata.shared,
                "product": "tt.dot" in kernel.asm["ttir"],
                "tensor_cores": "mma" in kernel.asm["ptx"].replace("comma", ""),
                "atomics": "tt.atomic" in kernel.asm["ttir"],
                "for_a_new_size": index >= first,
            }
            for index, (label, kernel) in list(enumerate(compiled.values()))[known:]
        ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
