"""Building sparse tensors and converting them. `groups` tells which rows share a site."""

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.grouping import Groups, check_inside
from oddconv.kernels.plain.function import serves
from oddconv.ops.tensor import TensorProblem


@serves("sparse_coo_tensor")
def coo_coords(p: TensorProblem, indices: Array) -> Array:
    """The checked coordinates, in memory of their own."""
    coords = indices.copy().T
    check_inside(coords, p.grid)
    return coords


@serves("sparse_csr_tensor")
def csr_coords(p: TensorProblem, crows: Array, cols: Array) -> Array:
    """The checked coordinates, in memory of their own. `crows` is [matrices, rows + 1]."""
    lengths = np.diff(crows)
    lines = np.indices(p.grid[:-1], cols.dtype).reshape(p.sparse_dim - 1, lengths.size)
    coords = np.vstack([lines.repeat(lengths.ravel(), axis=1), cols]).T
    check_inside(coords, p.grid)
    return coords


@serves("values_coo", "values_csr", "csr_to_coo")
def same_features(p: TensorProblem, features: Array) -> Array:
    return features


@serves("sparse_coo_tensor_grad", "sparse_csr_tensor_grad", "values_coo_grad", "values_csr_grad", "csr_to_coo_grad")
def same_grad(p: TensorProblem, grad: Array) -> Array:
    return grad


@serves("indices_coo")
def indices(p: TensorProblem, coords: Array) -> Array:
    return coords.T


@serves("indices_coo_grad")
def indices_grad(p: TensorProblem, features: Array) -> Array:
    """Indices do not depend on the values."""
    return np.zeros_like(features)


@serves("coalesce_coo", "coalesce_csr", "coo_to_csr")
def merge(p: TensorProblem, features: Array, groups: Groups) -> Array:
    return groups.sum(features)


@serves("coalesce_coo_grad", "coalesce_csr_grad", "coo_to_csr_grad")
def merge_grad(p: TensorProblem, grad: Array, groups: Groups) -> Array:
    return grad.take(groups.of_row, axis=0)


@serves("coo_to_dense", "csr_to_dense", "dense_to_coo_grad", "dense_to_csr_grad")
def scatter(p: TensorProblem, coords: Array, features: Array) -> Array:
    """The dense array. Of duplicate sites, the last is kept."""
    if p.channels_first:
        dense = np.moveaxis(np.zeros((p.shape[0], p.shape[-1], *p.shape[1:-1]), features.dtype), 1, -1)
    else:
        dense = np.zeros(p.shape, features.dtype)
    dense[tuple(coords.T)] = features
    return dense


@serves("dense_to_coo", "dense_to_csr", "coo_to_dense_grad", "csr_to_dense_grad")
def gather(p: TensorProblem, coords: Array, dense: Array) -> Array:
    """The rows of a dense array at the sites."""
    return np.asarray(dense[tuple(coords.T)])
