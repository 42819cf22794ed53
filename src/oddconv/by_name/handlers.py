"""One small function for each operator, from PaddlePaddle's arguments to ours.

A handler takes its row, the inputs in the row's order, and the attributes by name, and returns the outputs in
the row's order. It serves the operator's gradient too, whose row has one more input: `*grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oddconv import sparse
from oddconv.base.checks import Ints, Shape, integers, per_axis, shape_of
from oddconv.by_name.limits import check_submanifold, keyed, sparse_padding
from oddconv.dense import deform, transposed, views
from oddconv.kernels.arrays import window
from oddconv.ops.deform import DEFORM
from oddconv.ops.indices import bare
from oddconv.ops.signatures import Signature
from oddconv.sparse.tensor import SparseTensor

Outputs = Sequence[Any]
HANDLERS: dict[str, Callable[..., Outputs]] = {}


def _handles(op: str) -> Callable[[Callable[..., Outputs]], None]:
    """A decorator that registers a handler for an operator and for its `_grad`."""
    return lambda handler: HANDLERS.update({op: handler, f"{op}_grad": handler})


def _padding(paddings: Ints, rank: int) -> Shape:
    """Reorder Paddle's (before, after) for each axis into ours: every beginning, then every end."""
    pads = integers("paddings", paddings)
    return pads[::2] + pads[1::2] if len(pads) == 2 * rank else pads


def _expect_groups(name: str, given: int | None, found: int) -> None:
    if given is not None and given != found:
        raise ValueError(
            f"{name} is {given!r}, but the shapes of the inputs make it {found}; correct it or leave it out"
        )


@_handles("deformable_conv")
def _deformable(
    row: Signature,
    x: Any,
    offset: Any,
    weight: Any,
    mask: Any,
    *grad: Any,
    strides: Ints = 1,
    paddings: Ints = 0,
    dilations: Ints = 1,
    deformable_groups: int | None = None,
    groups: int | None = None,
    im2col_step: int | None = None,  # how Paddle splits a batch, which by definition changes no result
) -> Outputs:
    operands = deform.operands_of(2, x, offset, weight, None, mask)
    attributes = {**window(stride=strides, padding=_padding(paddings, 2), dilation=dilations), "border": "open"}
    problem = DEFORM.problem({name: shape_of(bare(array)) for name, array in operands.items()}, attributes, "float32")
    _expect_groups("groups", groups, problem.groups)
    _expect_groups("deformable_groups", deformable_groups, problem.offset_groups)
    if not grad:
        return [deform.deformable(operands, attributes)]
    grads = deform.deformable.backward(grad[0], operands, attributes, None)
    return [grads.get(name) for name in ("x", "offset", "weight", "mask")]


@_handles("depthwise_conv2d_transpose")
def _transposed(
    row: Signature,
    x: Any,
    weight: Any,
    bias: Any,
    *grad: Any,
    strides: Ints = 1,
    paddings: Ints = 0,
    output_padding: Ints = 0,
    dilations: Ints = 1,
    groups: int | None = None,
) -> Outputs:
    extra = integers("output_padding", output_padding) or 0  # Paddle writes an empty list for none
    if np.ndim(x) == 4:  # the convolution refuses any other
        _expect_groups("groups", groups, np.shape(x)[1])
    functions = transposed.depthwise_conv_transpose2d, transposed.depthwise_conv_transpose2d_grad
    pads = _padding(paddings, 2)
    return _apply(
        *functions, grad, x, weight, bias, stride=strides, padding=pads, output_padding=extra, dilation=dilations
    )


def _apply(
    forward: Callable[..., Any], backward: Callable[..., Any], grad: Outputs, *args: Any, **kwargs: Any
) -> Outputs:
    """The outputs of a function or, given a gradient, of its `_grad`."""
    result = backward(*grad, *args, **kwargs) if grad else forward(*args, **kwargs)
    return result if isinstance(result, tuple) else [result]


@_handles("view_shape")
def _view_shape(row: Signature, x: Any, *grad: Any, dims: Ints) -> Outputs:
    return _apply(views.view_shape, views.view_shape_grad, grad, x, dims)


@_handles("view_dtype")
def _view_dtype(row: Signature, x: Any, *grad: Any, dtype: Any) -> Outputs:
    return _apply(views.view_dtype, views.view_dtype_grad, grad, x, dtype)


