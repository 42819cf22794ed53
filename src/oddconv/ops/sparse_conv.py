"""Sparse convolution: a pure function of features, weights and a rulebook's table.

Operands: features [n, C]; weight [taps, C / groups, M], with any strides; table [taps, m]; bias [M].
The kind of layer and the number of axes show only in the table.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from oddconv.base.checks import Array, Shape, expect_shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.epilogue import BIAS, finish, fused, sample_epilogue
from oddconv.ops.operator import Operand, Operator, Output
from oddconv.ops.table import TABLE


@dataclass(frozen=True)
class SparseConvProblem:
    """The validated shapes of one sparse convolution, from `rows` input sites to `out_rows` output sites.

    `dtype` describes the result. `relu` and `eps` belong to the epilogue.
    """

    rows: int
    out_rows: int
    taps: int
    channels: int
    out_channels: int
    groups: int
    dtype: str
    relu: bool = False
    eps: float = 0.0

    @classmethod
    def of(
        cls,
        features: Shape,
        weight: Shape,
        table: Shape,
        bias: Shape | None = None,
        *,
        dtype: str,
        relu: bool = False,
        eps: float = 0.0,
    ) -> "SparseConvProblem":
        """Validate the operands' shapes, and infer the group count from them."""
        if len(features) != 2 or features[1] == 0:
            raise ValueError(f"features must have shape (sites, channels), got {features}")
        if len(weight) != 3 or 0 in weight:
            raise ValueError(f"weight must have a non-empty shape (taps, C / groups, M), got {weight}")
        rows, channels = features
        taps, per_group, out_channels = weight
        if channels % per_group or out_channels % (channels // per_group):
            raise ValueError(
                f"weight has {per_group} input and {out_channels} output channels, which does not fit features "
                f"of {channels} channels: it needs C / groups inputs, with groups dividing both counts"
            )
        if len(table) != 2 or table[0] != taps:
            raise ValueError(f"weight has {taps} taps, but the rulebook's table has shape {table}")
        expect_shape("bias", bias, (out_channels,), "one value per output channel")
        return cls(rows, table[1], taps, channels, out_channels, channels // per_group, dtype, relu, eps)

    @property
    def out_shape(self) -> Shape:
        return (self.out_rows, self.out_channels)

    @property
    def is_channelwise(self) -> bool:
        return self.groups == self.channels == self.out_channels

    @property
    def spec(self) -> "SparseConvProblem":
        return replace(self, rows=0, out_rows=0)

    @property
    def work(self) -> int:
        """Multiply-adds of the forward pass, if a quarter of the taps are filled, as in real scans."""
        return self.out_rows * -(-self.taps // 4) * self.channels * self.out_channels // self.groups


def forward(
    p: SparseConvProblem,
    features: Array,
    weight: Array,
    table: Array,
    **epilogue: Array | None,
) -> Array:
    """out[i] = sum over taps k of features[table[k, i]] @ weight[k]; -1 marks a missing neighbour."""
    features = features.reshape(p.rows, p.groups, p.channels // p.groups)
    out = np.zeros((p.out_rows, p.groups, p.out_channels // p.groups))
    for filters, sources in zip(weight.reshape(p.taps, -1, *out.shape[1:]), table, strict=True):
        present = sources >= 0
        out[present] += np.einsum("ngc,cgm->ngm", features[sources[present]], filters, optimize=True)
    return np.asarray(finish(out.reshape(p.out_shape), p.relu, p.eps, **epilogue))


def backward(p: SparseConvProblem, grad: Array, features: Array, weight: Array, table: Array) -> dict[str, Array]:
    """The gradients of features, weight and bias. Several outputs may read one row through the same tap."""
    features = features.reshape(p.rows, p.groups, p.channels // p.groups)
    grad = grad.reshape(p.out_rows, p.groups, p.out_channels // p.groups)
    filters = weight.reshape(p.taps, -1, *grad.shape[1:])
    features_grad = np.zeros(features.shape)
    weight_grad = np.zeros(filters.shape)
    for tap, sources in enumerate(table):
        present = sources >= 0
        rows = sources[present]
        np.add.at(features_grad, rows, np.einsum("ngm,cgm->ngc", grad[present], filters[tap], optimize=True))
        weight_grad[tap] = np.einsum("ngc,ngm->cgm", features[rows], grad[present], optimize=True)
    return {
        "features": features_grad.reshape(p.rows, p.channels),
        "weight": weight_grad.reshape(weight.shape),
        "bias": grad.sum(0).ravel(),
    }


_MIXING = (5, 18, 1), (16, 16, 1), (20, 12, 4), (67, 70, 1)  # channels, output channels, groups


def _sample(draw: Draw) -> Sample:
    rows, table = draw.table()
    channels, out_channels, groups = draw.pick(*_MIXING, *((width,) * 3 for width in (1, 6, 150)))
    operands = {
        "features": draw.floats(rows, channels),
        "weight": draw.floats(len(table), channels // groups, out_channels),
        "table": table,
    }
    epilogue, settings = sample_epilogue(draw, (table.shape[1], out_channels))
    return Sample(operands | epilogue, settings)


def _usual(draw: Draw, width: int) -> Iterator[Sample]:
    table = draw.rng.integers(-1, 60, (27, 60), np.int32)
    for per_group in (width, 1):
        features = draw.floats(60, width)
        weight = draw.floats(27, per_group, width)
        yield Sample({"features": features, "weight": weight, "table": table, "scale": draw.floats(width)}, {})


SPARSE_CONV = Operator(
    name="conv3d_coo",
    layout="coo",
    kernels="sparse_conv",
    operands=(Operand("features", rows="rows"), Operand("weight"), TABLE, BIAS, *fused(TABLE.rows)),
    attributes={},
    outputs=(Output("out", rows=TABLE.rows),),
    describe=SparseConvProblem.of,
    reference=forward,
    gradients=backward,
    multiply_adds=lambda p, pairs: pairs("table") * p.channels // p.groups * p.out_channels,
    sample=_sample,
    usual=_usual,
)
