"""The nodes for sites with no grid, against their operators' references."""

import itertools

import numpy as np
import onnx
import pytest

import oddconv
from oddconv.ops.cells import CELLS
from oddconv.ops.neighbours import NEIGHBOURS
from tests.kernels.cases import case
from tests.models.graphs import assert_gives


def saved(folder, text, version=3):
    header = f'<ir_version: 9, opset_import: ["" : 19, "oddconv" : {version}]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {text}"), folder / "model.onnx")
    return folder / "model.onnx"


def small_cases(operator):
    """Comparing as floats needs small numbers."""
    cases = (case(operator, seed) for seed in itertools.count())
    return itertools.islice((each for each in cases if np.abs(each.operands["coords"]).max(initial=0) < 2**21), 25)


@pytest.mark.parametrize(
    ("operator", "op_type"), [(NEIGHBOURS, "Neighbours"), (CELLS, "Cells")], ids=["table", "sites"]
)
def test_loaded_and_converted(operator, op_type, tmp_path):
    for each in small_cases(operator):
        inputs = {name: np.array(x) for name, x in each.operands.items() if x is not None}
        attributes = [f"{name} = {list(value)}" for name, value in each.attributes.items() if value]
        attributes += [f"rank = {each.problem.rank}"] * (operator is NEIGHBOURS)
        (expected,) = each.answer().values()
        declared = ", ".join(f"{x.dtype}[?, {x.shape[1]}] {name}" for name, x in inputs.items())
        node = f"y = oddconv.{op_type}<{', '.join(attributes)}>({', '.join(inputs)})"
        assert_gives(
            saved(tmp_path, f"({declared}) => ({expected.dtype}[?, ?] y) {{ {node} }}"), inputs, expected, share=0
        )


POOLING = """(int32[n, 2] coords, float[n, 1] features) => (float[n, 1] y) {
    extent = Constant<value = int64[2] {1, 9}>()
    table, sites, grid = oddconv.Rulebook<kind = "submanifold", kernel_shape = [3]>(coords, extent)
    y = oddconv.SparsePool<mode = "sum">(features, table) }"""


def test_pooling_by_sum(tmp_path):
    inputs = {"coords": np.int32([[0, 0], [0, 1], [0, 5]]), "features": np.float32([[1], [2], [4]])}
    assert_gives(saved(tmp_path, POOLING), inputs, [[3], [3], [4]])


def single(node):
    return f"(int32[n, 3] coords) => (int32[?, ?] y) {{ y = oddconv.{node}(coords) }}"


@pytest.mark.parametrize(
    ("text", "version", "message"),
    [
        (POOLING, 2, "unsupported ops: SparsePool"),
        (single("Cells<cell = [2, 2]>"), 2, "unsupported ops: Cells"),
        (single("Cells<cell = [2, 0]>"), 3, "cell must be at least 1"),
        (single("Cells<cell = [2]>"), 3, "need 2 numbers per site"),
        (single("Neighbours<rank = 2, offsets = [0, 1, 1]>"), 3, "2 integers for each tap"),
        (single("Neighbours<rank = 0, offsets = [0]>"), 3, "1 to 4 axes"),
        (single("Neighbours<rank = 1, offsets = [0, 1]>"), 3, "need 2 numbers per site"),
    ],
    ids=range(7),
)
def test_refusals(text, version, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        oddconv.load(saved(tmp_path, text, version)).run({"coords": np.zeros((1, 3), np.int32)})
