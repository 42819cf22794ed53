"""Batch normalisation over a sparse tensor's stored rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, expect_shape, float_dtype, wanted
from oddconv.base.grouping import summing_dtype
from oddconv.kernels.plain.rows import run_row
from oddconv.ops.batch_norm import BatchNormProblem
from oddconv.sparse.tensor import CooTensor, SparseTensor, grad_rows, real, row_for


class BatchNormResult(NamedTuple):
    y: CooTensor
    mean_out: Array  # the stored statistics after this batch
    variance_out: Array
    saved_mean: Array  # the mean that was subtracted
    saved_variance: Array  # 1 / sqrt(variance + epsilon), as in PaddlePaddle
    reserve_space: Array  # [n, C], where the fused ReLU let a value through; otherwise empty


class BatchNormGrads(NamedTuple):
    """A gradient for each trainable input; None where it was not asked for."""

    x: CooTensor | None = None
    scale: Array | None = None
    bias: Array | None = None


def _describe(x: CooTensor, vectors: dict[str, ArrayLike], **attrs: Any) -> tuple[BatchNormProblem, dict[str, Array]]:
    """The validated problem, and the per-channel operands in the dtype of the computation."""
    problem = BatchNormProblem.of(x.values.shape, dtype=float_dtype(x=x.values), **attrs)
    operands = {}
    for name, vector in vectors.items():
        operands[name] = real(name, vector).astype(summing_dtype(x.dtype), copy=False)
        expect_shape(name, operands[name].shape, (problem.channels,), "one value per channel")
    if (operands["variance"] < 0).any():
        raise ValueError(f"variance must not be negative, got {operands['variance'].min()}")
    return problem, operands


def batch_norm(
    x: CooTensor,
    *,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    fuse_with_relu: bool = False,
) -> BatchNormResult:
    """Normalise each channel over the stored rows, with PaddlePaddle's conventions. No input is written to.

    `mean` and `variance` are used if `use_global_stats or (is_test and not trainable_statistics)`. Otherwise
    the rows' own are, and the results hold `momentum * stored + (1 - momentum) * own`, the variance biased.

    `x` has values [n, C], and `scale`, `bias`, `mean` and `variance` are [C]. `fuse_with_relu` applies a ReLU too. The
    result's `y` is the normalised tensor, and `mean_out` and `variance_out` are the new running statistics.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 1]], [[1.0], [3.0]])
    >>> channel = {"scale": [1.0], "bias": [0.0], "mean": [0.0], "variance": [1.0]}
    >>> sparse.batch_norm(x, **channel).y.values.round(3).tolist()
    [[-1.0], [1.0]]
    """
    row = row_for("sparse_batch_norm", x=x)
    problem, operands = _describe(
        x,
        {"scale": scale, "bias": bias, "mean": mean, "variance": variance},
        momentum=momentum,
        epsilon=epsilon,
        data_layout=data_layout,
        is_test=is_test,
        use_global_stats=use_global_stats,
        trainable_statistics=trainable_statistics,
        fuse_with_relu=fuse_with_relu,
    )
    y, *others = run_row(row, problem, features=x.values, **operands)
    return BatchNormResult(x._holding(y), *others)


def batch_norm_grad(
    grad: SparseTensor | ArrayLike,
    x: CooTensor,
    *,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    fuse_with_relu: bool = False,
    wrt: str | Iterable[str] | None = None,
) -> BatchNormGrads:
    """The gradients of `batch_norm`'s `x`, `scale` [C] and `bias` [C].

    `grad` is the gradient of `y`: a sparse tensor, or an array [n, C]. `wrt` names the inputs whose gradients are
    wanted, by default all; the others are None.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 1]], [[1.0], [3.0]])
    >>> channel = {"scale": [1.0], "bias": [0.0], "mean": [0.0], "variance": [1.0]}
    >>> sparse.batch_norm_grad([[1.0], [1.0]], x, **channel).bias.tolist()
    [2.0]
    """
    row = row_for("sparse_batch_norm_grad", x=x)
    problem, operands = _describe(
        x,
        {"scale": scale, "bias": bias, "mean": mean, "variance": variance},
        momentum=momentum,
        epsilon=epsilon,
        data_layout=data_layout,
        is_test=is_test,
        use_global_stats=use_global_stats,
        trainable_statistics=trainable_statistics,
        fuse_with_relu=fuse_with_relu,
    )
    rows = grad_rows(grad, x._sites, x.values.shape[1:])
    names = wanted(wrt, {"x": x, "scale": scale, "bias": bias})
    float_dtype(x=x.values, grad=rows)
    grads = run_row(row, problem, grad=rows, features=x.values, wrt=names, **operands)
    if "x" in grads:
        grads["x"] = x._holding(grads["x"].astype(x.dtype, copy=False))
    for name, vector in {"scale": scale, "bias": bias}.items():
        if name in grads:
            given = np.asarray(vector).dtype
            grads[name] = grads[name].astype(given if given.kind == "f" else operands[name].dtype)
    return BatchNormGrads(**grads)
