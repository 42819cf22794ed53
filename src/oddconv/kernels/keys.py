"""The registry keys of the convolution kernels on a CPU. A GPU's are `key._replace(device="gpu")`.

Operands are those of the reference in the `ops` module named beside each key, passed by name; their float
dtypes may differ from the result's, `problem.dtype`. A `_GRAD` kernel also takes `wrt`, the set of names
whose gradients are wanted, and returns a dict of just those. The gradients of `x` and `features` have the
dtype and memory order that the problem gives; the others may be of a wider dtype.
"""

from oddconv.dispatch.registry import Key as Key

DEFORM = Key("deformable_conv")  # ops.deform
DEFORM_GRAD = Key("deformable_conv_grad")
AGGREGATE = Key("deformable_aggregate")  # ops.aggregate
AGGREGATE_GRAD = Key("deformable_aggregate_grad")
TRANSPOSED = Key("depthwise_conv2d_transpose")  # ops.transposed
TRANSPOSED_GRAD = Key("depthwise_conv2d_transpose_grad")
RULEBOOK = Key("rulebook_coo", layout="coo")  # ops.rulebook
SPARSE_CONV = Key("conv3d_coo", layout="coo")  # ops.sparse_conv
SPARSE_CONV_GRAD = Key("conv3d_coo_grad", layout="coo")
SPARSE_POOL = Key("pool_coo", layout="coo")  # ops.sparse_pool
SPARSE_POOL_GRAD = Key("pool_coo_grad", layout="coo")