@_handles("as_strided")
def _as_strided(row: Signature, x: Any, *grad: Any, dims: Ints, stride: Ints, offset: int = 0) -> Outputs:
    x = np.asarray(x)
    if np.ndim(offset) or integers("offset", offset)[0] % x.itemsize:
        raise ValueError(f"offset counts bytes, so for {x.dtype} it must be a multiple of {x.itemsize}, got {offset!r}")
    return _apply(views.as_strided, views.as_strided_grad, grad, x, dims, stride, offset // x.itemsize)


@_handles("sparse_sparse_coo_tensor")
def _coo_tensor(row: Signature, values: Any, indices: Any, *grad: Any, dense_shape: Ints | None = None) -> Outputs:
    return _apply(sparse.coo_tensor, sparse.coo_tensor_grad, grad, indices, values, dense_shape)


@_handles("sparse_sparse_csr_tensor")
def _csr_tensor(row: Signature, values: Any, crows: Any, cols: Any, *grad: Any, dense_shape: Ints) -> Outputs:
    return _apply(sparse.csr_tensor, sparse.csr_tensor_grad, grad, crows, cols, values, dense_shape)


@_handles("sparse_to_sparse_coo")
def _to_coo(row: Signature, x: Any, *grad: Any, sparse_dim: int | None = None) -> Outputs:
    if not isinstance(x, SparseTensor):
        return _apply(sparse.from_dense, sparse.from_dense_grad, grad, x, sparse_dim)
    if sparse_dim not in (None, x.sparse_dim):
        raise ValueError(f"sparse_dim must be {x.sparse_dim}, all the axes of a CSR tensor, got {sparse_dim!r}")
    return _apply(sparse.to_coo, sparse.to_coo_grad, grad, x)


@_handles("sparse_to_sparse_csr")
def _to_csr(row: Signature, x: Any, *grad: Any) -> Outputs:
    if isinstance(x, SparseTensor):
        return _apply(sparse.to_csr, sparse.to_csr_grad, grad, x)
    return _apply(sparse.from_dense, sparse.from_dense_grad, grad, x, layout="csr")


@_handles("sparse_batch_norm")
def _batch_norm(
    row: Signature, x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *grad: Any, **attrs: Any
) -> Outputs:
    vectors = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    return _apply(sparse.batch_norm, sparse.batch_norm_grad, grad, x, **vectors, **attrs)


@_handles("sparse_conv3d")
def _conv(
    row: Signature,
    x: Any,
    weight: Any,
    *grad: Any,
    paddings: Ints = 0,
    dilations: Ints = 1,
    strides: Ints = 1,
    groups: int | None = None,
    subm: bool = False,
    key: str | None = None,
) -> Outputs:
    shape = np.shape(weight)
    rank = x.sparse_dim - 1
    settings: dict[str, Any] = {"stride": strides, "padding": sparse_padding(paddings, rank), "dilation": dilations}
    if subm and len(shape) == rank + 2:
        check_submanifold(shape[:-2], per_axis("dilations", dilations, rank, 1))
        x = keyed(x, shape[:-2], key) if key and isinstance(key, str) else x
    if len(shape) > 1 and shape[-2]:  # the convolution refuses any other weight
        _expect_groups("groups", groups, x.shape[-1] // shape[-2])
    if grad:
        return sparse.conv_grad(grad[0], x, weight, subm=subm, key=key, **settings)[:2]
    return sparse.conv(x, weight, subm=subm, key=key, **settings), *sparse.rulebook(
        x, shape[:-2], subm=subm, **settings
    )


@_handles("sparse_maxpool")
def _max_pool(
    row: Signature,
    x: Any,
    *grad: Any,
    kernel_sizes: Ints,
    paddings: Ints = 0,
    dilations: Ints = 1,
    strides: Ints | None = None,
) -> Outputs:
    stride = kernel_sizes if strides is None else strides
    settings: dict[str, Any] = {
        "stride": stride,
        "padding": sparse_padding(paddings, x.sparse_dim - 1),
        "dilation": dilations,
    }
    if grad:
        return [sparse.max_pool_grad(grad[0], x, kernel_sizes, **settings)]
    return sparse.max_pool(x, kernel_sizes, **settings), *sparse.rulebook(x, kernel_sizes, **settings)


def _direct(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Outputs]:
    """The handler of a function that takes just the row's inputs, in its order."""

    def handler(row: Signature, *inputs: Any) -> Outputs:
        count = len(row.layouts)
        return _apply(forward, backward, inputs[count:], *inputs[:count])

    return handler


for _name in ("values", "indices", "to_dense", "coalesce", "relu", "add"):
    _handles(f"sparse_{_name}")(_direct(getattr(sparse, _name), getattr(sparse, f"{_name}_grad")))
