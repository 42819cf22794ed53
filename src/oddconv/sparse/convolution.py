"""Sparse convolution in one to four spatial axes: submanifold, strided, transposed and inverse."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints, float_dtype, wanted
from oddconv.base.grouping import summing_dtype
from oddconv.kernels.arrays import Differentiable, arrays
from oddconv.ops.rulebook import Kind
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem
from oddconv.ops.spread import by_group, side_by_side, taps_apart
from oddconv.sparse.layer import inverse_route, route, spatial_rank
from oddconv.sparse.tensor import CooTensor, SparseTensor, grad_rows

_convolution = Differentiable(SPARSE_CONV)


class ConvGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    x: CooTensor | None = None
    weight: Array | None = None
    bias: Array | None = None


class _Layer:
    """A validated call of any kind of convolution."""

    def __init__(self, kind: Kind, x: CooTensor, weight: ArrayLike, bias: ArrayLike | None, **settings: Any) -> None:
        rank, weight = spatial_rank("sparse_conv3d", x), np.asarray(weight)
        if weight.ndim != rank + 2 or not weight.size:
            raise ValueError(
                f"weight must have {rank + 2} non-empty axes (*kernel size, C / groups, M) for x of shape "
                f"{x.shape}, got {weight.shape}"
            )
        self._x, self._weight_shape, size = x, weight.shape, weight.shape[:-2]
        self._operands = arrays(features=x.values, weight=weight.reshape(-1, *weight.shape[-2:]), bias=bias)
        float_dtype(x=x.values, weight=weight, bias=self._operands["bias"])
        self._route = inverse_route(x, size, **settings) if kind == "inverse" else route(x, kind, size, **settings)
        self._operands["table"] = self._route.table

    def _spread(self) -> tuple[SparseConvProblem, dict[str, Any]]:
        """The layer as it was asked for, and the operands of the layer of one tap that stands for it."""
        features, weight, bias = (self._operands[name] for name in ("features", "weight", "bias"))
        bias_shape = None if bias is None else bias.shape
        p = SparseConvProblem.of(features.shape, weight.shape, (len(weight), 0), bias_shape, dtype=features.dtype.name)
        if bias is not None:
            bias = bias.astype(summing_dtype(bias.dtype), copy=False)  # its gradient sums the taps
            bias = by_group(np.broadcast_to(bias, (1, p.taps, p.out_channels)), p.groups)[0]
        return p, {**self._operands, "weight": side_by_side(weight, p.groups), "bias": bias}

    def forward(self) -> CooTensor:
        if self._route.rows is None:
            return self._route.tensor(_convolution(self._operands, {}))
        p, operands = self._spread()
        rows = taps_apart(_convolution(operands, {}), p.taps, p.groups).reshape(-1, p.out_channels)
        return self._route.tensor(rows.take(self._route.rows, 0))

    def _gradients(self, grad: Array, names: list[str]) -> dict[str, Array]:
        if self._route.rows is None:
            return _convolution.backward(grad, self._operands, {}, names)
        p, operands = self._spread()
        rows = np.zeros((p.rows, p.taps, p.out_channels), grad.dtype)
        rows.reshape(-1, p.out_channels)[self._route.rows] = grad
        grads = _convolution.backward(by_group(rows, p.groups), operands, {}, names)
        if "weight" in grads:
            grads["weight"] = taps_apart(grads["weight"][0], p.taps, p.groups).swapaxes(0, 1)
        if "bias" in grads:
            by_tap = taps_apart(grads["bias"][None], p.taps, p.groups)[0]
            grads["bias"] = by_tap.sum(0).astype(self._operands["bias"].dtype)
        return grads

    def backward(self, grad: SparseTensor | ArrayLike, wrt: str | Iterable[str] | None) -> ConvGrads:
        rows = grad_rows(grad, self._route.sites, self._weight_shape[-1:])
        names = wanted(wrt, {"x": self._x, "weight": self._operands["weight"], "bias": self._operands["bias"]})
        grads = self._gradients(rows, ["features" if name == "x" else name for name in names])
        return ConvGrads(
            x=self._x._holding(grads["features"]) if "features" in grads else None,
            weight=grads["weight"].reshape(self._weight_shape) if "weight" in grads else None,
            bias=grads.get("bias"),
        )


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
