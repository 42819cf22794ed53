"""Deformable convolution on a CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision
from torch import Tensor

import oddconv.torch
from benchmarks import runtimes, zeros
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race
from benchmarks.workloads import DEFORMABLE, OTHER_DEFORMABLE, Deformable, target

Functions = dict[str, Callable[..., Tensor]]  # ours, then one peer
FUNCTIONS: Functions = {OURS: oddconv.torch.deform_conv2d, "torchvision": torchvision.ops.deform_conv2d}


def forward(function: Callable[..., Tensor], shape: Deformable, tensors: list[Tensor]) -> Tensor:
    return function(*tensors[:4], stride=(shape.stride,) * 2, padding=(shape.padding,) * 2, mask=tensors[4])


def training_step(function: Callable[..., Tensor], shape: Deformable, tensors: list[Tensor]) -> Call:
    leaves = [x.detach().requires_grad_() for x in tensors]
    torch.manual_seed(0)
    grad = torch.randn_like(forward(FUNCTIONS[OURS], shape, tensors))
    return lambda: torch.autograd.grad(forward(function, shape, leaves), leaves, grad)


def training_steps(
    shape: Deformable, tensors: list[Tensor], tolerance: float = 1e-4, functions: Functions = FUNCTIONS
) -> dict[str, Call]:
    steps = {name: training_step(function, shape, tensors) for name, function in functions.items()}
    # An offset's gradient jumps where a sample crosses a pixel, and torchvision rounds its positions.
    ours, theirs = ([*grads[:1], *grads[2:]] for grads in (step() for step in steps.values()))
    check(ours, theirs, tolerance)
    return steps


def channels_last(tensors: list[Tensor]) -> list[Tensor]:
    return [x.contiguous(memory_format=torch.channels_last) if i in (0, 2) else x for i, x in enumerate(tensors)]


def against_dense(shape: Deformable, tensors: list[Tensor]) -> dict[str, Call]:
    x, _, weight, bias, _ = tensors = channels_last(tensors)
    return {
        OURS: partial(forward, FUNCTIONS[OURS], shape, tensors),
        "dense conv2d": lambda: torch.conv2d(x, weight, bias, shape.stride, shape.padding),
    }


def calls(
    shape: Deformable, tensors: list[Tensor], tolerance: float = 1e-4, functions: Functions = FUNCTIONS
) -> dict[str, Call]:
    check(*(forward(function, shape, tensors) for function in functions.values()), tolerance)
    return {name: partial(forward, function, shape, tensors) for name, function in functions.items()}


def _models(shape: Deformable, tensors: list[Tensor]) -> dict[str, Call]:
    x, offset, weight, bias, mask = (tensor.numpy() for tensor in tensors)
    operands = {"x": x, "weight": weight, "offset": offset, "bias": bias, "mask": mask}
    model = runtimes.one_node(
        "DeformConv", operands, ("weight", "bias"), kernel_shape=[shape.kernel] * 2, strides=[shape.stride] * 2,
        pads=[shape.padding] * 4, group=shape.groups, offset_group=shape.offset_groups,
    )  # fmt: skip
    return runtimes.contenders(model, operands)


def run() -> Iterator[Table]:
    trained = [
        (f"{shape}, {zeros.share(tensors[0]):.0%} zeros", shape, tensors) for shape, tensors in zeros.resnet_layers()
    ]
    drawn = [(f"{shape}, no zeros", shape, shape.tensors()) for shape in DEFORMABLE]
    others = [(f"{shape}, no zeros", shape, shape.tensors()) for shape in OTHER_DEFORMABLE]
    for table, rows, contenders in (
        (Table("Deformable forward, one-node model, trained activations", 2.2), trained, _models),
        (Table("Deformable forward, one-node model, no zeros", 1.6), drawn, _models),
        (Table("Deformable forward, one-node model, other shapes"), others, _models),
        (Table("Deformable forward, channels-last, trained activations", 1, ceiling=True), trained, against_dense),
        (Table("Deformable forward, channels-last, no zeros", ceiling=True), drawn, against_dense),
        (Table("Deformable forward, NCHW function call", 12), drawn, calls),
        (Table("Deformable forward and backward", target(30, avx2=22)), drawn, training_steps),
    ):
        for label, shape, tensors in rows:
            table.add(label, race(contenders(shape, tensors)))
        yield table
