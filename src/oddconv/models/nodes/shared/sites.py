"""Input checks and a base class for the steps of nodes on sparse tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.nodes.shared.repeats import RepeatedRows, at_least_float32
from oddconv.models.nodes.shared.step import OperatorStep
from oddconv.models.onnx_tools import graphs
from oddconv.models.schema import A
from oddconv.ops.table import Rulebook


def check_sites(coords: Array, features: Array | None = None) -> None:
    """Check coords [n, 1 + rank] and, if given, their features [n, C]."""
    if coords.dtype not in (np.int32, np.int64):
        raise TypeError(f"indices must be int32 or int64, got {coords.dtype}")
    if coords.ndim != 2 or coords.shape[1] < 2:
        raise ValueError(f"indices must have shape (sites, 1 + spatial axes), got {coords.shape}")
    if features is not None and (features.ndim != 2 or len(features) != len(coords)):
        raise ValueError(f"there are {len(coords)} sites, so features must have as many rows, got {features.shape}")


def check_rank(coords: Array, rank: int) -> None:
    """Check that coords have a batch column and `rank` more."""
    check_sites(coords)
    if coords.shape[1] != 1 + rank:
        raise ValueError(f"indices need {1 + rank} numbers per site (batch, then position), got {coords.shape}")


def batch_size(declared: int, *sites: Array) -> int:
    """The declared batch size or, where that is -1, the largest batch index plus one."""
    return declared if declared >= 0 else 1 + max(int(coords[:, 0].max(initial=0)) for coords in sites)


class TableStep(OperatorStep[A]):
    """A sparse layer, which reads its features through a table of neighbours.

    It also reads the sites that the table was built from, to check that the features belong to them.
    """

    takes_max = False  # of the rows of a site that repeats, rather than their sum

    def __init__(self, node: ir.Node, attrs: A) -> None:
        super().__init__(node, attrs)
        producer = graphs.operands(node)["table"].producer()
        if producer is None or not graphs.is_ours(producer, schema.RULEBOOK, schema.NEIGHBOURS):
            raise ValueError(f"{self.label}: its table must come straight from a Rulebook or a Neighbours node")
        self.reads = [*self.reads, graphs.operands(producer)["coords"]]
        self._table_place = self._names.index("table")

    def arranged(self, name: str, array: Array) -> Any:
        return Rulebook(array) if name == "table" else array

    def run(self, *arrays: Any) -> Sequence[Array]:
        check_sites(arrays[-1], arrays[0])
        table = arrays[self._table_place]
        is_repeated = isinstance(table, RepeatedRows)
        if not is_repeated and not (arrays[0].dtype == np.float16 and self._broadcasts(arrays)):
            return super().run(*arrays[:-1])
        given = dict(zip(self._names, arrays, strict=False))
        features = given["features"]
        y = self._on_repeats(table, given) if is_repeated else self._in_wide(given, at_least_float32(features), table)
        return (y.astype(features.dtype, copy=False),)

    def _broadcasts(self, arrays: Sequence[Array]) -> bool:
        """Whether a residual is added after the kernel, which then must not round to float16 before it."""
        given = dict(zip(self._names, arrays, strict=False)) | self._constants
        return "residual" in given and given["residual"].shape != self.out_shape(given, {})

    def _on_repeats(self, repeats: RepeatedRows, given: dict[str, Array]) -> Array:
        """Run the layer on input with duplicate coordinates, whose merged rows are appended to the features."""
        return self._in_wide(given, repeats.extended(given["features"], self.takes_max), repeats.table)

    def _in_wide(self, given: dict[str, Array], features: Array, table: Array) -> Array:
        """Run the layer on other features and another table, in the dtype of those features."""
        wide = {name: x.astype(features.dtype, copy=False) for name, x in given.items() if name != "table"}
        operands = given | wide | {"features": features, "table": table}
        step = self if features.dtype == given["features"].dtype else self.widened
        return OperatorStep.run(step, *operands.values())[0]
