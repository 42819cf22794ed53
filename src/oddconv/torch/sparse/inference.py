"""A convolution, a batch norm in eval mode and a ReLU as one kernel, with what a layer keeps to start it quickly."""

import copy
import operator
from collections.abc import Hashable
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from oddconv.dispatch.binding import Operands
from oddconv.ops.spread import spreads
from oddconv.torch.engine import private
from oddconv.torch.engine.shortcut import Shortcut
from oddconv.torch.sparse import custom_ops, every_row
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.geometry import Layer, layer_of
from oddconv.torch.sparse.layer import Convolving, by_tap, check_input, step
from oddconv.torch.sparse.options import Activation

_settings = operator.attrgetter(
    "subm", "transposed", "inverse", "kernel_size", "stride", "padding", "dilation", "output_padding", "indice_key"
)


class Fusable(Convolving, Protocol):
    """One of our own convolution modules."""

    transposed: bool


def may_fuse() -> bool:
    """Whether nothing is recording the separate calls: no autograd, no tracer, no hook on all modules."""
    if is_compiling() or torch.is_grad_enabled() or private.tracing():
        return False
    return not (private.transformed() or private.all_are_hooked())


def is_fusable(module: Fusable) -> bool:
    if module.conv1x1 or (module.transposed and spreads(layer_of(module).geometry)):
        return False
    return module.act_type is Activation.None_ or module.act_type.name == "None_"  # spconv has an enum of its own


class Inference:
    """Clients may assign to a layer between any two calls, so all that is kept is checked. None of it is pickled."""

    def __init__(self) -> None:
        self._shortcut = Shortcut(custom_ops.sparse_conv_inference)
        self._layer: tuple[object, Layer] | None = None
        self._view: tuple[Hashable, Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def _layer_of(self, module: Fusable) -> Layer:
        settings, kept = _settings(module), self._layer
        if kept is None or kept[0] != settings or private.buffers(cast(nn.Module, module)):
            kept = self._layer = (*map(copy.copy, settings[:-1]), settings[-1]), layer_of(module)
        return kept[1]

    def _by_tap(self, weight: Tensor) -> Tensor:
        """A kept view would keep the memory of a weight that has moved, so none is kept of a GPU's."""
        if type(weight) is not nn.Parameter or not weight.is_contiguous():
            self._view = None
            return by_tap(weight)
        shape = weight.shape
        if not weight.is_cpu:
            self._view, size = None, shape[1:].numel()
            return weight.as_strided((size // shape[-1], shape[-1], shape[0]), (shape[-1], 1, size))
        mark, kept = (weight.data_ptr(), shape, weight.dtype), self._view
        if kept is None or kept[0] != mark:
            kept = self._view = mark, by_tap(weight.detach())
        return kept[1]

    def run(self, module: Fusable, x: SparseConvTensor, norm: nn.BatchNorm1d | None, relu: bool) -> SparseConvTensor:
        layer = self._layer_of(module)
        check_input(layer, x, module.in_channels)
        table, repeats, sites, indice_dict = step(layer, x)
        weight, bias = private.tensors(cast(nn.Module, module), "weight", "bias")
        operands: Operands = {"features": x.features, "weight": self._by_tap(weight), "table": table}
        if bias is not None:
            operands["bias"] = bias
        if norm is not None:
            operands["mean"], operands["variance"] = private.tensors(norm, "running_mean", "running_var")
            scale, shift = private.tensors(norm, "weight", "bias")
            if scale is not None:
                operands["scale"] = scale
            if shift is not None:
                operands["shift"] = shift
        attributes = {"relu": relu, "eps": 0.0 if norm is None else norm.eps}
        if repeats is None:
            tensors = [*operands.values()]
            tensors[2] = table.array
            features = self._shortcut(operands, tensors, attributes)
        else:
            features = every_row.call(custom_ops.sparse_conv_inference, operands, attributes, repeats)
        return x._unchecked(features, sites.indices, sites.size, sites.batch, indice_dict, sites)
