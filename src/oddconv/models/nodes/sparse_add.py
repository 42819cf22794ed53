"""The `SparseAdd` node: the sum of two sparse tensors, on the union of their sites."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.kernels.cpu import merging
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.models import schema
from oddconv.models.nodes.record import Given, NodeRecord
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.common import INT64, lengths
from oddconv.models.nodes.shared.inference import infer_merged
from oddconv.models.nodes.shared.keys import sum_equal_rows
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.rows import native_rows
from oddconv.models.nodes.shared.sites import check_sites
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import Attributes

_add = Recorded(merging.add)


class SparseAddStep(NodeStep[Attributes]):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features, other_coords, other_features = arrays
        check_sites(coords, features)
        check_sites(other_coords, other_features)
        widths = [coords.shape[1], features.shape[1]]
        other_widths = [other_coords.shape[1], other_features.shape[1]]
        if widths != other_widths:
            raise ValueError(f"both tensors need the same (axes, channels), got {widths} and {other_widths}")
        dtype = np.result_type(features.dtype, other_features.dtype, np.float32)
        out_coords, y = _add(coords, np.asarray(features, dtype), other_coords, np.asarray(other_features, dtype))
        return out_coords, common.rounded(y, features.dtype)


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    """Join both tensors' rows, and sum those of equal sites.

    If both have the very same sites, rows are sorted by number first, which keeps their order without an `If`.
    """
    both = [guards.coordinates(b, given[name]) for name in ("coords", "other_coords")]
    counts = [lengths(b, coords, 1)[0] for coords in both]
    equal = b.Equal(*(b.Slice(coords, [0], b.Min(*counts), [0]) for coords in both))
    checks = b.Concat(b.Reshape(equal, [-1]), b.Equal(*counts), axis=0)
    numbers = b.Mul(b.Concat(*(common.arange(b, n) for n in counts), axis=0), b.ReduceMin(b.Cast(checks, to=INT64)))
    coords = b.Concat(*both, axis=0)
    features = b.Concat(given["features"], b.CastLike(given["other_features"], given["features"]), axis=0)
    features.type = given["features"].type
    joined = {"coords": b.CastLike(coords, given["coords"]), "features": features}
    return sum_equal_rows(b, b.Concat(b.Unsqueeze(numbers, [1]), coords, axis=1), joined)


def native(n: NativeNode, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    wider = "other_features" if given["other_features"].dtype == ir.DataType.DOUBLE else "features"
    if given["features"].dtype != given["other_features"].dtype:
        given = common.widened(n.b, given, wider, "features", "other_features")
    coords, features = native_rows(n, given["coords"], given["features"])
    others = native_rows(
        n,
        given["other_coords"],
        given["other_features"],
        prefix="other_",
        width=coords.shape[1],
        channels=features.shape[1],
    )
    return n.finish(*merging.add(n.plan, coords, features, *others))


RECORD = NodeRecord(
    schema.SPARSE_ADD,
    floats=("features", "other_features"),
    infer=infer_merged,
    step=SparseAddStep,
    lower=lower,
    native=native,
)
