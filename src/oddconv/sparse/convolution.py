"""Sparse convolution in one to four spatial axes: submanifold, strided, transposed and inverse."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.kernels.plain.launch import launch
from oddconv.ops.checks import Array, Ints, float_dtype, shape_of, wanted
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import Kind
from oddconv.ops.signatures import signature
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.sparse.layer import inverse_route, route, spatial_rank
from oddconv.sparse.tensor import CooTensor, SparseTensor, grad_rows


class ConvGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: CooTensor | None = None
    weight: Array | None = None
    bias: Array | None = None


class _Layer:
    """A validated call of any kind of convolution."""

    def __init__(self, kind: Kind, x: CooTensor, weight: ArrayLike, bias: ArrayLike | None, **settings: Any) -> None:
        rank = spatial_rank("sparse_conv3d", x)
        self.x, self.weight, self.bias = x, np.asarray(weight), None if bias is None else np.asarray(bias)
        if self.weight.ndim != rank + 2 or not self.weight.size:
            raise ValueError(
                f"weight must have {rank + 2} non-empty axes (*kernel size, C / groups, M) for x of shape "
                f"{x.shape}, got {self.weight.shape}"
            )
        dtype = float_dtype(x=x.values, weight=self.weight, bias=self.bias)
        size = self.weight.shape[:-2]
        self.route = inverse_route(x, size, **settings) if kind == "inverse" else route(x, kind, size, **settings)
        taps, table = self.weight.reshape(-1, *self.weight.shape[-2:]), self.route.table
        self.problem = SparseConvProblem.of(x.values.shape, taps.shape, table.shape, shape_of(self.bias), dtype=dtype)
        self.operands = {"features": x.values, "weight": taps, "table": table}

    def forward(self) -> CooTensor:
        check_fits("the output", self.problem.out_shape, self.x.dtype.itemsize)
        return self.route.tensor(launch(signature("sparse_conv3d"), self.problem, bias=self.bias, **self.operands))

    def backward(self, grad: SparseTensor | ArrayLike, wrt: str | Iterable[str] | None) -> ConvGrads:
        rows = grad_rows(grad, self.route.sites, (self.problem.out_channels,))
        float_dtype(x=self.x.values, grad=rows)
        names = wanted(wrt, {"x": self.x, "weight": self.weight, "bias": self.bias})
        asked = frozenset("features" if name == "x" else name for name in names)
        grads = launch(signature("sparse_conv3d_grad"), self.problem, grad=rows, wrt=asked, **self.operands)
        if "features" in grads:
            grads["x"] = self.x._holding(grads.pop("features"))
        for name, operand in {"weight": self.weight, "bias": self.bias}.items():
            if name in grads and operand is not None:
                grads[name] = grads[name].astype(operand.dtype, copy=False).reshape(operand.shape)
        return ConvGrads(**grads)


def conv(
    x: CooTensor,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    subm: bool = False,
    key: str | None = None,
) -> CooTensor:
    """Convolve `x` (N, *size, C) with `weight` [*kernel size, C / groups, M].

    The result has a site wherever a tap meets one of `x`, in sorted order. With `subm` it has the sites of `x`
    in their order: the kernel is centred on tap `size // 2`, and stride and padding do not apply. Rulebooks
    are shared by geometry, with or without a `key`; an `inverse_conv` finds this layer by it.
    """
    kind: Kind = "submanifold" if subm else "strided"
    return _Layer(kind, x, weight, bias, stride=stride, padding=padding, dilation=dilation, key=key).forward()


def conv_grad(
    grad: SparseTensor | ArrayLike,
    x: CooTensor,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    subm: bool = False,
    key: str | None = None,
    wrt: str | Iterable[str] | None = None,
) -> ConvGrads:
    """The gradients of `conv`'s inputs, given that of its result. `wrt` names those wanted."""
    kind: Kind = "submanifold" if subm else "strided"
    return _Layer(kind, x, weight, bias, stride=stride, padding=padding, dilation=dilation, key=key).backward(grad, wrt)


conv3d, conv3d_grad = conv, conv_grad


def conv_transpose(
    x: CooTensor,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
) -> CooTensor:
    """Transposed convolution with `weight` [*kernel size, C / groups, M]. Every tap of every site makes a site."""
    window = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _Layer("transposed", x, weight, bias, **window).forward()


def conv_transpose_grad(
    grad: SparseTensor | ArrayLike,
    x: CooTensor,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    wrt: str | Iterable[str] | None = None,
) -> ConvGrads:
    """The gradients of `conv_transpose`'s inputs. `wrt` names those wanted."""
    window = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _Layer("transposed", x, weight, bias, **window).backward(grad, wrt)


def inverse_conv(x: CooTensor, weight: ArrayLike, bias: ArrayLike | None = None, *, key: str) -> CooTensor:
    """The transposed convolution that returns to the input sites of the strided layer named `key`, in their order."""
    return _Layer("inverse", x, weight, bias, key=key).forward()


def inverse_conv_grad(
    grad: SparseTensor | ArrayLike,
    x: CooTensor,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    key: str,
    wrt: str | Iterable[str] | None = None,
) -> ConvGrads:
    """The gradients of `inverse_conv`'s inputs. `wrt` names those wanted."""
    return _Layer("inverse", x, weight, bias, key=key).backward(grad, wrt)
