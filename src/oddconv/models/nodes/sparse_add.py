"""The `SparseAdd` node: the sum of two sparse tensors, on the union of their sites."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv import sparse
from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.nodes.record import Given, NodeRecord
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.common import INT64, lengths
from oddconv.models.nodes.shared.inference import infer_merged
from oddconv.models.nodes.shared.keys import sum_equal_rows
from oddconv.models.nodes.shared.sites import coo_tensors
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import Attributes


class SparseAddStep(NodeStep[Attributes]):
    def run(self, *arrays: Array) -> Sequence[Array]:
        out = sparse.add(*coo_tensors(*arrays))
        return out.indices.T.copy(), out.values.astype(arrays[1].dtype, copy=False)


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


RECORD = NodeRecord(
    schema.SPARSE_ADD, floats=("features", "other_features"), infer=infer_merged, step=SparseAddStep, lower=lower
)
