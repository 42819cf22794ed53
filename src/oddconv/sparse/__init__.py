"""Sparse tensors in NumPy, with PaddlePaddle's conventions: COO and CSR, convolution, pooling and voxels."""

from oddconv.sparse.construct import (
    coo_tensor,
    coo_tensor_grad,
    csr_tensor,
    csr_tensor_grad,
    indices,
    indices_grad,
    values,
    values_grad,
)
from oddconv.sparse.convert import (
    coalesce,
    coalesce_grad,
    from_dense,
    from_dense_grad,
    to_coo,
    to_coo_grad,
    to_csr,
    to_csr_grad,
    to_dense,
    to_dense_grad,
)
from oddconv.sparse.convolution import (
    conv,
    conv3d,
    conv3d_grad,
    conv_grad,
    conv_transpose,
    conv_transpose_grad,
    inverse_conv,
    inverse_conv_grad,
)
from oddconv.sparse.elementwise import add, add_grad, relu, relu_grad
from oddconv.sparse.layer import rulebook
from oddconv.sparse.norm import batch_norm, batch_norm_grad
from oddconv.sparse.pooling import avg_pool, avg_pool_grad, max_pool, max_pool_grad
from oddconv.sparse.scipy_exchange import from_scipy, to_scipy
from oddconv.sparse.tensor import CooTensor, CsrTensor
from oddconv.sparse.voxels import voxelize, voxelize_grad

__all__ = [
    "CooTensor",
    "CsrTensor",
    "add",
    "add_grad",
    "avg_pool",
    "avg_pool_grad",
    "batch_norm",
    "batch_norm_grad",
    "coalesce",
    "coalesce_grad",
    "conv",
    "conv3d",
    "conv3d_grad",
    "conv_grad",
    "conv_transpose",
    "conv_transpose_grad",
    "coo_tensor",
    "coo_tensor_grad",
    "csr_tensor",
    "csr_tensor_grad",
    "from_dense",
    "from_dense_grad",
    "from_scipy",
    "indices",
    "indices_grad",
    "inverse_conv",
    "inverse_conv_grad",
    "max_pool",
    "max_pool_grad",
    "relu",
    "relu_grad",
    "rulebook",
    "to_coo",
    "to_coo_grad",
    "to_csr",
    "to_csr_grad",
    "to_dense",
    "to_dense_grad",
    "to_scipy",
    "values",
    "values_grad",
    "voxelize",
    "voxelize_grad",
]
