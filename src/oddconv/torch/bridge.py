"""From tensors to a kernel and back.

CPU tensors reach the CPU kernels as NumPy views, on PyTorch's own threads. All others go to the GPU kernels.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from oddconv.dispatch import plan
from oddconv.dispatch.options import hosted
from oddconv.kernels.keys import Key
from oddconv.ops.checks import ITEMSIZE, Array
from oddconv.ops.memory import check_fits


def on_host(tensor: Tensor) -> bool:
    """Whether the CPU kernels serve this tensor. Only then can its values be read without a synchronisation."""
    return tensor.is_cpu


def run(key: Key, problem: Any, **operands: Any) -> Any:
    """Run a kernel on tensors. Its result is a tensor, or a dict or tuple of them; bfloat16 may come back wider."""
    for operand in operands.values():
        if isinstance(operand, Tensor) and not on_host(operand):
            from oddconv.kernels import gpu

            return gpu.run(key, problem, **operands)
    if problem.dtype == "bfloat16":
        problem = dataclasses.replace(problem, dtype="float32")
    if hasattr(problem, "out_shape"):
        check_fits("the output", problem.out_shape, ITEMSIZE[problem.dtype])
    arrays: dict[str, Any] = {name: as_array(x) if isinstance(x, Tensor) else x for name, x in operands.items()}
    with hosted(torch.get_num_threads()):
        result = plan.run(key, problem, **arrays)
    if isinstance(result, dict):
        return {name: torch.from_numpy(array) for name, array in result.items()}
    return tuple(map(torch.from_numpy, result)) if isinstance(result, tuple) else torch.from_numpy(result)


def as_array(tensor: Tensor) -> Array:
    """A view of a CPU tensor. NumPy has no bfloat16, so that is copied to float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
