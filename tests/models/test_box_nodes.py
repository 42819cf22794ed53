"""`BoxOverlap`, `RotatedNMS` and mmdeploy's rotated NMS, loaded and converted, against shapely."""

import numpy as np
import onnx
import onnxruntime
import pytest

import oddconv
from oddconv import boxes
from oddconv.models import comparison, conversion
from tests.models.graphs import save
from tests.models.rectangles import awkward, crowd, greedy, shared_areas

ONNX_TYPES = {"float16": "float16", "float32": "float", "float64": "double"}
MMDEPLOY = """(float[N, n, 5] boxes, float[M, C, m] scores) => (int64[k, 3] y) {
    y = mmdeploy.NMSRotated<iou_threshold = 0.2, score_threshold = 0.25>(boxes, scores) }"""


def save_ours(path, text, version=4, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19, "oddconv" : {version}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.save(model, path)
    return path


def both_nodes(path, dtype):
    t = ONNX_TYPES[dtype]
    text = f"""({t}[n, 5] a, {t}[m, 5] b, {t}[p, 5] c, {t}[l, k, 5] lists)
        => ({t}[n, m] areas, {t}[n] paired, bool[l, k] touching, bool[l, k] kept) {{
        areas = oddconv.BoxOverlap(a, b)
        paired = oddconv.BoxOverlap<paired = 1>(a, c)
        touching = oddconv.RotatedNMS(lists, zero)
        kept = oddconv.RotatedNMS(lists, half) }}"""
    return save_ours(path, text, zero=0.0, half=0.5)


def runners(path):
    """The loaded and the converted model, as functions from inputs to a list of outputs."""
    loaded = oddconv.load(path)
    session = onnxruntime.InferenceSession(conversion.convert(path))
    return (lambda feeds: list(loaded.run(feeds).values())), (lambda feeds: session.run(None, feeds))


@pytest.fixture(scope="module", params=["float32", "float64"])
def nodes(request, tmp_path_factory):
    return request.param, runners(both_nodes(tmp_path_factory.mktemp("boxes") / "model.onnx", request.param))


def test_against_shapely(nodes):
    """300 by 250 pairs take the lowering two blocks, the last of them short."""
    dtype, runs = nodes
    a, b, c = (crowd(count, seed=seed, spread=20, dtype=dtype) for seed, count in enumerate((300, 250, 300)))
    lists = crowd(3, 70, dtype=dtype)
    expected = shared_areas(a, b)
    for run in runs:
        areas, paired, *masks = run({"a": a, "b": b, "c": c, "lists": lists})
        assert areas.dtype == paired.dtype == dtype
        np.testing.assert_allclose(areas, expected, atol=1e-12, rtol=np.finfo(dtype).eps)
        np.testing.assert_allclose(paired, shared_areas(a, c).diagonal(), atol=1e-12, rtol=np.finfo(dtype).eps)
        for mask, threshold in zip(masks, (0, 0.5), strict=True):
            found = [np.flatnonzero(row).tolist() for row in mask]
            assert found == [greedy(each, np.zeros(70), threshold) for each in lists]


@pytest.mark.parametrize(("n", "m", "lists"), [(0, 0, 0), (0, 3, 2), (3, 0, 0), (1, 1, 1), (90, 40, 4)])
def test_ties_and_empty_boxes_are_settled_alike(nodes, n, m, lists):
    dtype, (loaded, converted) = nodes
    shapes = {"a": (n,), "b": (m,), "c": (n,), "lists": (lists, n)}
    feeds = {name: awkward(*shape, seed=seed, dtype=dtype) for seed, (name, shape) in enumerate(shapes.items())}
    expected = loaded(feeds)
    np.testing.assert_array_equal(expected[0], boxes.overlap(feeds["a"], feeds["b"]), strict=True)
    for found, wanted in zip(converted(feeds), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, atol=1e-9, rtol=np.finfo(dtype).eps)


def test_pairs_of_unequal_length_are_refused(nodes):
    dtype, runs = nodes
    feeds = {"a": crowd(3), "b": crowd(3), "c": crowd(1), "lists": crowd(1, 1)}
    for run in runs:
        with pytest.raises(Exception, match="as many rectangles"):
            run({name: x.astype(dtype) for name, x in feeds.items()})


@pytest.mark.parametrize(
    ("inputs", "node", "version", "message"),
    [
        ("float[1, n, 5] x", "RotatedNMS(x, t)", 3, "unsupported ops"),
        ("float[n, 5] x", "RotatedNMS(x, t)", 4, r"boxes must have shape \(lists, n, 5\)"),
        ("float[1, n, 5] x, double s", "RotatedNMS(x, s)", 4, "threshold must be a constant"),
        ("float[1, n, 5] x", "RotatedNMS(x, negative)", 4, "at least 0"),
        ("float[n, 7] x", "BoxOverlap(x, x)", 4, r"a must have shape \(n, 5\)"),
        ("float[n, 5] x, double[n, 5] z", "BoxOverlap(x, z)", 4, "one dtype"),
    ],
)
def test_a_wrong_node_is_refused(inputs, node, version, message, tmp_path):
    text = f"({inputs}) => (bool[] y) {{ y = oddconv.{node} }}"
    with pytest.raises((ValueError, TypeError), match=message):
        oddconv.load(save_ours(tmp_path / "model.onnx", text, version, t=0.5, negative=-1.0))


def test_converts_check_lets_rounding_change_what_is_kept(tmp_path):
    """The IoU is just the threshold, so the least shift drops the second box. A larger shift is a fault."""
    text = """(float[1, 2, 5] x) => (bool[1, 2] kept) {
        moved = Mul(x, scale)
        kept = oddconv.RotatedNMS(moved, half) }"""
    path = save_ours(tmp_path / "model.onnx", text, scale=np.ones(5, np.float32), half=0.5)
    inputs = {"x": np.float32([[[0, 0, 3, 1, 0], [1, 0, 3, 1, 0]]])}
    model = onnx.load_from_string(conversion.convert(path, inputs=inputs))
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32([0.9999, 1, 1, 1, 1]), "scale"))
    assert comparison.verify(path, model.SerializeToString(), inputs).settled_ties
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32([0.9, 1, 1, 1, 1]), "scale"))
    with pytest.raises(ValueError, match="off by"):
        comparison.verify(path, model.SerializeToString(), inputs)


