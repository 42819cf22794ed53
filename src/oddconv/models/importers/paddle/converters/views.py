"""Strided views. A model's values never change, so whether a view shares memory cannot show."""

import onnx_ir as ir

from oddconv.base.memory import check_fits
from oddconv.models import schema
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import declare, dims_of, dtype_of, typed
from oddconv.ops.signatures import signature


@converts("view_shape", " ".join(signature("view_shape").inputs), "out")
def view_shape(op: OpCall) -> ir.Value:
    dims = op.integers("dims", least=-1)
    return declare(op.b.Reshape(op.tensor("input"), dims, allowzero=1), tuple(dims))


@converts("view_dtype", " ".join(signature("view_dtype").inputs), "out")
def view_dtype(op: OpCall) -> ir.Value:
    """`view_dtype`. The file declares the result with the input's dtype and shape, so the true ones are computed."""
    x = op.tensor("input")
    to = op.dtype("dtype")
    (y,) = op.b.ours(schema.VIEW_DTYPE, x, source=int(dtype_of(x)), to=int(to))
    dims = dims_of(x)
    last = [size * dtype_of(x).bitwidth // to.bitwidth for size in dims[-1:]]
    return declare(typed(y, to), (*dims[:-1], *last))


@converts("as_strided", "input", "out")
def as_strided(op: OpCall) -> ir.Value:
    """`as_strided`, as a gather. `stride` counts elements, and `offset` bytes."""
    b = op.b
    x = op.tensor("input")
    dims = op.integers("dims", least=0)
    strides = op.integers("stride", lengths=[len(dims)])
    itemsize = int(dtype_of(x).itemsize)
    start, rest = divmod(op.integer("offset", default=0, least=0), itemsize)
    if rest:
        raise ValueError(f"offset={start * itemsize + rest} counts bytes, and should be a multiple of {itemsize}")
    if start + sum(min((size - 1) * step, 0) for size, step in zip(dims, strides, strict=True)) < 0:
        raise ValueError(f"stride={strides} reaches before the start of the storage")
    check_fits("the view", dims, 8)
    places = b.const(start)
    for size, step in zip(dims, strides, strict=True):
        places = b.Add(b.Unsqueeze(places, [-1]), b.Mul(b.positions(size), step))
    return declare(b.Gather(b.Reshape(x, [-1]), places), tuple(dims))
