"""Depthwise transposed convolution on a CPU. Each contender runs in the memory order that suits it best."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import oddconv.torch
from benchmarks import runtimes
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race
from benchmarks.workloads import OTHER_TRANSPOSED, TRANSPOSED, Transposed

ORDERS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


def in_pytorch(
    shape: Transposed, tensors: list[Tensor], order: str, backward: bool, tolerance: float = 1e-4
) -> dict[str, Call]:
    leaves = [x.contiguous(memory_format=ORDERS[order]).detach().requires_grad_(backward) for x in tensors]
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: partial(oddconv.torch.depthwise_conv_transpose2d, **shape.window),
        "PyTorch": partial(torch.conv_transpose2d, groups=shape.channels, **shape.window),
    }
    grad = torch.randn_like(functions[OURS](*leaves))

    def step(function: Callable[..., Tensor]) -> Any:
        return torch.autograd.grad(function(*leaves), leaves, grad) if backward else function(*leaves)

    check(*map(step, functions.values()), tolerance)
    return {name: partial(step, function) for name, function in functions.items()}


def _models(shape: Transposed) -> dict[str, Call]:
    operands = dict(zip(("x", "weight"), (x.numpy() for x in shape.tensors()), strict=True))
    window = {"strides": [shape.stride] * 2, "pads": [shape.stride // 2] * 4, "group": shape.channels}
    return runtimes.contenders(runtimes.one_node("ConvTranspose", operands, ("weight",), **window), operands)


def _best_order(shape: Transposed, backward: bool, others: dict[str, Call]) -> dict[str, float]:
    ways = {f"{name}/model": call for name, call in others.items()}
    for order in ORDERS:
        ways |= {f"{name}/{order}": call for name, call in in_pytorch(shape, shape.tensors(), order, backward).items()}
    best: dict[str, float] = {}
    for way, seconds in race(ways).items():
        name = way.partition("/")[0]
        best[name] = min(seconds, best.get(name, seconds))
    return best


def run() -> Iterator[Table]:
    forward, both = Table("Transposed forward", 1.5), Table("Transposed forward and backward", 3)
    by_order = Table("Transposed in PyTorch, in one memory order")
    for shape in TRANSPOSED:
        forward.add(str(shape), _best_order(shape, False, _models(shape)))
        both.add(str(shape), _best_order(shape, True, {}))
        for order in ORDERS:
            for passes, backward in (("forward", False), ("both passes", True)):
                by_order.add(f"{shape}, {order}, {passes}", race(in_pytorch(shape, shape.tensors(), order, backward)))
    others = Table("Transposed forward, other shapes")
    for shape in OTHER_TRANSPOSED:
        others.add(str(shape), _best_order(shape, False, _models(shape)))
    yield from (forward, others, both, by_order)
