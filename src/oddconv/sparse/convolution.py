"""Sparse convolution in one to four spatial axes: submanifold, strided, transposed and inverse."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints, float_dtype, wanted
from oddconv.base.grouping import summing_dtype
from oddconv.kernels.arrays import Arrays, Differentiable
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

    def __init__(
        self,
        kind: Kind,
        x: CooTensor,
        weight: ArrayLike,
        bias: ArrayLike | None,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        output_padding: Ints = 0,
        key: str | None = None,
    ) -> None:
        rank = spatial_rank("sparse_conv3d", x)
        weight = np.asarray(weight)
        if weight.ndim != rank + 2 or not weight.size:
            raise ValueError(
                f"weight must have {rank + 2} non-empty axes (*kernel size, C / groups, M) for x of shape "
                f"{x.shape}, got {weight.shape}"
            )
        self._x = x
        self._weight_shape = weight.shape
        size = weight.shape[:-2]
        self._weight = weight.reshape(-1, *weight.shape[-2:])
        self._bias = None if bias is None else np.asarray(bias)
        float_dtype(x=x.values, weight=weight, bias=self._bias)
        if kind == "inverse":
            self._route = inverse_route(x, size, key)
        else:
            self._route = route(
                x, kind, size, stride=stride, padding=padding, dilation=dilation, output_padding=output_padding, key=key
            )
        self._operands: Arrays = {
            "features": x.values,
            "weight": self._weight,
            "bias": self._bias,
            "table": self._route.table,
        }

    def _spread(self) -> tuple[SparseConvProblem, Arrays]:
        """The layer as it was asked for, and the operands of the layer of one tap that stands for it."""
        features = self._x.values
        weight = self._weight
        bias = self._bias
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
        if self._bias is not None and "bias" in grads:
            by_tap = taps_apart(grads["bias"][None], p.taps, p.groups)[0]
            grads["bias"] = by_tap.sum(0).astype(self._bias.dtype)
        return grads

    def backward(self, grad: SparseTensor | ArrayLike, wrt: str | Iterable[str] | None) -> ConvGrads:
        rows = grad_rows(grad, self._route.sites, self._weight_shape[-1:])
        names = wanted(wrt, {"x": self._x, "weight": self._weight, "bias": self._bias})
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
    """Sparse convolution in one to four spatial axes, strided or submanifold. `conv3d` is the same function.

    Args:
        x: A tensor of shape (N, *size, C), with values [n, C].
        weight: [*kernel size, C / groups, M].
        bias: [M].
        stride: The window's step: one integer, or one for each axis.
        padding: Zeros around the input: one integer, or one for each axis.
        dilation: The spacing of the kernel's taps.
        subm: Whether the layer is submanifold: the result has the sites of `x` in their order, the kernel is centred on
            tap `size // 2`, and stride and padding do not apply.
        key: A name by which an `inverse_conv` finds this layer. Rulebooks are shared by geometry, with or without it.

    Returns:
        A tensor of shape (N, *output size, M). Unless `subm`, it has a site wherever a tap meets one of `x`, in sorted
            order.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.ones((2, 4), "float32"), shape=(1, 4, 4, 4, 4))
    >>> y = sparse.conv(x, np.ones((3, 3, 3, 4, 8), "float32"), subm=True)
    >>> y.shape, y.values[:, 0].tolist()
    ((1, 4, 4, 4, 8), [8.0, 8.0])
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
    """The gradients of `conv`'s `x`, `weight` and `bias`, each in its input's shape.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites. `wrt` names
    the inputs whose gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.ones((2, 4), "float32"), shape=(1, 4, 4, 4, 4))
    >>> grads = sparse.conv_grad(np.ones((2, 8), "float32"), x, np.ones((3, 3, 3, 4, 8), "float32"), subm=True)
    >>> grads.x.values.shape, grads.weight.shape
    ((2, 4), (3, 3, 3, 4, 8))
    """
    kind: Kind = "submanifold" if subm else "strided"
    return _Layer(kind, x, weight, bias, stride=stride, padding=padding, dilation=dilation, key=key).backward(grad, wrt)


conv3d = conv
conv3d_grad = conv_grad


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
    """Sparse transposed (generative) convolution: every tap of every input site makes an output site.

    `x` has shape (N, *size, C), `weight` is [*kernel size, C / groups, M] and `bias` [M]. The result has shape (N,
    *output size, M), sized as by a dense transposed convolution.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.ones((2, 4), "float32"), shape=(1, 4, 4, 4, 4))
    >>> sparse.conv_transpose(x, np.ones((2, 2, 2, 4, 8), "float32"), stride=2)
    CooTensor(shape=(1, 8, 8, 8, 8), nnz=16, dtype=float32)
    """
    layer = _Layer(
        "transposed", x, weight, bias, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    return layer.forward()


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
    """The gradients of `conv_transpose`'s `x`, `weight` and `bias`, each in its input's shape.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites. `wrt` names
    the inputs whose gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.ones((2, 4), "float32"), shape=(1, 4, 4, 4, 4))
    >>> weight = np.ones((2, 2, 2, 4, 8), "float32")
    >>> sparse.conv_transpose_grad(np.ones((16, 8), "float32"), x, weight, stride=2).x.values[:, 0].tolist()
    [64.0, 64.0]
    """
    layer = _Layer(
        "transposed", x, weight, bias, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    return layer.backward(grad, wrt)


def inverse_conv(x: CooTensor, weight: ArrayLike, bias: ArrayLike | None = None, *, key: str) -> CooTensor:
    """The transposed convolution that returns to the input sites of the strided layer named `key`, in their order.

    It is a U-Net's upsampling. `x` has shape (N, *size, C), `bias` is [M], and `weight` is [*kernel size, C / groups,
    M] with that layer's kernel size.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.ones((2, 4), "float32"), shape=(1, 4, 4, 4, 4))
    >>> down = sparse.conv(x, np.ones((2, 2, 2, 4, 8), "float32"), stride=2, key="down")
    >>> up = sparse.inverse_conv(down, np.ones((2, 2, 2, 8, 4), "float32"), key="down")
    >>> down.nnz, up.indices.tolist() == sites
    (1, True)
    """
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
    """The gradients of `inverse_conv`'s `x`, `weight` and `bias`, each in its input's shape.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites. `wrt` names
    the inputs whose gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.ones((2, 4), "float32"), shape=(1, 4, 4, 4, 4))
    >>> down = sparse.conv(x, np.ones((2, 2, 2, 4, 8), "float32"), stride=2, key="down")
    >>> weight = np.ones((2, 2, 2, 8, 4), "float32")
    >>> sparse.inverse_conv_grad(np.ones((2, 4), "float32"), down, weight, key="down").x.values.shape
    (1, 8)
    """
    return _Layer("inverse", x, weight, bias, key=key).backward(grad, wrt)
