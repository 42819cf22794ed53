"""A graph of every point node, with and without its optional inputs, and awkward inputs for it."""

import numpy as np
import onnx
from onnx import helper

from oddconv.base.drawing import Draw
from oddconv.models import schema
from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN
from oddconv.ops.points.clouds import cloud, counts_of
from tests.models.test_box_nodes import ONNX_TYPES, save_ours

BAD_INPUTS = [  # changes to `feeds(20, 6, 3)`, and what the error says
    ({"counts": np.int32([5, 5, 5])}, "add up"),
    ({"counts": np.int32([25, -5, 0])}, "add up"),
    ({"query_counts": np.int64([2, 2, 3])}, "add up"),
    ({"query_counts": np.int64([2**63 - 1, 2**63 - 1, 8])}, "add up"),
    ({"query_counts": np.int64([6])}, "query_counts must (both have|have shape)"),
    ({"query_counts": np.int64([6, 0, 0, 0])}, "query_counts must (both have|have shape)"),
    ({"picks": np.int32([1, 2])}, "picks must be one number"),
    ({"picks": np.int32([])}, "picks must be one number"),
    ({"picks": np.int32([4, -1, 2])}, "picks must be at least 0"),
    ({"rows": np.full((6, 3), 20)}, "rows must be -1"),
    ({"rows": np.full((6, 3), -2)}, "rows must be -1"),
    ({"rows": np.full((6, 3), 2**32)}, "rows must be -1"),
    ({"weights": np.ones((1, 3), np.float32)}, "weights must have"),
]


def every_node(path, dtype="float32"):
    t = ONNX_TYPES[dtype]
    text = f"""({t}[?, 3] points, {t}[?, 3] queries, int32[?] counts, int64[?] query_counts, int32[?] picks,
            {t}[?, ?] features, int64[?, ?] rows, {t}[?, ?] weights)
        => (int64[?] picked, int64[7] first, int64[?, 3] near, {t}[?, 3] distances, int64[?, 20] nearest,
            int64[?, 18] ball, int64[?, 2] shell, {t}[?, ?, ?] grouped, {t}[?, ?] mixed) {{
        picked = oddconv.FarthestPoints(points, picks, counts)
        first = oddconv.FarthestPoints(points, seven)
        near, distances = oddconv.NearestPoints<k = 3>(points, queries, counts, query_counts)
        nearest = oddconv.NearestPoints<k = 20>(points, queries)
        ball = oddconv.PointsWithin<k = 18>(points, queries, two, counts, query_counts)
        shell = oddconv.PointsWithin<k = 2>(points, queries, two, , , one)
        grouped = oddconv.GatherRows(features, rows)
        mixed = oddconv.GatherRows(features, rows, weights) }}"""
    return save_ours(path, text, seven=[7], one=1.0, two=2.0)


def feeds(count, queries, samples, dtype="float32", seed=0):
    """With ties, duplicates, empty samples and points that are not finite. A missing row's weight is NaN."""
    draw = Draw(seed + count, dtype)
    rows = draw.rng.integers(-1, count, (queries, 3))
    arrays = {
        "points": cloud(draw, count),
        "queries": cloud(draw, queries),
        "counts": counts_of(draw, count, samples).astype(np.int32) if samples else np.int32([]),
        "query_counts": counts_of(draw, queries, samples).astype(np.int64) if samples else np.int64([]),
        "picks": np.int32(draw.ints(0, 30, draw.pick(1, samples))),
        "features": draw.floats(count, 19),
        "rows": rows,
        "weights": np.where(rows < 0, np.nan, draw.floats(queries, 3)).astype(dtype),
    }
    return {name: np.ascontiguousarray(x) for name, x in arrays.items()}


def by_reference(operator, operands, attributes):
    """What a definition's own NumPy code gives, as a list of outputs in the dtypes of the node."""
    dtype = next(iter(operands.values())).dtype
    shapes = {name: None if x is None else x.shape for name, x in operands.items()}
    results = operator.by_name(operator.reference(operator.problem(shapes, attributes, dtype.name), **operands))
    with np.errstate(over="ignore"):
        return [x.astype(dtype) if x.dtype.kind == "f" else x for x in results.values()]


def expected(given):
    """The outputs of `every_node`."""
    both = {name: given[name] for name in ("points", "queries", "counts", "query_counts")}
    whole = both | {"counts": None, "query_counts": None}
    listed = {name: given[name] for name in ("features", "rows", "weights")}
    return [
        *by_reference(FARTHEST, {"points": given["points"], "counts": given["counts"]}, {"picks": given["picks"]}),
        *by_reference(FARTHEST, {"points": given["points"], "counts": None}, {"picks": (7,)}),
        *by_reference(NEAREST, both, {"k": 3}),
        by_reference(NEAREST, whole, {"k": 20})[0],
        *by_reference(WITHIN, both, {"k": 18, "radius": 2.0}),
        *by_reference(WITHIN, whole, {"k": 2, "radius": 2.0, "hollow": 1.0}),
        *by_reference(GATHER, listed | {"weights": None}, {}),
        *by_reference(GATHER, listed, {}),
    ]


def assert_right(found, wanted):
    """Only the last output, a weighted sum, may be rounded otherwise."""
    *exact, (total, wanted_total) = zip(found, wanted, strict=True)
    for got, x in exact:
        np.testing.assert_array_equal(got, x, strict=True)
    assert (total.shape, total.dtype) == (wanted_total.shape, wanted_total.dtype)
    np.testing.assert_allclose(total, wanted_total, rtol=0, atol=16 * np.finfo(total.dtype).eps)


def sample_model(path, operator, dtype, seeds):
    """A node for each of a definition's own samples. Returns the file, its inputs, and the right outputs."""
    op_type = {FARTHEST: "FarthestPoints", NEAREST: "NearestPoints", WITHIN: "PointsWithin", GATHER: "GatherRows"}
    definition = schema.DEFINITIONS[op_type[operator]]
    nodes, given, constants, wanted = [], {}, {}, {}
    for seed in seeds:
        operands, attributes = operator.sample(Draw(seed, dtype))
        given |= {f"{name}_{seed}": x for name, x in operands.items() if x is not None}
        constants |= {f"{name}_{seed}": np.array(x) for name, x in attributes.items() if name != "k"}
        inputs = [f"{name}_{seed}" * (f"{name}_{seed}" in given | constants) for name in definition.inputs]
        outputs = [f"out_{name}_{seed}" for name in definition.outputs]
        nodes.append(helper.make_node(definition.op_type, inputs, outputs, domain="oddconv", k=attributes.get("k")))
        wanted |= zip(outputs, by_reference(operator, operands, attributes), strict=True)

    def declared(arrays):
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in arrays.items()}
        return [helper.make_tensor_value_info(name, types[name], [None] * x.ndim) for name, x in arrays.items()]

    stored = [onnx.numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "samples", declared(given), declared(wanted), stored)
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("oddconv", 4)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path, given, wanted


def assert_like_sample(operator, found, wanted):
    for got, (name, x) in zip(found, wanted.items(), strict=True):
        if operator is GATHER and x.ndim == 2:
            assert (got.shape, got.dtype) == (x.shape, x.dtype)
            np.testing.assert_allclose(got, x, rtol=0, atol=64 * np.finfo(x.dtype).eps, err_msg=name)
        else:
            np.testing.assert_array_equal(got, x, strict=True, err_msg=name)
