"""The custom ops beneath the sparse layers: rulebooks, and arithmetic on features and a table."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oddconv.kernels import keys
from oddconv.ops.checks import Array
from oddconv.ops.rulebook import Kind, RulebookProblem
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.sparse_pool import SparsePoolProblem
from oddconv.torch import bridge
from oddconv.torch.library import Operator
from oddconv.torch.registration import CustomOp
from oddconv.torch.sparse.options import ConvAlgo as ConvAlgo

sparse_conv = Operator(
    "sparse_conv",
    "Tensor features, Tensor weight, Tensor table, Tensor? bias",
    "",
    SparseConvProblem.of,
    (keys.SPARSE_CONV, keys.SPARSE_CONV_GRAD),
    lowers=True,
)
sparse_pool = Operator(
    "sparse_pool",
    "Tensor features, Tensor table",
    "str mode",
    SparsePoolProblem.of,
    (keys.SPARSE_POOL, keys.SPARSE_POOL_GRAD),
    lowers=False,
)


# Unlike `Window`'s, these two check nothing, so they take the unknown sizes of a traced model. The rulebook checks.
def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation, output_padding, strict=True)
    return [(n - 1) * s - 2 * p + d * (k - 1) + 1 + extra for n, k, s, p, d, extra in axes]


@functools.lru_cache(256)
def _rulebook_problem(kind: Kind, columns: int, dtype: torch.dtype, batch: int, *lists: Any) -> RulebookProblem:
    """The problem without its row count, which changes with every scan."""
    size, target_size, kernel_size, stride, padding, dilation, output_padding = lists
    return RulebookProblem.of(
        kind,
        (0, columns),
        batch,
        size,
        kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        output_padding=output_padding,
        target_size=target_size or None,
        dtype=str(dtype).removeprefix("torch."),
        lenient=True,
    )


def _rulebook(coords: Tensor, targets: Tensor | None, kind: Kind, batch: int, *lists: Any) -> tuple[Tensor, Tensor]:
    """The new sites and the table. An op cannot return its input, so kinds that make no sites give no rows."""
    rows, columns = coords.shape
    problem = _rulebook_problem(kind, columns, coords.dtype, batch, *map(tuple, lists))
    sites, table = bridge.run(keys.RULEBOOK, dataclasses.replace(problem, rows=rows), coords=coords, targets=targets)
    return sites.contiguous() if kind in ("strided", "transposed") else coords.new_empty(0, columns), table.contiguous()


def _fake_rulebook(coords: Tensor, targets: Tensor | None, kind: Kind, batch: int, *lists: Any) -> tuple[Tensor, ...]:
    rows: Any
    new_rows: Any
    if kind in ("strided", "transposed"):
        new_rows = rows = torch.library.get_ctx().new_dynamic_size(min=2)  # BatchNorm1d asks whether it is 0 or 1
    else:
        new_rows, rows = 0, (coords if targets is None else targets).shape[0]
    return coords.new_empty(new_rows, coords.shape[1]), coords.new_empty(math.prod(lists[2]), rows, dtype=torch.int32)


rulebook = CustomOp(
    "rulebook",
    "(Tensor coords, Tensor? targets, str kind, SymInt batch, SymInt[] size, SymInt[] target_size, int[] kernel_size,"
    " int[] stride, int[] padding, int[] dilation, int[] output_padding) -> (Tensor, Tensor)",
    _rulebook,
    _fake_rulebook,
)


def _fused(features: Tensor, weight: Tensor, table: Tensor, bias: Tensor | None, relu: bool, *norm: Any) -> Tensor:
    """Convolution, batch norm by running statistics, and ReLU, with one pass over the output."""
    args = features, weight, table, bias
    problem = dataclasses.replace(sparse_conv.problem(args), relu=relu)
    operands: dict[str, Any] = sparse_conv.operands(args)
    if norm[0] is not None:
        operands.update(_folded(weight, bias, *norm) if bridge.on_host(features) else {"norm": norm})
    out: Tensor = bridge.run(keys.SPARSE_CONV, problem, **operands)
    return out if out.dtype == features.dtype else out.to(features.dtype)


def _folded(weight: Tensor, bias: Tensor | None, *norm: Any) -> dict[str, Array]:
    """The weight and bias of a convolution that includes a batch norm, in at least float32."""
    mean, var, scale, shift, eps = (bridge.as_array(x) if isinstance(x, Tensor) else x for x in norm)
    factor = (1 if scale is None else scale) / np.sqrt(var.astype(np.promote_types(var.dtype, np.float32)) + eps)
    start = (0 if bias is None else bridge.as_array(bias)) * factor - mean * factor
    return {"weight": bridge.as_array(weight) * factor, "bias": start if shift is None else start + shift}


sparse_conv_inference = CustomOp(
    "sparse_conv_inference",
    "(Tensor features, Tensor weight, Tensor table, Tensor? bias, bool relu,"
    " Tensor? mean, Tensor? var, Tensor? scale, Tensor? shift, float eps) -> Tensor",
    _fused,
    lambda features, weight, table, *rest: features.new_empty(table.shape[1], weight.shape[2]),
)
sparse_conv_inference.register_autocast(sparse_conv.autocast)