def tied_scores(*shape):
    return np.random.default_rng(0).choice(np.float32([np.nan, -np.inf, 0.1, 0.25, 0.5, 0.7, 0.9]), shape)


@pytest.mark.parametrize("opset", [11, 19])
def test_mmdeploys_node(opset, tmp_path):
    for run in runners(save(tmp_path, MMDEPLOY, opset)):
        for images, count, scale in ((2, 50, 1), (1, 1, 9), (2, 0, 1), (0, 4, 1), (2, 9, 0.1)):
            given, scores = crowd(images, count), tied_scores(images, 3, count) * np.float32(scale)
            lists = np.ndindex(images, 3)
            expected = [[i, c, row] for i, c in lists for row in greedy(given[i], scores[i, c], 0.2, floor=0.25)]
            (found,) = run({"boxes": given, "scores": scores})
            np.testing.assert_array_equal(found, np.array(expected, np.int64).reshape(-1, 3), strict=True)
        with pytest.raises(Exception, match="boxes must be"):
            run({"boxes": crowd(2, 5), "scores": tied_scores(2, 3, 4)})


def test_mmdeploys_node_keeps_a_box_at_just_the_threshold(tmp_path):
    path = save(tmp_path, MMDEPLOY.replace("0.2,", "0.7,"), 11)
    feeds = {"boxes": np.float32([[[0, 0, 10, 1, 0], [0, 0, 7, 1, 0]]]), "scores": np.float32([[[0.9, 0.8]]])}
    assert oddconv.load(path).run(feeds)["y"].tolist() == [[0, 0, 0], [0, 0, 1]]


@pytest.fixture(scope="module")
def plug_in(tmp_path_factory):
    text = """(float[N, n, L, 5] boxes, float[N, n, 3] scores) => (float[N, 12, 6] found, int32[N, 12] labels) {
        found, labels = mmdeploy.TRTBatchedRotatedNMS<num_classes = 3, background_label_id = 1, iou_threshold = 0.2,
            score_threshold = 0.25, topk = 14, keep_topk = 12, is_normalized = 0, clip_boxes = 0>(boxes, scores) }"""
    return runners(save(tmp_path_factory.mktemp("plug_in"), text, 11))


@pytest.mark.parametrize(("count", "layers"), [(50, 1), (50, 3), (4, 3), (0, 1)])
def test_mmdeploys_plug_in(plug_in, count, layers):
    given, scores = crowd(2, count, layers, spread=3), tied_scores(2, count, 3)
    expected, labels = np.zeros((2, 12, 6), np.float32), np.full((2, 12), -1, np.int32)
    for i in range(2):
        kept = [(c, row) for c in (0, 2) for row in greedy(given[i, :, c % layers], scores[i, :, c], 0.2, 0.25, 14)]
        for place, (c, row) in enumerate(sorted(kept, key=lambda pair: -scores[i, pair[1], pair[0]])[:12]):
            expected[i, place] = [*given[i, row, c % layers], scores[i, row, c]]
            labels[i, place] = c
    for run in plug_in:
        for found, wanted in zip(run({"boxes": given, "scores": scores}), (expected, labels), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_to_the_plug_in_a_box_without_area_overlaps_every_other(plug_in):
    given = np.float32([[0, 0, 1, 1, 0], [5, 0, 0, 1, 0], [9, 0, 1, 1, 0]])[None, :, None]
    scores = np.float32([[[0.9, 0, 0.4], [0.8, 0, 0.6], [0.7, 0, 0.5]]])
    for run in plug_in:
        found, labels = run({"boxes": given, "scores": scores})
        assert (found[0, :3, 0].tolist(), labels[0, :4].tolist()) == ([0, 9, 5], [0, 0, 2, -1])
