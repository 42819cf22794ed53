"""The records of the `oddconv` nodes, and the validation that follows from their schema."""

import re

import onnx
import pytest

import oddconv
from oddconv.models import schema
from oddconv.models.nodes.record import records

DENSE = "float[1, 4, 5, 5] x, float[4, 1, 3, 3] w, float[1, 18, 3, 3] o, float[4] bias"
SPARSE = "int32[n, 3] x, int64[3] e"


def test_every_node_that_runs_has_a_record():
    assert records().keys() == schema.DEFINITIONS.keys() - {"Count", "AnyRows"}
    for record in records().values():
        assert set(record.floats) <= set(record.definition.inputs)


@pytest.mark.parametrize(
    ("inputs", "node", "version", "message"),
    [
        (DENSE, "DepthwiseConvTranspose(x, w)", 1, "the attribute group is required"),
        (DENSE, "DepthwiseConvTranspose<group = 4, output_padding = [-1, 0]>(x, w)", 1, "output_padding"),
        (DENSE, "DeformConv<group = 0>(x, w, o)", 1, "group must be at least 1, got 0"),
        (DENSE, "DeformConv<group = 4.0>(x, w, o)", 1, "group must be an integer, got 4.0"),
        (DENSE, "DeformConv<strides = 2>(x, w, o)", 1, "strides must be a list of integers, got 2"),
        (DENSE, "DeformConv<relu = 2>(x, w, o)", 1, "relu must be one of (0, 1), got 2"),
        (DENSE, 'DeformConv<border = "wrap">(x, w, o)', 1, "border must be one of ('zeros', 'edge'), got 'wrap'"),
        (DENSE, "DeformConv<lenient = 1>(x, w, o)", 1, "it has no attribute 'lenient'"),
        (DENSE, 'DeformConv<offset_layout = "pairs_mask">(x, w, o, bias, o)', 1, "it takes no mask input"),
        (DENSE, "DeformAggregate<kernel_shape = [3]>(x, o, o)", 1, "it takes 2 spatial axes, not 1"),
        (DENSE, "ViewDtype<source = 1, to = 8>(x)", 1, "source and to must be ONNX dtypes that NumPy has"),
        (SPARSE, 'Rulebook<kind = "strided">(x, e)', 1, "the attribute kernel_shape is required"),
        (SPARSE, 'Rulebook<kind = "inverse", kernel_shape = [3, 3]>(x, e)', 1, "inverse kind, which needs both"),
        (SPARSE, 'Rulebook<kind = "strided", kernel_shape = [3, 3], lenient = 3>(x, e)', 4, "one of (0, 1, 2)"),
        (SPARSE, 'Rulebook<kind = "strided", kernel_shape = [3, 3], lenient = 2>(x, e)', 3, "unsupported ops"),
        (SPARSE, "Cells<cell = [2, 2]>(x)", 2, "unsupported ops"),
    ],
)
def test_a_wrong_node_is_refused(inputs, node, version, message, tmp_path):
    header = f'<ir_version: 9, opset_import: ["" : 19, "oddconv" : {version}]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ y = oddconv.{node} }}")
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=re.escape(message)):
        oddconv.load(tmp_path / "model.onnx")
