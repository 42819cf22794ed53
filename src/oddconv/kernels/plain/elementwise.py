"""ReLU and addition on the rows of sparse tensors."""

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.grouping import Groups, merge_sites, summing_dtype
from oddconv.kernels.plain.function import serves
from oddconv.ops.tensor import TensorProblem


@serves("relu_coo", "relu_csr")
def relu(p: TensorProblem, features: Array) -> Array:
    return np.asarray(np.maximum(features, features.dtype.type(0)))


@serves("relu_coo_grad", "relu_csr_grad")
def relu_grad(p: TensorProblem, grad: Array, features: Array) -> Array:
    return masked(grad, features > 0)


def masked(values: Array, keep: Array) -> Array:
    """`np.where(keep, values, 0)` without a branch to mispredict. Multiplying the bits also clears a NaN."""
    if values.itemsize > 8:
        return np.where(keep, values, 0)
    return np.asarray(values.view(f"u{values.itemsize}") * keep).view(values.dtype)


@serves("add_coo_coo", "add_csr_csr")
def add(p: TensorProblem, x: Array, y: Array, groups: Groups | None) -> Array:
    """`groups` merges the rows of x followed by those of y; it is None where both have the same sites."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(x + y) if groups is None else groups.sum(np.concatenate([x, y]))


@serves("add_coo_coo_grad", "add_csr_csr_grad")
def add_grad(p: TensorProblem, grad: Array, groups: Groups | None, wrt: frozenset[str]) -> dict[str, Array]:
    if groups is None:
        return {name: grad.copy() for name in wrt}
    rows = {"x": groups.of_row[: p.rows], "y": groups.of_row[p.rows :]}
    return {name: grad.take(rows[name], axis=0) for name in wrt}


@serves("add_coo_dense", "add_csr_dense")
def add_dense(p: TensorProblem, coords: Array, x: Array, y: Array) -> Array:
    """`y` has the tensor's number of axes, and broadcasts to its shape."""
    cells = tuple(0 if size == 1 else axis for axis, size in zip(coords.T, y.shape, strict=False))
    with np.errstate(invalid="ignore", over="ignore"):
        if x.dtype.kind in "fc":  # in the wider dtype, so that only the sum is rounded
            return np.asarray(np.add(x, y[cells], out=np.empty_like(x)))
        return np.asarray(np.add(x, y[cells], dtype=x.dtype))


@serves("add_coo_dense_grad", "add_csr_dense_grad")
def add_dense_grad(
    p: TensorProblem, grad: Array, coords: Array, y_shape: Shape, wrt: frozenset[str]
) -> dict[str, Array]:
    grads = {"x": grad.copy()} if "x" in wrt else {}
    if "y" in wrt:
        grid = y_shape[: p.sparse_dim]
        row_shape = y_shape[p.sparse_dim :]
        broadcast = tuple(axis + 1 for axis, size in enumerate(row_shape) if size == 1)
        grads["y"] = np.zeros(y_shape, grad.dtype)
        if set(grid) == {1}:  # a bias: one long sum, which float32 would let drift
            grads["y"][...] = grad.sum((0, *broadcast), np.promote_types(grad.dtype, np.float64), keepdims=True)[0]
        else:
            cells, groups = merge_sites(coords * (np.array(grid) > 1), grid)
            grads["y"][tuple(cells.T)] = groups.sum(grad.sum(broadcast, summing_dtype(grad.dtype), keepdims=True))
    return grads
