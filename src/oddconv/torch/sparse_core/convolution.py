"""`convolve`, which chooses how a sparse convolution runs, for every front end.

| Case | Runs as |
|---|---|
| One tap on the same sites (1x1x1) | A matrix product; on a CPU the fused kernel, if there is a norm |
| A large kernel that equals the stride | A list of pairs, in `tilings`, unless a graph is being compiled |
| ONNX export | A `SparseConv` node |
| Gradients, or a compiler | The op `sparse_conv`, which autograd follows |
| Inference | One kernel with the epilogue: a batch norm, a residual and a ReLU |

In the last two cases the rows of a site that repeats are merged, by `every_row`.
"""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from oddconv.dispatch.binding import Operands
from oddconv.ops.table import Rulebook
from oddconv.torch.engine import bridge, private
from oddconv.torch.sparse_core import custom_ops, every_row, export
from oddconv.torch.sparse_core.binding import Binding
from oddconv.torch.sparse_core.every_row import Duplicates
from oddconv.torch.sparse_core.tilings import FullWindows, Patches


class Route(Protocol):
    """A front end's way from a call's input sites to its output sites. It builds only the form that is asked for."""

    may_tile: bool  # False where `tiling` is sure to give None

    def table(self) -> tuple[Rulebook, Duplicates]:
        """The rulebook [taps, outputs], and what is known of input sites that repeat."""

    def tiling(self) -> FullWindows | Patches | None:
        """The pairs without a table, if the windows do not overlap and a table would be wasteful."""

    def out_rows(self) -> int:
        """The number of output sites, once `table` has been called."""


def convolve(
    route: Route,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    binding: Binding | None = None,
    norm: nn.BatchNorm1d | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute `relu(norm(convolution + bias) + residual)`, where each step but the convolution is optional.

    Args:
        route: The sites on both sides.
        features: [inputs, C].
        weight: [taps, C / groups, M], or [C, M] for a layer of one tap that keeps its input's rows.
        bias: [M].
        binding: The layer's own, if `fusion.may_fuse()` holds. The result then has no gradient.
        norm: A batch norm that passes `fusion.is_fixed_norm`. It needs a binding, as do the next two.
        relu: Whether a ReLU comes last.
        residual: [outputs, M], or anything that broadcasts to it.

    Returns:
        The output features, [outputs, M].
    """
    if weight.dim() == 2:
        # Our kernel is quicker only for the epilogue, and only on a CPU. Each row reads itself.
        if norm is None or features.dim() != 2 or not bridge.on_host(features):
            return _finish(functional.linear(features, weight.t(), bias), norm, relu, residual)
        table = Rulebook(torch.arange(len(features), dtype=torch.int32, device=features.device)[None])
        duplicates = None
        by_tap = weight[None]
    elif route.may_tile and not (is_compiling() or export.active()) and (tiling := route.tiling()) is not None:
        return _finish(tiling.convolve(features, weight, bias), norm, relu, residual)
    else:
        table, duplicates = route.table()
        by_tap = weight

    operands: Operands = {"features": features, "weight": by_tap, "table": table}
    if binding is None:
        if export.active():
            return export.sparse_conv(features, weight, table.array, bias, route.out_rows())
        operands["bias"] = bias
        return every_row.call(custom_ops.sparse_conv, operands, {}, duplicates)

    if bias is not None:
        operands["bias"] = bias
    if norm is not None:
        operands["mean"], operands["variance"] = private.tensors(norm, "running_mean", "running_var")
        scale, shift = private.tensors(norm, "weight", "bias")
        if scale is not None:
            operands["scale"] = scale
        if shift is not None:
            operands["shift"] = shift
    op = custom_ops.sparse_conv_inference
    if residual is not None:
        operands = op.as_autocast_asks(operands)
        if duplicates is not None or not _kernel_can_add(residual, operands["features"], table, by_tap):
            return _finish(convolve(route, features, weight, bias, binding, norm), None, relu, residual)
        op = custom_ops.sparse_conv_fused
        operands["residual"] = residual
    attributes = {"relu": relu, "eps": 0.0 if norm is None else norm.eps}
    if duplicates is not None:
        return every_row.call(op, operands, attributes, duplicates)
    tensors = [*operands.values()]
    tensors[2] = table.array
    out: Tensor = binding.run(op, operands, tensors, attributes)
    return out


def _kernel_can_add(residual: Tensor, features: Tensor, table: Rulebook, weight: Tensor) -> bool:
    """Whether a residual has the output's shape, dtype and device."""
    shape = table.array.shape[1], weight.shape[2]
    return residual.shape == shape and residual.dtype == features.dtype and residual.device == features.device


def _finish(out: Tensor, norm: nn.BatchNorm1d | None, relu: bool, residual: Tensor | None) -> Tensor:
    """Apply the epilogue step by step, to a result that nobody else holds."""
    if norm is not None:
        out = norm(out)
    if residual is not None:
        out.add_(residual)
    return out.relu_() if relu else out
